"""The exception with which the guard stops a job."""


class GuardError(RuntimeError):
    """Training cannot go on correctly. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        prefix = 'mmddp_guard: '
        # torch rebuilds an exception from its text when it crosses a thread or a process.
        super().__init__(message if prefix in message else prefix + message)
