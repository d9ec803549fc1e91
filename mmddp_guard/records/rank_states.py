"""A rank's own state after its latest steps, in shared memory that outlives the rank."""

from __future__ import annotations

import os
import struct
import zlib

from mmddp_guard.records.ring import nameless_file

MOST_BYTES, KEPT_STEPS = 2 * 2**20, 3
_CHECKSUM = struct.Struct('=I')  # of all that follows
_HEAD = struct.Struct('=qqI')  # the number of the write, the step, the size
_DATA_AT = _CHECKSUM.size + _HEAD.size
_SLOT = _DATA_AT + MOST_BYTES  # the file is sparse, so a slot costs only what is written to it
_OFFSETS = range(0, (KEPT_STEPS + 1) * _SLOT, _SLOT)


class RankStateWriter:
    """Keeps the data of the last few steps. It always writes to a spare slot, as a kill may come.

    Attributes:
        descriptor: For ``read``, in the monitor.
    """

    def __init__(self) -> None:
        self.descriptor = nameless_file()
        self._spare = list(_OFFSETS)
        self._kept: dict[int, int] = {}  # offsets by step, oldest first
        self._writes = 0

    def keep(self, step: int, data: bytes) -> None:
        """Replace the step's data. Data that is too large leaves the step without any."""
        if len(data) > MOST_BYTES:
            data = b''
        self._writes += 1
        body = _HEAD.pack(self._writes, step, len(data)) + data
        record = _CHECKSUM.pack(zlib.crc32(body)) + body
        try:
            if os.pwrite(self.descriptor, record, self._spare[-1]) < len(record):
                return
        except OSError:  # it is closed, or there is no memory
            return
        offset = self._spare.pop()
        if step in self._kept:
            self._spare.append(self._kept.pop(step))
        elif len(self._kept) == KEPT_STEPS:
            self._spare.append(self._kept.pop(next(iter(self._kept))))
        self._kept[step] = offset

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def read(descriptor: int, step: int) -> bytes:
    """Return the newest whole data of the step, which is empty if there is none."""
    found = [(0, b'')]
    for offset in _OFFSETS:
        start = os.pread(descriptor, _DATA_AT, offset)
        if len(start) < _DATA_AT:
            continue
        number, its_step, size = _HEAD.unpack_from(start, _CHECKSUM.size)
        if its_step == step:
            data = os.pread(descriptor, min(size, MOST_BYTES), offset + _DATA_AT)
            if _CHECKSUM.unpack_from(start)[0] == zlib.crc32(start[_CHECKSUM.size :] + data):
                found.append((number, data))
    return max(found)[1]
