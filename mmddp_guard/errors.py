"""The exceptions with which the guard stops a job."""


class GuardError(RuntimeError):
    """Training cannot go on correctly. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        prefix = 'mmddp_guard: '
        # torch rebuilds an exception from its text when it crosses a thread or a process.
        super().__init__(message if prefix in message else prefix + message)


class DisagreementError(GuardError):
    """The ranks did different things. The text is one sentence, and then the fix."""

    @property
    def reason(self) -> str:
        return str(self).partition(': ')[2]


class LostPeerError(GuardError):
    """A rank that was needed is gone or too late. The cause lies there."""


class StepDropped(BaseException):
    """Carries a rank to the end of ``guard.step()``, past any ``except Exception`` on the way."""
