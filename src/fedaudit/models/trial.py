"""Trying a model on a batch, to learn how it is called and to explain what does not fit."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fedaudit.data.dataset import separated
from fedaudit.models.own import OwnNetwork, input_counts
from fedaudit.support.arrays import Array
from fedaudit.support.errors import Fault, InputError
from fedaudit.support.memory import is_out_of_memory
from fedaudit.support.randomness import seeded_globals
from fedaudit.support.usercode import blaming_user_code

if TYPE_CHECKING:
    from fedaudit.models.factory import ModelFactory

_PLACE = "model.name"
_MADE_UP_RECORDS = 3
_ROUNDING = 1e-4
"""A token may move earlier logits by this share of how far it moves its own."""


def with_calling_convention(factory: "ModelFactory") -> "ModelFactory":
    """Return the factory with the first way to give a user's network its inputs that works.

    The layout of the user's own items is preferred where it makes a difference. If no way works,
    `try_batch` explains why.
    """
    network, is_ids = factory.network, [p.dtype.kind == "i" for p in separated(factory.blanks[0])]
    layouts = factory.item_layouts
    if not isinstance(network, OwnNetwork) or (is_ids == [False] and not layouts):
        return factory
    is_ids[0] &= not factory.settings.normalize
    counts = input_counts(network(), len(is_ids))
    if (needed := counts[-1]) > len(is_ids):
        cause = f"its forward needs {needed} inputs, and a record has {len(is_ids)}"
        raise InputError.at(_PLACE, cause, "Give the others a default, or add the data")
    ways = [
        replace(factory, takes_ids=tuple(types[:count]), takes_tuple=as_tuple)
        for count, as_tuple in (*((count, False) for count in counts), (len(is_ids), True))
        for types in (is_ids, [False] * len(is_ids))
    ]
    for way in ways:
        answer = _answer(way)
        if layouts:
            arranged = replace(way, network=replace(network, layouts=layouts))
            other = _answer(arranged)
            if other is not None and (answer is None or not answer.allclose(other)):
                return arranged
        if answer is not None:
            return way
    return ways[2 * len(counts) - 2]


def with_training_outputs(factory: "ModelFactory") -> "ModelFactory":
    """Return the factory, marked if its network answers in another form while it is trained."""
    if not isinstance(factory.network, OwnNetwork) or _answer(factory) is None:
        return factory
    try:
        with explaining(factory, _MADE_UP_RECORDS), torch.no_grad():
            factory.forward(factory.build(0), factory.example(_MADE_UP_RECORDS)[0])
    except InputError as error:
        cause = f"its forward differs in training mode: {error.faults[0].cause}"
        fault = Fault(_PLACE, cause, "Name your own training function in federation.train")
        marked = replace(factory, needs_own_loop=fault)
        with suppress(Exception), torch.no_grad():
            marked.forward(marked.build(0), factory.example(_MADE_UP_RECORDS)[0])
            return marked
    return factory


def try_batch(factory: "ModelFactory", features: Array, targets: Tensor) -> None:
    """Run some stored records forward and backward. Raises `InputError`."""
    model, task = factory.build(0), factory.task

    def answer() -> Tensor:
        outputs = factory.forward(model, task.inputs(features))
        if not outputs.isfinite().all():
            remedy = "Make forward return logits, and look for a division by zero"
            raise InputError.at(_PLACE, "the model's outputs are not finite", remedy)
        task.check_outputs(outputs)
        return outputs

    model.eval()
    if not torch.allclose(answer(), answer(), rtol=1e-4, atol=1e-6):
        raise InputError.at(
            _PLACE,
            "the model answers one query in different ways, even in eval mode",
            "Use torch.nn.Dropout, or pass training=self.training to what is random",
        )
    if task.reads == "tokens" and _sees_later_tokens(factory, model):
        raise InputError.at(
            _PLACE,
            f"'{factory.settings.name}' reads in both directions, so it sees the token to predict",
            "Name a causal model, such as hf:distilbert/distilgpt2",
        )
    model.train()
    if not (outputs := answer()).requires_grad:
        raise InputError.at(
            "model",
            "no trainable parameter affects the outputs, so nothing would be learnt",
            "Freeze fewer layers, and do not detach the output",
        )
    with blaming_user_code():
        torch.autograd.backward(task.loss(outputs, targets))


@contextmanager
def explaining(factory: "ModelFactory", records: int) -> Iterator[None]:
    """Turn a failure to run a batch of that many records into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        shape = factory.input_shape
        doing = f"running a batch of shape {(records, *shape)}"
        cause = f"{doing} failed: {error}"
        if isinstance(factory.network, OwnNetwork):
            cause = factory.network.code.blame(error, doing).faults[0].cause
        remedy = f"Make the model fit records of shape {shape}"
        if len(shape) == 3:
            remedy += " (channels, height, width), or set data.image_size to what it expects"
        raise InputError.at(_PLACE, cause, remedy) from None


def _answer(factory: "ModelFactory") -> Tensor | None:
    """Return the outputs for made-up records in eval mode, or None if the model fails on them."""
    with suppress(Exception), seeded_globals(0), torch.no_grad():
        return factory.forward(factory.new_model().eval(), factory.example(_MADE_UP_RECORDS)[0])
    return None


def _sees_later_tokens(factory: "ModelFactory", model: nn.Module) -> bool:
    """Change the second half of a text, and return whether the logits of the first half move."""
    length = min(factory.input_shape[0], 16)
    ids = torch.full((2, factory.input_shape[0]), -1)
    ids[:, :length] = torch.randint(factory.num_classes, (length,))
    ids[1, length // 2 : length] = (ids[0, length // 2 : length] + 1) % factory.num_classes
    with torch.no_grad():
        one, other = (factory.forward(model, row[None])[0, :length] for row in ids)
    moved = (one - other).abs().amax(dim=1)
    return length > 1 and bool(moved[: length // 2].max() > _ROUNDING * moved.max())
