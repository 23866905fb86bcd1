"""Digests that tie a ledger's entry to the update that it paid for.

A tolerance would let a small change through. So an entry holds an exact digest of each form in
which an array may travel: as a model or a difference, in its own type or a narrower one.
"""

import hashlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from fedaudit.privacy.ledger_format import PaidArray

_NARROW = (torch.float16, torch.bfloat16)
_TYPES = (torch.float64, torch.float32, *_NARROW)
_LETTERS = 24


def paid_arrays(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> tuple[PaidArray, ...]:
    """Return the digests of a model's arrays at the start and the end of a round."""
    arrays = []
    for name, trained in after.items():
        if isinstance(trained, Tensor):  # A `state_dict` may hold a layer's extra state.
            start, end = before[name].detach().cpu(), trained.detach().cpu()
            forms = (
                () if end.equal(start) else tuple(dict.fromkeys(map(digest, _forms(start, end))))
            )
            arrays.append(PaidArray(name=name, start=digest(start), forms=forms))
    return tuple(arrays)


def digest(array: Tensor) -> str:
    """Return a digest of an array's values in its type. Whole numbers of any width are alike."""
    # Adding zero turns -0.0 into 0.0.
    values = array + 0.0 if array.is_floating_point() or array.is_complex() else array.long()
    content = values.contiguous().reshape(-1).view(torch.uint8).numpy()
    return hashlib.sha256(content.data).hexdigest()[:_LETTERS]


def digests_as_loaded(received: Tensor) -> set[str]:
    """Return the digests that a received array can have once it is loaded into a model."""
    return {digest(received.to(dtype)) for dtype in (*_TYPES, torch.int64)}


def digests_as_sent(sent: Tensor, received: Tensor) -> set[str]:
    """Return the digests of a sent array, of which one is in the entry that paid for it."""
    readings = [sent]
    if sent.is_floating_point():
        readings.append(-sent)
    if sent.dtype == torch.float64 and sent.shape == received.shape:
        # A server may send more digits than the model holds, and a difference then has them too.
        readings += [received + sent, received - sent]
    return {digest(form) for reading in readings for form in _same_values(reading)}


def is_as_received(sent: Tensor, received: Tensor) -> bool:
    """Return whether a sent array is a difference of zero, or the received one in any type."""
    if sent.shape != received.shape:
        return False
    types = (received.dtype, *_TYPES, torch.int64)
    return not sent.any() or any(sent.double().equal(received.to(t).double()) for t in types)


def _forms(start: Tensor, end: Tensor) -> Iterator[Tensor]:
    yield end
    if not end.is_floating_point():
        return
    change = end - start
    for dtype in dict.fromkeys((end.dtype, torch.float32, *_NARROW)):
        yield end.to(dtype)
        yield change.to(dtype)
        yield start + change.to(dtype).to(start.dtype)
        if dtype != end.dtype:
            yield end.to(dtype) - start.to(dtype)


def _same_values(array: Tensor) -> Iterator[Tensor]:
    """Yield the array in each type that holds it exactly, and in single precision."""
    yield array
    if array.is_floating_point():
        yield array.float()
        narrowed = (array.to(dtype) for dtype in _NARROW)
        yield from (narrow for narrow in narrowed if narrow.to(array.dtype).equal(array))
