"""Finding a model among those that a recording holds."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from fedaudit.federation.recording.folder import Arrays, Folder, as_tensors
from fedaudit.federation.recording.format import File


def find_model(folder: Folder, arrays: Arrays, candidates: Iterable[File]) -> File | None:
    """Return the first of the files that holds these arrays, or None."""
    try:
        wanted = as_tensors(arrays)
    except TypeError:  # An array of text is in no model.
        return None
    unique = dict.fromkeys(candidates)
    return next((file for file in unique if holds(folder.read_model(file), wanted)), None)


def is_same(one: Arrays, other: Arrays) -> bool:
    """Return whether two sets of arrays are one model."""
    try:
        return one is other or (
            one.keys() == other.keys() and holds(as_tensors(one), as_tensors(other))
        )
    except TypeError:  # As above.
        return False


def holds(model: Mapping[str, Tensor], arrays: Mapping[str, Tensor]) -> bool:
    """Return whether a model has each of the arrays, perhaps saved since in a narrower type."""
    return all(name in model and _is_cast(model[name], array) for name, array in arrays.items())


def _is_cast(original: Tensor, array: Tensor) -> bool:
    if original.shape != array.shape:
        return False
    # Averaging makes a counter a float, and loading it makes it whole again.
    may_narrow = array.is_floating_point() or not array.ndim
    cast = original.to(array.dtype) if may_narrow else original
    return bool(((cast == array) | (cast.isnan() & array.isnan())).all())
