"""The causes and fixes of well-known errors. To add one, add a row, and an example to its test."""

from __future__ import annotations

import re
from typing import NamedTuple

from mmddp_guard.errors import OUT_OF_MEMORY
from mmddp_guard.records.schema import Failure


class KnownError(NamedTuple):
    """One row of the table.

    Attributes:
        pattern: It is searched for in the error's last line, and then in its traceback. That
            begins with a line such as "in DataLoader", for the part of torch that raised.
        fix: The cause and what to do. Where the error does not prove the cause, it says so.
        depends_on_batch: Another batch may well pass, so dropping the step could help.
    """

    pattern: str
    fix: str
    depends_on_batch: bool = False


_WORKER = r'DataLoader worker \(pid.*'
WORKER_DIED = _WORKER + '(is killed by signal|exited unexpectedly)'
# A refused launch and a failed allocation are CUDA errors too, but leave the context intact.
BROKEN_DEVICE = (
    r'(?i)device-side assert|illegal (memory access|instruction)|misaligned address'
    r'|unspecified launch failure|uncorrectable (ECC|NVLink) error'
)
_AFTER_SIGKILL = (
    'The usual cause is a lack of host memory, which dmesg would show: lower num_workers, or ask '
    'for more memory. In a container, also check the size of /dev/shm.'
)
_SHARED_FOLDER = (
    'the ranks pass their results through a folder that the nodes do not share. Run from a shared '
    'one, or set {}.'
)

# The first row that matches counts.
KNOWN_ERRORS = (
    KnownError(
        BROKEN_DEVICE,
        'a kernel failed at or before this line, often on an index or a label out of range. Rerun '
        'with CUDA_LAUNCH_BLOCKING=1 to get its own line.',
    ),
    KnownError(
        'NCCL error.*out of memory',
        "NCCL needs GPU memory outside torch's cache. Lower the batch or image size, and look for "
        'other processes on this GPU.',
    ),
    KnownError(
        'NCCL error',
        'NCCL failed on this rank itself. Rerun with NCCL_DEBUG=INFO for its full reason.',
    ),
    KnownError(
        _WORKER + r'Bus error|unable to (write to file|allocate shared memory).*</torch_',
        "the loader's workers ran out of shared memory. Give /dev/shm more room (docker run "
        '--shm-size), or lower num_workers.',
    ),
    KnownError(
        _WORKER + 'signal: (Segmentation fault|Aborted|Floating|Illegal)',
        "compiled code crashed in one of the loader's workers, which may have been loading any of "
        'the coming batches. Run with num_workers=0 to get its line.',
    ),
    KnownError(
        _WORKER + r'exited unexpectedly with exit code',
        "one of the loader's workers exited by itself, so this line and this batch are not at "
        'fault. Run with num_workers=0 to get the line that exits.',
    ),
    KnownError(
        WORKER_DIED,
        "one of the loader's workers has ended, so this line and this batch are not at fault. "
        + _AFTER_SIGKILL,
    ),
    KnownError(
        r'(?s)\Ain DataLoader\n(?!.*Original Traceback).*\n(FileNotFound|Connection\w+|EOF)Error',
        "most likely one of the loader's workers ended as it handed a batch over. "
        + _AFTER_SIGKILL,
    ),
    KnownError(
        r'Too many open files|received 0 items of ancdata',
        "the process ran out of file descriptors, of which each tensor from a loader's worker "
        'takes one. Raise `ulimit -n`, or call '
        "torch.multiprocessing.set_sharing_strategy('file_system').",
    ),
    KnownError(
        f'(?i){OUT_OF_MEMORY.pattern}',
        'lower the batch or image size, or turn on AMP or activation checkpointing.',
        depends_on_batch=True,
    ),
    KnownError(
        r"DistributedDataParallel'( object)? has no attribute "
        r"'_(sync_|check_sync_|use_replicated_|replicated_|module_copies|passing_sync|run_ddp_)",
        'this code uses a private name of DDP that this version of torch does not have. Upgrade '
        'the package that the line belongs to, or install the torch that it was written for.',
    ),
    KnownError(
        r"DistributedDataParallel' object has no attribute",
        "the DDP wrapper does not pass the model's attributes on. Read it from model.module.",
    ),
    KnownError(
        r'modified by an inplace operation: \[[\w.]+ \[\d+\]\](?!, which is output)',
        "most likely the model ran twice before this backward, and DDP's second forward overwrote "
        "BatchNorm's statistics. Pass broadcast_buffers=False to DDP, or run one forward on the "
        'joined batch.',
    ),
    KnownError(
        'modified by an inplace operation',
        'a tensor that backward needs was changed in place, as by `+=`, inplace=True or an '
        'optimizer step. torch.autograd.set_detect_anomaly(True) shows the line that made it.',
    ),
    KnownError(
        'Expected more than 1 value per channel',
        'BatchNorm got one sample of size 1x1, as after a global pooling. Give each rank at least '
        'two samples in every batch, with drop_last=True for the last. Or use SyncBN or GroupNorm.',
        depends_on_batch=True,
    ),
    KnownError(
        r'Target -?\d+ is out of bounds|cur_target < n_classes|t >= 0 && t < n_classes'
        r'|Class values must be (smaller than num_classes|non-negative)',
        'a label is outside 0 to num_classes - 1. Set num_classes to the number of classes in the '
        'data, and map any other label, such as 255, to ignore_index.',
    ),
    KnownError(
        'Trying to backward through the graph a second time',
        'a part of this graph has had its backward already. Call backward() once, on the sum of '
        'the losses, and detach() any tensor that is kept from an earlier step.',
    ),
    KnownError(
        'mark a variable ready only once',
        'a parameter got two gradients in one backward, as under reentrant checkpointing. Pass '
        'use_reentrant=False to checkpoint(), and use parameters only inside forward.',
    ),
    KnownError(
        'training graph has changed',
        'with static_graph=True, every step must use the same parameters. Turn it off.',
    ),
    KnownError(
        'Expected to have finished reduction',
        'in the step before, some parameters got no gradient on this rank, and repair is off for '
        'this model. Use them on every batch, or pass find_unused_parameters=True to DDP.',
    ),
    KnownError(
        r'(?s)mmengine[^\n]*, in collect_results_cpu.*\nFileNotFoundError',
        _SHARED_FOLDER.format("collect_device='gpu' in each evaluator"),
    ),
    KnownError(
        r'(?s), in collect_results_cpu.*\nFileNotFoundError',
        _SHARED_FOLDER.format('evaluation.gpu_collect=True'),
    ),
)


def find(failure: Failure) -> KnownError | None:
    """Return the table's row for this error, if it has one."""
    # The error itself goes before one that was handled earlier, which its traceback also shows.
    for text in (failure.headline, f'in {failure.site.via}\n{failure.traceback}'):
        for known in KNOWN_ERRORS:
            if re.search(known.pattern, text):
                return known
    return None


def breaks_the_device(failure: Failure) -> bool:
    return bool(re.search(BROKEN_DEVICE, failure.headline))


def is_from_nccl(failure: Failure) -> bool:
    return 'NCCL error' in failure.headline


def is_death_of_a_worker(failure: Failure) -> bool:
    """Return whether a loader's worker has died. torch raises that in whichever line runs."""
    return bool(re.search(WORKER_DIED, failure.headline))
