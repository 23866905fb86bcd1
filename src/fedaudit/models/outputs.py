"""What a model returns, and which layer produces it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError
from fedaudit.tasks.task import Inputs

Forward = Callable[[nn.Module, Inputs], object]
_OUTPUT_NAMES = ("logits", "out", "output")


def as_outputs(returned: object, shape: tuple[int, ...], has_classes: bool) -> Tensor:
    """Return what a model returned for a batch as a float32 tensor of this shape.

    From a tuple or a dict, take the first tensor that fits. Where the second axis holds two
    classes, one logit z stands for the pair (0, z).
    """
    if parts := fitting_parts(returned, shape, has_classes):
        if (part := parts[0].float()).shape == shape:
            return part
        logit = part.reshape(shape[0], 1, *shape[2:])
        return logit if shape[1] == 1 else torch.cat([torch.zeros_like(logit), logit], dim=1)
    found, (count, width) = _tensors(returned), shape[:2]
    if not found:
        kind = returned.dtype if isinstance(returned, Tensor) else type(returned).__name__
        cause = f"the model returns a {kind}, with no tensor of floating-point numbers"
        raise InputError.at("model.name", cause, "Make forward return the logits")
    shapes = " and ".join(str(tuple(part.shape)) for part in found)
    raise InputError.at(
        "model.name",
        f"for {count} records the model returns shape {shapes}, not {shape}",
        f"Give the last layer {width} outputs, as num_classes says, and one row for each record",
    )


def fitting_parts(returned: object, shape: tuple[int, ...], has_classes: bool) -> list[Tensor]:
    """Return the returned tensors that could be the outputs."""
    count, width, *rest = shape
    takes_single = width == 1 or (has_classes and width == 2)
    shapes = [shape, (count, 1, *rest), (count, *rest)] if takes_single else [shape]
    return [part for part in _tensors(returned) if part.shape in shapes]


def _tensors(returned: object) -> list[Tensor]:
    parts = _parts(returned)
    return [part for part in parts if isinstance(part, Tensor) and part.is_floating_point()]


def _parts(returned: object) -> Sequence[object]:
    if isinstance(returned, Mapping):
        named = [returned[key] for key in _OUTPUT_NAMES if key in returned]
        return named[:1] or [part for key, part in returned.items() if "aux" not in str(key)]
    if not isinstance(returned, Tensor) and hasattr(returned, "logits"):
        return [returned.logits]
    return returned if isinstance(returned, tuple | list) else [returned]


def find_output_layer(
    model: nn.Module, example: Inputs | Array, forward: Forward = nn.Module.__call__
) -> str:
    """Return the name of the `nn.Linear` that produces the logits, leaving the model as it was."""
    logits, calls = _trace(model, example, forward)
    if isinstance(logits, Tensor) and logits.ndim == 2:
        if logits.shape[1] == 2 and not logits[:, 0].any():  # It was one logit.
            logits = logits[:, 1:]
        fitting = [(n, out) for n, out in calls if out is not None and out.shape == logits.shape]
        for name, output in reversed(fitting):
            # Log-probabilities differ from their logits by one number for each record.
            shift = (output - logits)[:, :1] * (logits.shape[1] > 1)
            if torch.allclose(output - shift, logits, atol=1e-5):
                return name
        # Its outputs may have been scaled, as by a temperature.
        if fitting and fitting[-1][0] == calls[-1][0]:
            return calls[-1][0]
    raise InputError.at(
        "model.name",
        "no torch.nn.Linear produces the model's logits",
        "End the model with a torch.nn.Linear that has one output for each class",
    )


def _trace(
    model: nn.Module, inputs: Inputs | Array, forward: Forward
) -> tuple[object, list[tuple[str, Tensor | None]]]:
    """Return the model's output, and its innermost layers with weights in the order of calls."""
    calls: list[tuple[str, Tensor | None]] = []

    def note(name: str, layer: nn.Module, _: object, output: Tensor) -> None:
        dense = isinstance(layer, nn.Linear) and getattr(output, "ndim", 0) > 1
        calls.append((name, output.flatten(1).clone() if dense else None))

    modes = {layer: layer.training for layer in model.modules()}
    hooks = [
        layer.register_forward_hook(partial(note, name))
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
        or (list(layer.parameters(recurse=False)) and not list(layer.children()))
    ]
    batch = inputs if isinstance(inputs, Tensor | tuple) else torch.tensor(inputs)
    if isinstance(batch, Tensor):
        batch = batch.to(next(model.parameters(), batch).device)
    try:
        with torch.no_grad():
            return forward(model.eval(), batch), calls
    finally:
        for hook in hooks:
            hook.remove()
        for layer, training in modes.items():
            layer.training = training
