"""A rank that imports the cure, as a config would, and then needs a sound all-reduce."""

import importlib
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

if __name__ == '__main__':
    importlib.import_module('mmddp_guard.cure')
    dist.init_process_group('gloo')
    values = torch.ones(2000)
    dist.all_reduce(values)
    settings = {name: value for name, value in os.environ.items() if name.startswith('NCCL_')}
    is_right = bool((values == dist.get_world_size()).all())
    Path(f'rank{dist.get_rank()}').write_text(json.dumps([is_right, settings]))
    dist.barrier()
