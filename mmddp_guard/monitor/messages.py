"""Every message between a rank, its monitor and the coordinator. JSON, and never pickled."""

import enum
from typing import Dict, List, NamedTuple, Optional, Tuple

from mmddp_guard.comm.connection import MAX_PAYLOAD, Connection, frame
from mmddp_guard.records import codec
from mmddp_guard.records.codec import Json
from mmddp_guard.records.schema import Job, Observation, SaveOffer, SaveResult, Site, Timing

# The function in which a rank asks its GPU. A stack dump that shows it means that the GPU is stuck.
DEVICE_PROBE = '_device_state'

# The kinds of an ``OfferRequest`` after SIGTERM. After the second, the program goes on.
TERMINATED, HANDLED = 'terminated', 'handled'

# From a rank to its monitor.


class Config(NamedTuple):
    """Configures a monitor, as the first message that it gets.

    It goes by socket and not by the command line, as it has the token.

    Attributes:
        journal, dumps, link, rank_states: File descriptors. ``link`` is the coordinator's
            listener, or another monitor's connection to it.
        python_thread: The training thread, as Python's stack dumps name it.
        training_thread, client_thread: As Linux knows them.
        stack_signal, halting_signal, exit_signal: See ``signals.StackDumps``.
        defers_sigterm: See ``sigterm.SigtermHandler``.
    """

    rank: int
    pid: int
    job: Job
    run: str
    coordinator: int
    token: str
    link: int
    journal: int
    dumps: Dict[str, int]
    python_thread: int
    stack_signal: Optional[int]
    halting_signal: Optional[int]
    defers_sigterm: bool
    work_dir: Optional[str]
    log_files: Tuple[str, ...]
    facts: Dict[str, str]
    training_thread: Optional[int] = None
    client_thread: Optional[int] = None
    exit_signal: Optional[int] = None
    rank_states: Optional[int] = None


class ReadJournal(NamedTuple):
    """Wakes the monitor: the rank has written something that cannot wait."""


class Quit(NamedTuple):
    """Ends this monitor, as start-up is over."""


class HandlerChanged(NamedTuple):
    """Says that the program has set a handler for SIGTERM, or has removed it."""

    defers_sigterm: bool


class SavingThread(NamedTuple):
    """Names the thread that offers and saves, as Linux knows it."""

    thread: int


class Writing(NamedTuple):
    """Names the hidden file of a checkpoint, which the monitor removes if the rank dies."""

    path: str


class DeviceState(NamedTuple):
    """Says whether a rank's GPU makes progress.

    See ``Observation``. ``worked``: it has finished something since the last question.
    """

    pending: float
    stuck: float
    worked: bool


class ProbeReply(NamedTuple):
    """Answers a ``ProbeRequest``.

    See ``Observation``. ``is_receiving``: the training thread reads from a socket, or else the
    loader's worker that it waits for does. ``batches`` counts the calls for any loader's next.
    """

    progress: int
    stack: Site
    lock_file: str
    activity: str
    severed: Tuple[int, ...]
    in_call: float
    is_receiving: bool
    nccl_error: str = ''
    device: Optional[DeviceState] = None
    worker_stack: Site = Site()
    batches: int = 0


# From a monitor to its rank.


class ProbeRequest(NamedTuple):
    """Asks for the stack, and with ``device`` also whether the GPU is stuck."""

    progress: int
    device: bool
    all_streams: bool
    shortest_timeout: float


class AllowSigterm(NamedTuple):
    """Lets a deferred SIGTERM take effect."""


class Goodbye(NamedTuple):
    """Says that the monitor ends on purpose."""


# From a monitor to the coordinator.


class Heartbeat(NamedTuple):
    """Tells the coordinator enough to know when to ask for the records.

    Attributes:
        progress: The journal's count of changes, once the rank has come to rest.
        urgent: The rank has ended, or has found a fault itself.
        overdue: It has been quiet for half the shortest timeout.
        failed: It has ended or found a fault, and no SIGTERM was the cause.
        has_handler: The program handles SIGTERM.
        must_end: It has got a second SIGTERM or Ctrl+C, so nobody waits for a checkpoint.
        got_ctrl_c: It was Ctrl+C.
    """

    in_step: bool = False
    got_sigterm: bool = False
    progress: Optional[int] = None
    urgent: bool = False
    dead: bool = False
    waiting: bool = False
    overdue: bool = False
    failed: bool = False
    has_handler: bool = False
    must_end: bool = False
    got_ctrl_c: bool = False


