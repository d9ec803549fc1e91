"""Spells an option of the guard as the job's front end takes it."""

from __future__ import annotations

from mmddp_guard.records.schema import CONFIG_FILE, RUN_COMMAND


def setting(front_end: str, name: str, value: object) -> str:
    """Return what the user does to set the option, such as "pass lockstep=True to Guard"."""
    if front_end == RUN_COMMAND:
        return f'pass --{name.replace("_", "-")} {value} to {RUN_COMMAND}'
    if front_end == CONFIG_FILE:
        return f'set ddp_guard = dict({name}={value!r}) in the config'
    return f'pass {name}={value!r} to {front_end}'
