"""``mmddp_guard.replay``: replays the latest capture, and words the answer."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from pathlib import Path
from typing import Iterator

import torch
from torch import nn

from mmddp_guard import backend, cpu_mode, samples
from mmddp_guard.cpu_mode import sync_batchnorm
from mmddp_guard.diagnosis import places
from mmddp_guard.patching import Patches
from mmddp_guard.records import captures, store
from mmddp_guard.records.captures import CannotReplay, Header
from mmddp_guard.records.codec import Json
from mmddp_guard.replaying import files, oddities, openmmlab, step
from mmddp_guard.replaying.step import CapturedStep, Fault, LossesOf
from mmddp_guard.wording import at_most, indented, show

_NEEDS_THE_MODEL = (
    'this run has no OpenMMLab config from which to build its model. Build it in Python, and call '
    'mmddp_guard.replay({!r}, model).'
)
_NOT_AGAIN = (
    'That points at the hardware, at another rank (through SyncBN or another collective), or at '
    'something that is not deterministic.'
)
_NO_WEIGHTS = "The run's weights were lost with its CUDA context, so this model kept its own."
_LACKS_BATCHES = 'But only the last batches of the accumulation window were kept.'
_NO_LOSS = (
    "But the loss could not be rebuilt, since the model returns no dict with a key 'loss'. Pass "
    'losses_of, and in the run give guard.step(batch=...) all that the loss needs.'
)
_UNUSED_NAN = (
    'But the loss could not be rebuilt: the batch has values that are not finite in {}, and this '
    'loss does not use them. Pass losses_of, with the loss of the training loop.'
)
_DEVICE_ERROR = re.compile(r'Accelerator|OutOfMemory')


def replay(
    work_dir: str | os.PathLike[str],
    model: nn.Module,
    losses_of: LossesOf | None = None,
    pdb: bool = False,
) -> Json:
    """Run the step that broke a run again, in this process. Prints the answer, and returns it.

    Args:
        work_dir: The guard's.
        model: Built as for training, on any device. It gets the weights of that step.
        losses_of: Takes the model and the batch, and returns a loss or a dict of losses. By default
            the model is called as it was in the run.
        pdb: Stop in the debugger at the guilty line.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f'mmddp_guard: model must be a torch module, not {type(model).__name__}.')
    return answer(os.fspath(work_dir), model, losses_of, pdb)


def answer(
    work_dir: str,
    model: nn.Module | None,
    losses_of: LossesOf | None,
    pdb: bool,
    prints: bool = True,
) -> Json:
    """Replay the latest capture, and return the answer.

    Without a model, the capture's config gives one.
    """
    found: tuple[CapturedStep, Fault] | None = None
    with contextlib.ExitStack() as stack:
        try:
            paths = captures.latest_under(work_dir)
            header = captures.read_header(paths[0])
            if model is None:
                model, losses_of = _built(header, work_dir)
            model = backend.uncompiled(model)
            model = (
                model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
            )
            stack.enter_context(_as_one_rank())
            model = model.cpu() if header.broke_device else model
            document, found = _replay(paths, model, losses_of)
            with contextlib.suppress(OSError):  # for `report`
                store.write_whole(str(paths[0].with_name(captures.ANSWER)), json.dumps(document))
        except CannotReplay as error:
            document = captures.no_answer(str(error))
        if prints:
            show(document['text'], sys.stdout)
        if pdb and found is not None:
            found[0].debug(found[1])
    return document


def _built(header: Header, work_dir: str) -> tuple[nn.Module, LossesOf]:
    if header.recipe is None:
        raise CannotReplay(_NEEDS_THE_MODEL.format(work_dir))
    # A failed kernel tells no line, and ends the CUDA context. The CPU raises in its place.
    gpu = backend.first_gpu() if header.was_on_device and not header.broke_device else None
    if gpu is None:
        cpu_mode.enable()
    try:
        model, losses_of = openmmlab.build(header.recipe)
    except CannotReplay:
        raise
    except Exception as error:
        raise CannotReplay(f"building the run's model failed with {_headline(error)}") from None
    return (model if gpu is None else model.to(gpu)), losses_of


@contextlib.contextmanager
def _as_one_rank() -> Iterator[None]:
    """Let a distributed model run in this process alone.

    The model's collectives get a group of one, and SyncBN works as BatchNorm.
    """
    if len(backend.ranks_and_own_rank(backend.default_group())[0]) > 1:
        raise CannotReplay('this process is one of several ranks. Replay in a single process.')
    with contextlib.ExitStack() as stack:
        patches = Patches()
        stack.callback(patches.undo)
        patches.set(nn.SyncBatchNorm, 'forward', sync_batchnorm.forward)
        if backend.default_group() is None and torch.distributed.is_available():
            backend.init_group_of_one()
            stack.callback(torch.distributed.destroy_process_group)
        yield


