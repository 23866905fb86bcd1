"""Sizes past which input is refused at once. Each is well above real use."""

from fedaudit.support.errors import InputError

GIB = 1 << 30

MAX_IMAGE_PIXELS = 80_000_000
"""In one image, or in one slice of a volume."""
MAX_TOKENS = 32_768
MAX_IMAGE_SIZE = 2048
"""The side to which images may be scaled."""
MAX_FILE_BYTES = 2 * GIB
"""For a file that is read whole, once unpacked: a table, an image or a volume."""
MAX_UNPACKED_BYTES = 64 * GIB
"""For an archive once unpacked, and for the decoded features of a data set."""
MAX_TABLE_CELLS = 200_000_000
MAX_TABLES = 1000
"""In one folder or archive."""
MAX_CLASSES = 1000
MAX_CATEGORIES = 100_000
"""In one column of a table."""


def check_bytes(place: object, size: int, limit: int, remedy: str = "Use a smaller sample") -> None:
    if size > limit:
        cause = f"it comes to {size / GIB:,.1f} GiB unpacked, and the limit is {limit / GIB:g} GiB"
        raise InputError.at(place, cause, remedy)


def check_pixels(place: object, height: int, width: int) -> None:
    if not 0 < height * width <= MAX_IMAGE_PIXELS:
        cause = f"it is {width} × {height} pixels, and the limit is {MAX_IMAGE_PIXELS:,} in all"
        raise InputError.at(place, cause, "Scale it down")


def check_cells(place: object, cells: int) -> None:
    if cells > MAX_TABLE_CELLS:
        cause = f"it has more than {MAX_TABLE_CELLS:,} cells, which is the limit"
        raise InputError.at(place, cause, "Save a sample of its rows or columns")
