"""Prints text that may hold anything."""

from typing import TextIO

from mmddp_guard.diagnosis.wording import printable


def show(text: str, stream: TextIO) -> None:
    """A stored text may have been edited, and a terminal may lack its characters."""
    safe = '\n'.join(map(printable, text.split('\n')))
    encoding = stream.encoding or 'ascii'
    print(safe.encode(encoding, 'backslashreplace').decode(encoding), file=stream)
