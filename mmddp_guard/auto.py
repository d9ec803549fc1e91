"""Importing this guards every OpenMMLab runner that trains, and leaves its config's hooks alone.

custom_imports = dict(imports=['mmddp_guard.auto'], allow_failed_imports=False)
"""

from mmddp_guard import hosts as _hosts
from mmddp_guard.hosts import configs as _config_files
from mmddp_guard.hosts import script as _script

_config_files.guard_every_runner()
if _hosts.unsupported:
    _script.activate_with_defaults()
