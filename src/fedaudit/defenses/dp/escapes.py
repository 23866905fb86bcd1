"""The ways in which a record can reach the model without being clipped, and how each shows.

Clipping bounds a record's influence only if the record acts through its own gradient alone. So a
pass must write to no weight or buffer, and must treat a record alike in any batch. The same
checks run on made-up records before training, and on the real batches during it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from fedaudit.data.naming import listing
from fedaudit.defenses.dp.ghost_clipping import Gradients
from fedaudit.defenses.dp.record_gradients import Batch, RecordwiseModel, gradient_norms
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import BUILT_IN
from fedaudit.support.errors import Fault, InputError

_SAME_SHAPE = 1e-5
"""Batches of one shape take the same kernels, so their results hardly ever differ at all."""
_OTHER_SHAPE = 1e-3

MIXES = Fault(
    "model.name",
    "the model's answer or loss for one record depends on the others in its batch, so clipping "
    "one bounds nothing",
    "Compute nothing across a batch, or use local-dp",
)
_MIXES_GRADIENTS = Fault(
    "model.name",
    "one record's gradient depends on the others in its batch, so clipping one bounds nothing",
    "Compute nothing across a batch in the backward pass either, or use local-dp",
)
_READS_THE_BATCH = Fault(
    "model.name",
    "the model's answer or loss for one record depends on the others in its batch, on their "
    "number or on its place among them, so clipping one bounds nothing",
    "Treat each record as if it came alone, or use local-dp",
)
REMEMBERS = Fault(
    "model.name",
    "the model keeps something of earlier batches, which the noise of dp-sgd does not cover",
    "Keep no state from one pass to the next, and draw random numbers only from PyTorch's own "
    "generator",
)


def is_vouched_for(model: ModelFactory) -> bool:
    """Whether the network and the task are fedaudit's own, which its tests put to these checks."""
    return model.settings.kind in BUILT_IN and type(model.task).__module__.startswith("fedaudit.")


