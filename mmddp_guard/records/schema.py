"""What is known about one rank: its journal, and what its monitor saw.

The names of the fields are the stored format. ``codec`` reads their types, so they are written in a
form that Python 3.7 can evaluate.
"""

import enum
from dataclasses import dataclass, field
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

TOTAL = 'loss'  # the total's key in log_vars, and what marks the keys that it sums


class Phase(enum.IntEnum):
    """Lists a rank's phases, in the order in which they follow each other under one step number."""

    START = 0
    FORWARD = 1
    BACKWARD = 2
    UPDATE = 3
    BETWEEN = 4

    @property
    def in_step(self) -> bool:
        return Phase.START < self < Phase.BETWEEN


class State(enum.IntEnum):
    """Says how far a collective has come. NCCL returns before it has finished, hence ``QUEUED``."""

    FILLING = 0  # DDP's buckets, while backward still computes gradients
    CALLING = 1  # the launch has not returned
    LAUNCHED = 2  # asynchronous, and nobody waits for it yet
    WAITING = 3  # the rank is blocked until it ends
    QUEUED = 4  # the rank went on, and its GPU waits for the end
    FINISHED = 5
    FAILED = 6
    VOID = 7  # never launched after all; the next call takes its number


class Frame(NamedTuple):
    """Describes a stack frame.

    An ``installed`` one belongs to a package, and not to the user's own files.
    """

    path: str
    line: int
    function: str
    source: str = ''
    installed: bool = False

    @property
    def code(self) -> str:
        """Return the source without a comment, by which the same call is known on another line."""
        return self.source.partition(' #')[0].rstrip() or f'{self.path}:{self.line}'


class Site(NamedTuple):
    """Holds a call stack without torch's frames, innermost first.

    ``via`` sums up those left out.
    """

    frames: Tuple[Frame, ...] = ()
    via: str = ''


# DDP's own traffic, and the guard's messages where a verdict shows them beside a collective.
GRADIENTS = "DDP's gradient reduction"
REBUILD = "DDP's rebuild of its buckets"
BUFFERS = "DDP's broadcast of buffers or weights"
MESSAGE = 'message'
FRAMEWORK_OPERATIONS = (GRADIENTS, REBUILD, BUFFERS, MESSAGE)
FSDP_FIX = (
    'every rank must run each FSDP unit, and let it feed the loss. Or do not call fully_shard on '
    "this module: as a part of its parent's unit, it is repaired."
)


class Call(NamedTuple):
    """Holds a collective's arguments. ``size`` is the part of ``shapes`` that all ranks must share.

    ``unit`` names the module whose parameters or gradients FSDP2 sends.
    """

    operation: str
    dtype: str = ''
    size: Tuple[int, ...] = ()
    operator: str = ''
    root: Optional[int] = None
    shapes: Tuple[Tuple[int, ...], ...] = ()
    unit: str = ''

    @property
    def signature(self) -> Tuple[object, ...]:
        return (*self[:5], self.unit)


class Entry(NamedTuple):
    """Describes one collective.

    The calls with the same ``number`` in a lane pair up, meant to or not.

    Attributes:
        unwinding: launched while an exception was being handled.
        background: launched by another thread than the one that trains.
    """

    lane: str
    number: int
    call: Call
    site: Site = Site()
    step: int = 0
    phase: Phase = Phase.START
    state: State = State.FINISHED
    unwinding: bool = False
    background: bool = False

    @property
    def moment(self) -> Tuple[int, int]:
        """Return the step, and 1 in the gap after it or else 0, so that moments sort by time."""
        return self.step, 1 if self.phase is Phase.BETWEEN else 0


START_LANE = 'start'  # only a rank that was traced from init_process_group on has it
ABORTS = 'aborts'  # NCCL's watchdog ends the process
EXTENDED = 'extended'  # it is torch's default, which the guard has extended


class Lane(NamedTuple):
    """Describes calls that pair up by order: a group's, one rank's to another, or messages.

    Attributes:
        calls: the number that this rank has made.
        loose: the order on record may not be the true one, so it proves nothing.
        timeout: seconds after which torch ends a wait, if left to itself.
        on_timeout: one of the two constants above. Else the waiting call raises.
    """

    members: Tuple[int, ...]
    calls: int = 0
    loose: bool = False
    timeout: Optional[float] = None
    on_timeout: str = ''


