"""Draws a healthy training program from what people write. The same seed gives the same one."""

import dataclasses
import random

from tests.support import launch, loop, toy

FAULTS = ('forward raises', 'backward raises', 'NaN loss', 'NaN gradient', 'skips a call', 'killed')
STEPS = 6


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int = 0
    front_end: str = 'parse_losses'  # or 'step' without it, or 'run' without any guard code
    second_model: str = ''  # 'chained' behind the first, or trained 'in turn'
    optimizer: str = 'SGD'
    two_optimizers: bool = False
    wrapper: str = ''
    closure: bool = False
    scheduler: bool = False
    passes: str = 'one'
    function: str = ''
    accumulation: str = ''  # over 'steps', also without no_sync, or 'inside' one step
    clipping: bool = False
    amp: bool = False
    checkpointing: str = ''
    frozen: bool = False
    shared: bool = False
    batch_norm: bool = False
    comm_hook: str = ''
    groups: str = ''
    copies: bool = False
    resumes: bool = False
    evaluates: bool = False
    bucket_view: bool = False
    find_unused: bool = False
    keeps_zeros: bool = False
    options: tuple = ()
    branch: str = ''  # under find_unused: used 'never', in 'some steps' or on 'some ranks'
    data: str = ''  # from a DataLoader
    rank_0_alone: str = ''  # before it broadcasts the weights
    reference_first: bool = False

    def __str__(self):
        fields = dataclasses.fields(self)
        changed = [f.name for f in fields if getattr(self, f.name) != f.default]
        return f'Program({", ".join(f"{name}={getattr(self, name)!r}" for name in changed)})'


_CHOICES = dict(
    front_end=['step', 'run'],
    second_model=['chained', 'in turn'],
    optimizer=['Adam', 'AdamW', 'RMSprop', 'LBFGS'],
    wrapper=['Noam', 'Lookahead'],
    passes=['two forwards', 'towers', 'first under no_sync'],
    function=['reverses', 'takes parameters', 'communicates'],
    accumulation=['steps', 'steps without no_sync', 'inside'],
    checkpointing=['reentrant', *['non-reentrant'] * toy.HAS_NON_REENTRANT],
    comm_hook=['all_reduce', 'fp16'] if toy.TORCH >= (1, 10) else [''],
    branch=['never', 'some steps', 'some ranks'],
    data=['lazy', 'captions', 'unequal shards', 'resampled'],
    rank_0_alone=['warms up', 'updates'],
    groups=['own group', 'pair reduces', 'late norm'],
    options=[(('on_bad_step', 'skip'),), (('lockstep', True),), (('drift_interval', 2),)],
)


def draw(seed):
    chance = random.Random(seed)
    while True:
        share = chance.choice([0.15, 0.3, 0.5])
        names = [field.name for field in dataclasses.fields(Program)][1:]
        chosen = [n for n in names if chance.random() < (0.6 if n == 'front_end' else share)]
        chosen += ['find_unused'] * ('branch' in chosen)
        program = Program(seed, **{n: chance.choice(_CHOICES.get(n, [True])) for n in chosen})
        if _works_in_stock(program):
            return program


def _works_in_stock(it):
    has_scaler = loop.HAS_CPU_SCALER or launch.on_gpu()
    is_simple = not (it.two_optimizers or it.wrapper or it.second_model)
    return not any(
        [
            it.amp and (it.closure or it.wrapper or not has_scaler),
            it.closure and (it.two_optimizers or it.second_model or 'steps' in it.accumulation),
            it.optimizer == 'LBFGS' and not (it.closure and is_simple),
            it.checkpointing == 'reentrant' and (it.find_unused or it.shared),
            it.passes == 'towers' and (it.find_unused or it.second_model == 'chained'),
            it.branch and not it.find_unused,
            # Stock then pairs a bucket with the function's all-reduce.
            it.branch == 'some ranks' and it.function == 'communicates',
            it.rank_0_alone == 'updates' and (it.closure or it.amp or it.scheduler or it.wrapper),
            it.front_end == 'run' and it.options == (('on_bad_step', 'skip'),),
        ]
    )


def draw_fault(seed):
    """A program, the fault, its rank and its step."""
    program, chance = draw(seed), random.Random(f'fault {seed}')
    program = dataclasses.replace(program, options=(), resumes=False, rank_0_alone='')
    kinds = [kind for kind in FAULTS if not (program.amp and 'NaN' in kind)]  # a scaler skips those
    return program, chance.choice(kinds), chance.randrange(3), chance.randrange(2, STEPS)