def _replay(
    paths: list[Path], model: nn.Module, losses_of: LossesOf | None
) -> tuple[Json, tuple[CapturedStep, Fault] | None]:
    header = captures.read_header(paths[0])
    weights = files.StoredWeights(paths[0].parent, header, model)
    weights.load_into(model)
    doubt = '' if weights.are_the_runs else _NO_WEIGHTS
    for path in paths:
        header = captures.read_header(path)
        if not doubt and header.lacks_batches and header.kind == 'nonfinite':
            doubt = _LACKS_BATCHES
        for kept in files.read(path, f"rank {header.rank}'s batch"):
            captured = CapturedStep(kept, model, weights, losses_of)
            fault = captured.run()
            if fault is not None:
                _require_same_kind(fault, header)
                fault = captured.locate(fault)
                document = _reproduced(header._replace(step=kept['step']), captured, fault, model)
                if not weights.are_the_runs:
                    document['text'] += f'\n  {_NO_WEIGHTS}'
                return {**document, 'capture': str(path)}, (captured, fault)
            if not doubt and not captured.gives_a_loss:
                doubt = _NO_LOSS
            unused = backend.nonfinite_names(samples.tensors_by_key(captured.batch))
            if not doubt and unused and losses_of is None:
                doubt = _UNUSED_NAN.format(unused[0] or 'a tensor')
    if doubt:
        raise CannotReplay(f'in the run, {header.summary}. Here all is finite. {doubt}')
    is_elsewhere = header.was_on_device and not any(map(backend.is_on_device, model.parameters()))
    lines = [
        f'mmddp_guard: it does NOT happen again. In the run, {header.summary}.',
        'Here, with the same batch, weights and random state, all is finite and nothing raises.',
        _NOT_AGAIN,
    ]
    if losses_of is None:
        lines.append(
            'If the loop adds a loss outside the model, pass losses_of to replay that too.'
        )
    if is_elsewhere:
        lines.append('The run was on a GPU and this was on the CPU, so try on a GPU too.')
    return {**captures.no_answer(''), **_about(header, lines), 'reproduced': False}, None


def _require_same_kind(fault: Fault, header: Header) -> None:
    """Raise ``CannotReplay`` if the step raised another kind of error here than in the run.

    In that case it is the replay that does not work.
    """
    is_any = not header.error or header.broke_device or _DEVICE_ERROR.search(header.error)
    is_same = header.kind == 'crash' and (is_any or header.error == fault.what)
    if fault.error is not None and not is_same:
        where = ''.join(f' {line}' for line in places.describe_site(fault.site)[:1])
        raise CannotReplay(
            f'in the run, {header.summary}. Here the step raised {_headline(fault.error)}{where}'
        )


def _headline(error: BaseException) -> str:
    return f'{type(error).__name__}: {" ".join(str(error).split())[:300]}'


def _about(header: Header, lines: list[str]) -> Json:
    return {'step': header.step, 'rank': header.rank, 'text': indented(lines)}


def _reproduced(header: Header, captured: CapturedStep, fault: Fault, model: nn.Module) -> Json:
    guilty, classes = captured.guilty_samples(fault), oddities.class_count(model)
    names = [captured.names[at] for at in guilty]
    odd = [oddities.describe(captured.select([at]), classes) for at in guilty]
    shown = [
        name + ''.join(f', with {what}' for what in sample_oddities)
        for name, sample_oddities in zip(names, odd)
    ]
    heading = 'This sample is enough to cause it:' if len(names) == 1 else 'These samples cause it:'
    if len(names) == len(captured.names) > 1 and not any(odd):
        heading = 'No sample can be singled out, so look at the weights and the code. The batch:'
    lines = [
        f'mmddp_guard: it happens again. In the run, {header.summary}.',
        *_describe(fault, model),
        *([heading] if names else []),
        *(f'    {line}' for line in at_most(shown, 16, 'samples')),
    ]
    frame = next(iter(places.own_frames(fault.site)), None)
    return {
        **captures.no_answer(''),
        **_about(header, lines),
        'reproduced': True,
        'module': fault.module,
        'samples': names,
        'phase': fault.phase,
        'line': frame and f'{frame.path}:{frame.line}',
        'oddities': dict(zip(names, odd)),
    }


def _describe(fault: Fault, model: nn.Module) -> list[str]:
    if fault.phase == step.INPUT:
        return ['The batch itself is not finite, before any module has run.']
    module = dict(model.named_modules()).get(fault.module) if fault.module is not None else None
    where = 'Code outside the model'
    if module is not None:
        where = f'{fault.module or "The model itself"} ({type(module).__name__})'
    if fault.error is not None:
        what = f'raised {_headline(fault.error)}'
    elif fault.phase == step.BACKWARD:
        what = f'is the first whose gradient is not finite although its loss was, in {fault.what}'
    else:
        what = 'is the first whose output is not finite although its input was'
    bad_weights = (
        [] if module is None else backend.nonfinite_names(module.named_parameters(recurse=False))
    )
    notes = [f'Its {name} was not finite before the step.' for name in bad_weights]
    return [
        f'{where} {what}',
        *(f'    {line}' for line in places.describe_site(fault.site)),
        *notes,
    ]