class Awaiting(NamedTuple):
    """Describes a wait for the guard's own messages.

    ``needs`` pairs a rank with its message's number.
    """

    lane: str
    goal: str
    needs: Tuple[Tuple[int, int], ...]
    site: Site = Site()


class Batch(NamedTuple):
    """Describes a step's batch.

    ``images`` pairs a path with whether it had ground truth, if that is known.
    """

    step: int
    detail: str = ''
    images: Tuple[Tuple[str, Optional[bool]], ...] = ()
    ends_epoch: bool = False


BY_KEY = ' by key'  # ends the lane of a dict that takes one call for each key


class Stacked(NamedTuple):
    """Holds the keys of a dict whose values a collective seems to carry, as in ``reduce_dict``."""

    lane: str
    number: int
    keys: Tuple[str, ...]


class Timing(NamedTuple):
    """Holds the seconds in the gap before a step and in the step, each with the part waited."""

    step: int
    gap: float
    gap_waited: float
    inside: float
    inside_waited: float


class Failure(NamedTuple):
    """Describes an exception.

    It is a ``follow_on`` if it only tells that communication broke down.
    """

    headline: str
    traceback: str = ''
    site: Site = Site()
    step: int = 0
    follow_on: bool = False

    @property
    def type_name(self) -> str:
        """Return the name of the exception's type.

        The stored headline is ``Type: message``, as in a traceback's last line.
        """
        return self.headline.partition(':')[0]


class Objection(NamedTuple):
    """Holds a rank's own finding that it disagrees with others."""

    reason: str
    fix: str = ''


class Ending(NamedTuple):
    """Says how a rank left. ``how`` is one of the constants below."""

    how: str
    site: Site = Site()
    status: Optional[int] = None


CLOSED = 'closed'  # Guard.close(); the program may go on
FINISHED = 'finished'  # the end of the program
RAISED = 'raised'
EXITED = 'exited'  # with a status other than 0
INTERRUPTED = 'interrupted'  # Ctrl+C


class Death(NamedTuple):
    """Describes the end of a rank's process.

    Without a ``signal`` or a ``status``, the cause is unknown.

    Attributes:
        in_native_thread: a thread that Python does not know raised the signal.
    """

    at: float
    signal: str = ''
    status: Optional[int] = None
    out_of_memory: bool = False
    in_native_thread: bool = False


class Observation(NamedTuple):
    """Holds what a monitor sees from outside. Durations leave out the time a job was suspended.

    Attributes:
        quiet: seconds since the journal last changed.
        waited: the part of those in which the process was not stopped.
        stage: seconds since the rank last entered or left a step.
        idle: seconds for which it has used under 2% of a core and moved no data.
        device_pending: seconds for which its GPU has failed to finish what was queued. Negative
            once it has, and None if nobody asked.
        severed: the ranks whose end of the guard's channel has closed.
        activity: what its whole stack suggests, such as "evaluating".
        in_phase: seconds since it entered its phase.
        signalled_at: when a signal asked it to end, by its node's clock.
        in_call: seconds in one call for a loader's next batch, or of ``synchronize``.
        device_stuck: as ``device_pending``, but also for work that was queued later.
        nccl_error: what NCCL's watchdog has found, by torch's name for it.
        worker_stack: that of the loader's worker for whose batch it waits.
        without_io: seconds in which it has moved no data, and its GPU has finished nothing.
        spinning: the part of those in which its training thread ran, and reached no new line.
    """

    quiet: float = 0.0
    waited: float = 0.0
    stage: float = 0.0
    idle: float = 0.0
    stopped: bool = False
    holds_gil: bool = False
    stack: Site = Site()
    lock_file: str = ''
    device_pending: Optional[float] = None
    severed: Tuple[int, ...] = ()
    signalled_at: Optional[float] = None
    death: Optional[Death] = None
    activity: str = ''
    in_phase: float = 0.0
    in_call: float = 0.0
    device_stuck: float = 0.0
    nccl_error: str = ''
    worker_stack: Site = Site()
    without_io: float = 0.0
    spinning: float = 0.0


