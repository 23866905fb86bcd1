"""Records that the first dense layer shows however many others it was trained on."""

import torch
from torch import Tensor

_MOST_CODES = 20_000
_MOST_VALUES = 2**25
_BLOCK = 1000
_ALIKE = 0.01
"""The distance, as a share of their length, within which two columns moved as one."""
_STRAY = 0.05


def kept_records(rows: Tensor, own: Tensor) -> Tensor:
    """Return the rows of weights that look like records, as prototypes taken from the data do."""
    rows, own = rows.nan_to_num(), own.flatten(1)
    low, high = own.min(), own.max()
    lengths = rows.norm(dim=1)
    is_in_range = (rows - rows.clamp(low, high)).norm(dim=1) < _STRAY * lengths
    return rows[is_in_range & (lengths > 0.7 * own.norm(dim=1).min())]


def linked_codes(moves: Tensor, own: Tensor) -> Tensor:
    """Return a guess for each set of rare categories whose columns moved as one.

    A category that one record alone has is moved by that record alone, and so are its others.
    """
    own = own.flatten(1)
    is_rare = ((own != 0).sum(dim=0) <= 1) & ((own == 0) | (own == 1)).all(dim=0)
    (codes,) = torch.nonzero(is_rare & (moves.norm(dim=0) > 0), as_tuple=True)
    codes, most = codes[:_MOST_CODES], (own != 0).sum(dim=1).max()
    columns, sets = moves[:, codes].T, set[tuple[int, ...]]()
    for block in columns.split(_BLOCK):
        is_alike = torch.cdist(block, columns) < _ALIKE * block.norm(dim=1, keepdim=True)
        sizes = is_alike.sum(dim=1)
        sets.update(tuple(codes[row].tolist()) for row in is_alike[(sizes > 1) & (sizes <= most)])
    chosen = sorted(sets, key=lambda found: (-len(found), found))[: _MOST_VALUES // own.shape[1]]
    guesses = own.median(dim=0).values.repeat(len(chosen), 1)
    for guess, found in zip(guesses, chosen, strict=True):
        guess[list(found)] = 1
    return guesses
