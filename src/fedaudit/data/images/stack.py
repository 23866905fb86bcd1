"""An opened image file as a stack of slices, which for a plain image is one."""

from collections.abc import Callable
from dataclasses import dataclass

from fedaudit.support.arrays import Array


@dataclass(frozen=True)
class Stack:
    depth: int
    slice_at: Callable[[int], Array]
    """Decodes one slice, as uint8 or uint16 of shape (channels, height, width)."""
    patient: str = ""
    """Whose it is, if the file says."""
