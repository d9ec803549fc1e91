"""The options shared by the hook, the wrapper and ``Guard``."""

from __future__ import annotations

import difflib
import numbers
from dataclasses import dataclass, fields
from typing import Any, Iterable, Mapping

RUN_VARIABLE = 'MMDDP_GUARD_RUN'  # it carries the flags of `mmddp-guard run` to the ranks


@dataclass(frozen=True)
class Options:
    """Checked option values. ``docs/reference.md`` gives their meanings."""

    warn_after: float = 60
    stall_timeout: float = 600
    on_bad_step: str = 'stop'
    drift_interval: int = 500
    lockstep: bool = False

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Options:
        """Build options from what a user wrote, or raise an error that names the bad one."""
        refuse_unknown(given, OPTION_NAMES)
        return cls(**given)

    def __post_init__(self) -> None:
        for name in ('warn_after', 'stall_timeout'):
            self._require_positive(name, numbers.Real, 'a number of seconds above 0')
        self._require_positive('drift_interval', numbers.Integral, 'a whole number above 0')
        if self.on_bad_step not in ('stop', 'skip', 'warn'):
            error = ValueError if isinstance(self.on_bad_step, str) else TypeError
            raise self._error(error, 'on_bad_step', "'stop', 'skip' or 'warn'")
        if not isinstance(self.lockstep, bool):
            raise self._error(TypeError, 'lockstep', 'True or False')

    def _require_positive(self, name: str, kind: type, wanted: str) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not issubclass(type(value), kind):
            raise self._error(TypeError, name, wanted)
        if not value > 0:
            raise self._error(ValueError, name, wanted)

    def _error(self, kind: type[Exception], name: str, wanted: str) -> Exception:
        return _error(kind, f'option {name} must be {wanted}, not {getattr(self, name)!r}.')


def _error(kind: type[Exception], reason: str) -> Exception:
    error = kind(f'mmddp_guard: {reason}')
    vars(error)['reason'] = reason
    return error


def reason_of(error: Exception) -> str:
    """Return the text of an error from this module, without the package's name."""
    return str(getattr(error, 'reason', error))


OPTION_NAMES = tuple(field.name for field in fields(Options))


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    """Raise ``TypeError`` for the first given name that is not known."""
    choices = list(known)
    for name in given:
        if name not in choices:
            close = difflib.get_close_matches(name, choices, n=1)
            hint = f'Did you mean {close[0]}?' if close else f'Options: {", ".join(choices)}.'
            raise _error(TypeError, f'unknown option {name!r}. {hint}')


def merge_options(first: Mapping[str, object], second: Mapping[str, object]) -> dict[str, object]:
    """Join the options that were written in two places, which must not contradict each other."""
    for name in first:
        if name in second and first[name] != second[name]:
            raise _error(
                ValueError,
                f'option {name} is given twice, as {first[name]!r} and as '
                f'{second[name]!r}. Set it on the hook or on the wrapper, not on both.',
            )
    return {**first, **second}