class Finding(NamedTuple):
    """Says what is wrong with a job. It becomes a verdict if it stops the job, or else a warning.

    Attributes:
        kind: one of those in docs/verdicts.md.
        paragraphs: the evidence, as lines.
        provisional: ranks are still on their way, and may show who the odd one is.
        skip_helps: ``on_bad_step='skip'`` would have dropped the step, where the job can use it.
        blames_batch: the fix is to begin with what to look for in the culprits' batches.
    """

    kind: str
    culprits: Tuple[int, ...]
    step: int
    summary: str
    paragraphs: Sequence[Sequence[str]] = ()
    fix: str = ''
    provisional: bool = False
    skip_helps: bool = False
    blames_batch: bool = False


@dataclass
class Record:
    """Holds one rank's state, and its latest collectives in the order of launch.

    Attributes:
        steps_run: steps begun, whereas ``step`` is the number that messages show.
        unordered: DDP's ``join()`` is in use, or the journal overflowed: no lane can be compared.
        failure: the latest exception that was seen.
        abandoned: the latest exception that ended a step.
        finding: a verdict that the rank itself has reached.
        dropped: the latest step that it dropped, or 0.
        repairs: what the log said of the first repair of each kind. Only one rank has it.
        recovering: it is still leaving that step, so a circle of waits may yet open.
    """

    rank: int
    step: int = 0
    steps_run: int = 0
    phase: Phase = Phase.START
    unordered: bool = False
    lanes: Dict[str, Lane] = field(default_factory=dict)
    entries: List[Entry] = field(default_factory=list)
    batches: Tuple[Batch, ...] = ()
    awaiting: Optional[Awaiting] = None
    failure: Optional[Failure] = None
    abandoned: Optional[Failure] = None
    objection: Optional[Objection] = None
    ending: Optional[Ending] = None
    seen: Observation = field(default_factory=Observation)
    finding: Optional[Finding] = None
    dropped: int = 0
    recovering: bool = False
    stacked: Optional[Stacked] = None
    repaired_steps: int = 0
    dropped_steps: int = 0
    repairs: Tuple[str, ...] = ()

    @property
    def has_left(self) -> bool:
        return self.ending is not None or self.seen.death is not None

    def batch_at(self, step: int) -> Batch:
        return next((batch for batch in self.batches if batch.step == step), Batch(step))


class ProcessId(NamedTuple):
    """Tells a live rank from a dead one, for a reader with the same ``host``."""

    host: str
    pid: int
    birth: str


SILENT_AFTER = 3.0  # seconds; monitors report every second


class Absence(NamedTuple):
    """Describes a rank whose monitor does not answer: its link has ``closed``, or is silent."""

    closed: bool
    silent_for: float = 0.0


# Any other front end is the name of a class that takes the options as arguments.
RUN_COMMAND, CONFIG_FILE = 'mmddp-guard run', 'config'


class Job(NamedTuple):
    """Holds the facts of a run that do not change.

    Attributes:
        nodes: each rank's node, by name.
        starting: no guard exists yet, so no stall stops the job.
        timeout_setting: where users of this host set the process group's timeout.
        can_skip: ``on_bad_step='skip'`` would work here, so a verdict may advise it.
        front_end: what takes the guard's options in this job.
    """

    nodes: Mapping[int, str]
    warn_after: float = 60
    stall_timeout: float = 600
    starting: bool = False
    timeout_setting: str = 'init_process_group(timeout=...)'
    can_skip: bool = True
    front_end: str = 'Guard'


Records = Mapping[int, Record]
Absences = Mapping[int, Absence]


class SaveOffer(NamedTuple):
    """Offers a rank's weights after ``step`` for saving.

    With an ``obstacle``, they are not known to be valid.
    """

    step: int = 0
    fingerprint: int = 0
    obstacle: str = ''
    last_good: str = ''
    resume: str = ''  # from ``last_good``
    shard: Optional[Tuple[str, int, str]] = None  # where it serves its part of ZeRO's state
    replay: str = ''  # how to run the batch again that it has stored
    has_drifted: bool = False  # its only obstacle is that the other ranks' weights differ


class SaveResult(NamedTuple):
    """Says how the emergency checkpoint went.

    With an ``obstacle`` nothing was saved, and ``path`` is the last good checkpoint, if any.
    """

    path: str = ''
    resume: str = ''
    step: Optional[int] = None
    rank: Optional[int] = None
    obstacle: str = ''
    drifted: str = ''  # the file with one rank's weights, after a verdict on drift