class Report(NamedTuple):
    """Carries the record as ``rows``, or only what was ``seen`` if the journal is unchanged."""

    request: int
    rows: Tuple[Json, ...] = ()
    seen: Optional[Observation] = None


class StepTimes(NamedTuple):
    timings: Tuple[Timing, ...]
    host_runs_ahead: bool


class WarnOnce(NamedTuple):
    """Asks for a warning on all nodes, unless there has been a warning on this subject."""

    subject: str
    text: str


class Published(NamedTuple):
    """Says that the verdict, or the line about the checkpoint, has been printed and stored."""


class SaveProgress(NamedTuple):
    """Says that the rank's offer or save gets on."""


class RankState(NamedTuple):
    """Answers a ``RankStateRequest`` in base64. It is empty if the rank has kept nothing."""

    data: str


# From the coordinator to a monitor.


class Ping(NamedTuple):
    """Says that the coordinator is alive. A monitor passes it to a rank that waits for a save."""


class Detail(enum.IntEnum):
    JOURNAL = 0  # without disturbing the rank
    PROBE = 1  # with its stack and the state of its GPU
    FINAL = 2  # the same, just before a verdict


class ReportRequest(NamedTuple):
    """Asks a monitor for its rank's record.

    With ``wake``, a stopped process is woken for its stack.
    """

    number: int
    detail: Detail
    wake: bool = False


class Warn(NamedTuple):
    text: str
    names_folder: bool = False


class Verdict(NamedTuple):
    """Carries the verdict. One monitor on each node ``prints`` it."""

    document: Json
    prints: bool


class RankStateRequest(NamedTuple):
    """Asks for the state that the rank has kept for this step, also if the rank is dead."""

    step: int


class CheckpointResult(NamedTuple):
    document: Json


class SigtermResult(NamedTuple):
    """Carries the line about the checkpoint after SIGTERM. One monitor on each node ``prints``.

    One in the whole job ``records`` that the job was terminated after ``step``.
    """

    text: str
    step: int
    prints: bool
    records: bool


class Terminate(NamedTuple):
    """Has a monitor end its rank by SIGTERM, and then itself."""


class KillRank(NamedTuple):
    """Has a monitor kill its rank, which waits for a rank that was interrupted.

    The monitor stays.
    """


# From the coordinator, through a monitor, to its rank. The last four are the answers.


class Release(NamedTuple):
    """Lets a rank that is leaving go. With ``final``, all have left."""

    final: bool


class Stop(NamedTuple):
    """Tells the rank to exit, as the verdict is out on every node."""


class Pause(NamedTuple):
    """Holds the rank at its next step until ``PauseAt`` comes, and asks for its ``LatestStep``."""


class PauseAt(NamedTuple):
    """Lets the rank go on to the beginning of this step, where it says that it has ``Paused``."""

    step: int


class Resume(NamedTuple):
    """Lets a program that handles SIGTERM go on."""


class OfferRequest(NamedTuple):
    """Asks which step the rank could save, after a verdict of this kind.

    First the rank stores, for a replay of ``step``, its batch and its weights, if asked to.
    """

    kind: str
    step: int = 0
    summary: str = ''
    wants_batch: bool = False
    wants_weights: bool = False


class SaveRequest(NamedTuple):
    """Tells a rank to write the emergency checkpoint.

    Under ZeRO, it fetches the others' ``shards``. For ``rank_states``, see ``RankState``.
    """

    shards: Dict[int, Tuple[str, int, str]] = {}  # noqa: RUF012
    rank_states: Dict[int, str] = {}  # noqa: RUF012


class LatestStep(NamedTuple):
    step: int


class Paused(NamedTuple):
    step: int


class Offered(NamedTuple):
    offer: Optional[SaveOffer]


class Saved(NamedTuple):
    result: SaveResult


_TYPES = {
    name: kind for name, kind in globals().items() if getattr(kind, '__module__', '') == __name__
}


class MessageConnection(Connection):
    """Sends and receives these messages.

    A frame's topic is the name of its message's class. Anything else ends the connection.
    """

    def post(self, message: object) -> None:
        if self.backlog < MAX_PAYLOAD:  # else the other end has long stopped reading
            self.send(frame(type(message).__name__, codec.dumps(message)))

    def messages(self) -> List[object]:
        """Return the messages that have arrived. It also sends what is left to send."""
        self.flush()
        messages = []
        try:
            for topic, payload in () if self.ended else self.receive():
                messages.append(codec.loads(_TYPES[topic], payload))
        except codec.MALFORMED:
            self.ended = True
        return messages