def checked_gradients(model: RecordwiseModel, batch: Batch, *, thorough: bool) -> Gradients:
    """The records' gradients. Raises `InputError` if the batch shows a way round the clipping.

    Each half of the batch is run again, with the same random numbers, beside copies of itself in
    place of the other half. If `thorough`, the gradients are compared too.
    """
    count, device = len(batch[1]), batch[1].device
    places = torch.arange(count, device=device)
    halves = [places[: count // 2], places[count // 2 :]] if count > 1 else []
    with refusing_writes(model.module):
        replays = []
        for kept in halves:
            sources = kept[places % len(kept)].index_put((kept,), kept)
            with same_random_numbers(device):
                replays.append(_figures(model, rows_of(batch, sources), thorough))
        outputs, losses, gradients = model.differentiate(batch)
    for kept, (answers, norms) in zip(halves, replays, strict=True):
        if not agree(answers, _joined(outputs, losses), kept):
            raise InputError(MIXES if is_repeatable(model, batch) else REMEMBERS)
        if norms is not None and not agree(norms, _norms(gradients, count), kept, _OTHER_SHAPE):
            raise InputError(_MIXES_GRADIENTS)
    return gradients


def require_same_in_smaller_batch(
    model: RecordwiseModel, load: Callable[[slice], Batch], count: int
) -> None:
    """Raises `InputError` unless the last two of `count` records fare alike without the others.

    `load` makes a batch from the records as stored, so a task that encodes across one is caught.
    """
    if count < 3:
        return
    whole, last = load(slice(None)), load(slice(-2, None))
    with torch.no_grad(), refusing_writes(model.module), _without_randomness(model, whole):
        (outputs, losses), (own_outputs, own_losses) = model.forward(whole), model.forward(last)
    if outputs.shape[1:] != own_outputs.shape[1:]:  # A task may cut off a batch's padding.
        outputs, own_outputs = losses, own_losses
    expected, found = _joined(outputs, losses), _joined(own_outputs, own_losses)
    found = torch.cat([expected[:-2], found])
    if not agree(found, expected, slice(-2, None), _OTHER_SHAPE, floor=_SAME_SHAPE):
        raise InputError(_READS_THE_BATCH)


@contextmanager
def refusing_writes(module: nn.Module) -> Iterator[None]:
    """Raises `InputError` if the block changes a parameter, frozen or not, or a buffer."""
    before = {name: array.detach().clone() for name, array in _arrays(module).items()}
    yield
    arrays = _arrays(module).items()
    if changed := [name for name, array in arrays if not _is_equal(array, before.get(name))]:
        raise InputError.at(
            "model.name",
            f"a pass through the model writes to {listing(changed)}, which the clipping and the "
            "noise of dp-sgd do not cover",
            "Change no weight or buffer in forward, as max_norm, running statistics and spectral "
            "norms do, or use local-dp",
        )


def answers_of(model: RecordwiseModel, batch: Batch) -> Tensor:
    """A row of outputs and loss for each record. The random numbers are left to be drawn again."""
    with torch.no_grad(), same_random_numbers(batch[1].device):
        return _joined(*model.forward(batch))


def is_repeatable(model: RecordwiseModel, batch: Batch) -> bool:
    return agree(answers_of(model, batch), answers_of(model, batch), slice(None))


def agree(
    found: Tensor,
    expected: Tensor,
    rows: Tensor | slice,
    tolerance: float = _SAME_SHAPE,
    floor: float = 0.0,
) -> bool:
    """Whether these rows agree, each relative to its own size or to that of a typical row."""
    if found.shape != expected.shape:
        return False
    if torch.equal(found[rows], expected[rows]):
        return True
    if not torch.equal(found[rows].isfinite(), expected[rows].isfinite()):
        return False
    found, expected = (figures.nan_to_num(0, 0, 0) for figures in (found, expected))
    sizes = expected.abs().amax(1)
    allowed = tolerance * sizes.clamp(min=sizes.median()) + floor
    return bool(((found - expected).abs().amax(1) <= allowed)[rows].all())


def rows_of(batch: Batch, rows: Tensor | slice) -> Batch:
    inputs, targets = batch
    taken = inputs[rows] if isinstance(inputs, Tensor) else tuple(part[rows] for part in inputs)
    return taken, targets[rows]


def same_random_numbers(device: torch.device) -> AbstractContextManager[None]:
    """What the block draws is drawn again after it."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def _figures(model: RecordwiseModel, batch: Batch, thorough: bool) -> tuple[Tensor, Tensor | None]:
    if not thorough:
        with torch.no_grad():
            return _joined(*model.forward(batch)), None
    outputs, losses, gradients = model.differentiate(batch)
    return _joined(outputs, losses), _norms(gradients, len(losses))


def _joined(outputs: Tensor, losses: Tensor) -> Tensor:
    return torch.cat([outputs.reshape(len(losses), -1), losses[:, None]], dim=1)


def _norms(gradients: Gradients, count: int) -> Tensor:
    return gradient_norms(gradients)[:, None] if gradients else torch.zeros(count, 1)


@contextmanager
def _without_randomness(model: RecordwiseModel, batch: Batch) -> Iterator[None]:
    """As near to training as that allows: with dropout off or, failing that, in eval mode."""
    modes = {layer: layer.training for layer in model.module.modules()}
    try:
        with same_random_numbers(batch[1].device):
            for layer in modes:
                layer.training &= not isinstance(layer, nn.modules.dropout._DropoutNd)
            first, second = (_joined(*model.forward(batch)) for _ in range(2))
            if not agree(first, second, slice(None)):
                model.module.eval()
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def _arrays(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _is_equal(array: Tensor, before: Tensor | None) -> bool:
    if before is None or (array.shape, array.dtype) != (before.shape, before.dtype):
        return False
    return torch.equal(array, before) or torch.allclose(array, before, 0, 0, equal_nan=True)
