"""Sets of ranks or of parameters as integers, so that a set of 1,024 costs what one number does."""

from __future__ import annotations

from typing import Iterable

Mask = int


def mask_of(numbers: Iterable[int]) -> Mask:
    return sum(1 << number for number in set(numbers))


def numbers_in(mask: Mask) -> list[int]:
    """In ascending order."""
    found = []
    while mask:
        found.append(lowest(mask))
        mask &= mask - 1
    return found


def lowest(mask: Mask) -> int:
    return (mask & -mask).bit_length() - 1


def size_of(mask: Mask) -> int:
    return bin(mask).count('1')


class Counts:
    """A counter for each number. ``add`` raises those of a whole mask at once, as binary digits."""

    def __init__(self) -> None:
        self._digits: list[Mask] = []

    def add(self, mask: Mask) -> None:
        for place, digit in enumerate(self._digits):
            self._digits[place], mask = digit ^ mask, digit & mask
            if not mask:
                return
        self._digits.append(mask)

    def __getitem__(self, number: int) -> int:
        return sum((digit >> number & 1) << place for place, digit in enumerate(self._digits))
