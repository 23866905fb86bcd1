"""What a model returns, and which layer produces it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError
from fedaudit.tasks.task import Inputs

Forward = Callable[[nn.Module, Inputs], object]


def as_outputs(returned: object, shape: tuple[int, ...]) -> Tensor:
    """What a model returned for a batch, as a float32 tensor of this shape."""
    if not isinstance(returned, Tensor) or not returned.is_floating_point():
        kind = returned.dtype if isinstance(returned, Tensor) else type(returned).__name__
        cause = f"the model returns a {kind}, not a tensor of floating-point numbers"
        raise InputError.at("model.name", cause, "Make forward return the logits alone")
    if returned.shape != shape:
        raise InputError.at(
            "model.name",
            f"for {shape[0]} records the model returns shape {tuple(returned.shape)}, not {shape}",
            "Turn a single logit z into two, as torch.cat([torch.zeros_like(z), z], dim=1)"
            if shape[1:] == (2,) and returned.numel() == shape[0]
            else "Give the last layer num_classes outputs, and one row for each record",
        )
    return returned.float()


def find_output_layer(
    model: nn.Module, example: Inputs | Array, forward: Forward = nn.Module.__call__
) -> str:
    """The name of the `nn.Linear` that produces the logits. The model is left as it was."""
    logits, calls = _trace(model, example, forward)
    if isinstance(logits, Tensor) and logits.ndim == 2:
        fitting = [(n, out) for n, out in calls if out is not None and out.shape == logits.shape]
        for name, output in reversed(fitting):
            if torch.allclose(output.log_softmax(1), logits.log_softmax(1), atol=1e-5):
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
    """The model's output, and the innermost layers with weights in the order of their calls."""
    calls: list[tuple[str, Tensor | None]] = []

    def note(name: str, layer: nn.Module, _: object, output: Tensor) -> None:
        dense = isinstance(layer, nn.Linear) and output.ndim > 1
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
