"""Makes each framework of a restarted job resume from the job's latest checkpoint.

The frameworks write their files through buffers, where ``torch.save`` shows no path. So their own
checkpoints are noted here too.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from typing import Any, Iterator

from mmddp_guard import backend, hosts
from mmddp_guard.errors import GuardError, failsafe
from mmddp_guard.guard import find_restart
from mmddp_guard.hosts.script import settings
from mmddp_guard.patching import Original, Patches, when_imported
from mmddp_guard.records import jobs

_FULL_LOAD, _SAFE_LOAD = 'TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', 'TORCH_FORCE_WEIGHTS_ONLY_LOAD'
_LOST = 'a restart may miss a checkpoint'


def restart_checkpoint(work_dir: str | os.PathLike[str] | None = None) -> str | None:
    """Return the path of the checkpoint to resume from, or None if the script should start afresh.

    That is the latest checkpoint of this job's earlier starts. So a job's first start gets None,
    whatever its folder holds. Every rank must call it, after ``init_process_group``. The guard's
    step numbers then go on from the checkpoint's.

    Args:
        work_dir: That of the script's own ``Guard``. Under ``--max-restarts`` it is not needed.
    """
    if hosts.is_launched() and backend.default_group() is None:
        raise GuardError(
            'call restart_checkpoint() after init_process_group(), so that the ranks can agree on '
            'the file.'
        )
    flags = settings.given()
    if work_dir is None or flags.get('overrules_work_dir'):
        work_dir = flags.get('work_dir', settings.WORK_DIR)
    found = find_restart(os.path.abspath(work_dir), with_scripts_files=True)
    if found is None:
        return None
    jobs.this_process.resumed_step = found.step
    return found.path


class Resuming:
    """Wraps the place where each framework loads a checkpoint, and where it saves one.

    Args:
        work_dir: That of ``mmddp-guard run``. A job's other work folders are found through it.
    """

    def __init__(self, work_dir: str, patches: Patches) -> None:
        self._work_dir, self._patches = work_dir, patches
        self._checkpointers: weakref.WeakSet[Any] = weakref.WeakSet()  # detectron2's
        self._runner_to_resume: Any = None

    def install(self) -> None:
        """Follow the frameworks. A version that lacks a name does not resume, and is told so."""
        self._wrap('mmengine.runner.runner', 'Runner.train', self._train_mmengine)
        self._wrap('mmengine.runner.runner', 'Runner.load_or_resume', self._load_mmengine)
        self._wrap('mmengine.runner.runner', 'save_checkpoint', _save_mmengine)
        for module, kind in (('epoch', 'EpochBasedRunner'), ('iter', 'IterBasedRunner')):
            self._wrap(f'mmcv.runner.{module}_based_runner', f'{kind}.run', self._run_mmcv1)
            self._wrap(f'mmcv.runner.{module}_based_runner', 'save_checkpoint', _save_mmcv1)
        self._wrap('transformers.trainer', 'Trainer.train', self._train_huggingface)
        self._wrap('transformers.trainer', 'Trainer._save_checkpoint', _save_huggingface)
        for package in ('lightning.pytorch', 'pytorch_lightning'):
            module = f'{package}.trainer.connectors.checkpoint_connector'
            for kind in ('_CheckpointConnector', 'CheckpointConnector'):  # the second before 2.0
                self._wrap(module, f'{kind}._restore_modules_and_callbacks', self._load_lightning)
            self._wrap(f'{package}.trainer.trainer', 'Trainer.save_checkpoint', _save_lightning)
        self._wrap('fvcore.common.checkpoint', 'Checkpointer.__init__', self._note_checkpointer)
        self._wrap('fvcore.common.checkpoint', 'Checkpointer.save', _save_detectron2)
        self._wrap('detectron2.engine.train_loop', 'TrainerBase.train', self._train_detectron2)
        self._wrap('accelerate.accelerator', 'Accelerator.save_state', _save_accelerate)
        self._wrap('ultralytics.engine.trainer', 'BaseTrainer.setup_model', self._load_ultralytics)
        self._wrap('ultralytics.engine.trainer', 'BaseTrainer.save_model', _save_ultralytics)

    def _wrap(self, module_name: str, dotted: str, around: Any) -> None:
        def wrap(module: object) -> None:
            kind, _, name = dotted.rpartition('.')
            owner = getattr(module, kind, None) if kind else module
            if hasattr(owner, name):
                self._patches.wrap(owner, name, around)

        when_imported(module_name, wrap)

    def _checkpoint(self) -> str | None:
        found = find_restart(self._work_dir) if jobs.this_process.should_resume else None
        return None if found is None else found.path

    def _train_mmengine(self, train: Original, runner: Any, *args: object, **kw: object) -> object:
        path = self._checkpoint()
        if path is not None:
            runner._resume, runner._load_from, runner._has_loaded = True, path, False
            self._runner_to_resume = runner
        return train(runner, *args, **kw)

    def _load_mmengine(self, load: Original, runner: Any, *args: object, **kw: object) -> object:
        if runner is not self._runner_to_resume:
            return load(runner, *args, **kw)
        self._runner_to_resume = None
        with _trusted():
            return load(runner, *args, **kw)

    def _run_mmcv1(self, run: Original, runner: Any, *args: object, **kw: object) -> object:
        path = self._checkpoint()
        if path is not None:
            Patches().wrap(runner, 'resume', _resume_trusted)
            runner.resume(path)
            # An EMA hook makes its buffers as the run begins, and then resumes once more.
            for hook in runner.hooks:
                if type(hook).__name__.endswith('EMAHook') and hasattr(hook, 'checkpoint'):
                    hook.checkpoint = path
        return run(runner, *args, **kw)

    def _train_huggingface(
        self, train: Original, trainer: Any, *args: object, **kw: object
    ) -> object:
        path = self._checkpoint()
        if path is None:
            return train(trainer, *args, **kw)
        kw.pop('resume_from_checkpoint', None)
        return train(trainer, path, *args[1:], **kw)

    def _load_lightning(
        self, restore: Original, connector: Any, *args: object, **kw: object
    ) -> object:
        path = self._checkpoint() if connector.trainer.state.fn == 'fit' else None
        if path is None:
            return restore(connector, *args, **kw)
        kw.pop('checkpoint_path', None)
        with _trusted():
            return restore(connector, path, *args[1:], **kw)

    def _load_ultralytics(self, set_up: Original, trainer: Any) -> object:
        path = self._checkpoint()
        if path is not None:
            trainer.model = trainer.args.model = trainer.args.resume = path
            trainer.resume = True
        return set_up(trainer)

    def _note_checkpointer(self, make: Original, made: Any, *args: object, **kw: object) -> None:
        make(made, *args, **kw)
        self._checkpointers.add(made)

    def _train_detectron2(
        self, train: Original, trainer: Any, *args: object, **kw: object
    ) -> object:
        """Load through the checkpointer that holds the trainer.

        ``resume_or_load`` is too early: a script then picks the first iteration by its own flag.
        """
        holders = [c for c in self._checkpointers if c.checkpointables.get('trainer') == trainer]
        path = self._checkpoint() if holders else None
        if path is None:
            return train(trainer, *args, **kw)
        with _trusted():
            holders[0].load(path)
        kw.pop('start_iter', None)
        return train(trainer, trainer.iter + 1, *args[1:], **kw)


@contextlib.contextmanager
def _trusted() -> Iterator[None]:
    """Let ``torch.load`` read all of a file that this job wrote, as before torch 2.6."""
    is_needed = backend.loads_weights_only() and not {_FULL_LOAD, _SAFE_LOAD} & set(os.environ)
    if is_needed:
        os.environ[_FULL_LOAD] = '1'
    try:
        yield
    finally:
        if is_needed:
            del os.environ[_FULL_LOAD]


def _resume_trusted(resume: Original, *args: object, **kwargs: object) -> object:
    with _trusted():
        return resume(*args, **kwargs)


def _save_mmengine(
    save: Original, checkpoint: Any, filename: Any, *args: object, **kw: object
) -> object:
    result = save(checkpoint, filename, *args, **kw)
    if 'optimizer' in checkpoint:
        _note(filename)
    return result


def _save_mmcv1(
    save: Original, model: object, filename: Any, optimizer: object = None, *args: Any, **kw: Any
) -> object:
    result = save(model, filename, optimizer, *args, **kw)
    if optimizer is not None:
        _note(filename)
    return result


def _save_lightning(save: Original, trainer: Any, *args: Any, **kw: Any) -> object:
    result = save(trainer, *args, **kw)
    given = {**dict(zip(('filepath', 'weights_only'), args)), **kw}
    if trainer.is_global_zero and not given.get('weights_only'):
        _note(given['filepath'])
    return result


def _save_huggingface(save: Original, trainer: Any, *args: object, **kw: object) -> object:
    result = save(trainer, *args, **kw)
    if trainer.args.should_save and not getattr(trainer.args, 'save_only_model', False):
        _note(os.path.join(trainer.args.output_dir, f'checkpoint-{trainer.state.global_step}'))
    return result


def _save_detectron2(save: Original, checkpointer: Any, name: str, **kw: object) -> object:
    result = save(checkpointer, name, **kw)
    if checkpointer.save_to_disk and 'trainer' in checkpointer.checkpointables:
        _note(os.path.join(checkpointer.save_dir, f'{name}.pth'))
    return result


def _save_ultralytics(save: Original, trainer: Any, *args: object, **kw: object) -> object:
    result = save(trainer, *args, **kw)
    if result is not False:  # it refuses to save an EMA that is not finite
        _note(trainer.last)
    return result


def _save_accelerate(save: Original, accelerator: Any, *args: object, **kw: object) -> object:
    folder = save(accelerator, *args, **kw)
    if accelerator.is_main_process and folder is not None:
        _note(folder)
    return folder


@failsafe(_LOST)
def _note(path: Any) -> None:
    """Note a regular checkpoint on a local disk. An emergency one has a hidden name at first."""
    is_training_thread = threading.current_thread() is threading.main_thread()
    if is_training_thread and os.path.exists(path) and not os.path.basename(path).startswith('.'):
        jobs.this_process.note_checkpoint(os.path.abspath(path))
