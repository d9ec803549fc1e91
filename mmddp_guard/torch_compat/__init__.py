"""Every private torch name that the guard uses, and every difference between versions."""

from mmddp_guard.torch_compat.autograd import *
from mmddp_guard.torch_compat.calls import *
from mmddp_guard.torch_compat.compiling import *
from mmddp_guard.torch_compat.cuda import *
from mmddp_guard.torch_compat.ddp import *
from mmddp_guard.torch_compat.groups import *
from mmddp_guard.torch_compat.scalers import *
from mmddp_guard.torch_compat.tensors import *
from mmddp_guard.torch_compat.timeouts import *
