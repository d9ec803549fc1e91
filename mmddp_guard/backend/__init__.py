"""All that knows torch's insides: every private name, and every difference between versions."""

from mmddp_guard.backend.accelerator import *
from mmddp_guard.backend.autograd import *
from mmddp_guard.backend.data import *
from mmddp_guard.backend.ddp import *
from mmddp_guard.backend.fsdp import *
from mmddp_guard.backend.groups import *
from mmddp_guard.backend.tensors import *
