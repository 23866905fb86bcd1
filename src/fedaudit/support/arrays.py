"""Short names for NumPy's array types, and writing named arrays."""

import zipfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bools = NDArray[np.bool_]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]


def write_npz(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Write arrays of any name. `np.savez` would take one named "file" for its own argument."""
    with zipfile.ZipFile(file, "w") as npz:
        for name, array in arrays.items():
            with npz.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
