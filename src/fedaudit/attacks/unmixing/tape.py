"""Each record's gradient for dense and convolutional layers, from one pass over a whole batch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedaudit.attacks.unmixing.gradients import FullRank, Gradients, RankOne
from fedaudit.attacks.unmixing.patches import Matrix, Patch
from fedaudit.federation.layout import Layout

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def layer_matrices(module: nn.Module, layout: Layout) -> Iterator[Matrix]:
    """Yield the trained matrices of the layers that look dense or convolutional."""
    for path, layer in module.named_modules():
        name, bias = (f"{path}.{part}".lstrip(".") for part in ("weight", "bias"))
        if name not in layout.by_name:
            continue
        shape, trained_bias = layout.by_name[name].shape, bias if bias in layout.by_name else None
        if isinstance(layer, nn.Linear) or (isinstance(layer, _CONVOLUTIONS) and layer.groups == 1):
            yield Matrix(name, shape[0], shape[1], math.prod(shape[2:]), path, trained_bias)
        elif type(layer).__name__ == "Conv1D" and len(shape) == 2:  # GPT-2's dense layer.
            yield Matrix(name, shape[1], shape[0], 1, path, trained_bias, is_transposed=True)


def taped_gradients(
    module: nn.Module, patches: Sequence[Patch], loss: Callable[[], Tensor], count: int
) -> dict[Patch, Gradients]:
    """Return the gradients of the `count` records whose summed loss `loss` computes.

    A patch is missing if its layer was not run, or not on the same number of rows for each record.
    """
    calls: dict[Patch, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def note(patch: Patch, _: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if given and isinstance(output, Tensor) and output.requires_grad:
            calls[patch].append((given[0].detach(), output))
            return output.clone()  # The model may go on to change it in place.
        return output

    layers = {patch: module.get_submodule(patch.matrix.layer or "") for patch in patches}
    with ExitStack() as hooks, torch.enable_grad():
        for patch, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(note, patch)))
        total = loss()
    outputs = [output for own in calls.values() for _, output in own]
    if not outputs or not total.requires_grad:
        return {}
    slopes = iter(torch.autograd.grad(total, outputs, materialize_grads=True))
    found = {}
    for patch, own in calls.items():
        pairs = [_factors(patch, layers[patch], given, next(slopes), count) for given, _ in own]
        if len(known := [pair for pair in pairs if pair]) == len(pairs):
            sides = (torch.cat(s, 1) if len(s) > 1 else s[0] for s in zip(*known, strict=True))
            found[patch] = _gradients(patch, *sides)
    return found


def _factors(
    patch: Patch, layer: nn.Module, given: Tensor, slope: Tensor, count: int
) -> tuple[Tensor, Tensor] | None:
    """Return one call's output slopes and inputs, each as (records, positions, width)."""
    if isinstance(layer, _CONVOLUTIONS):
        if given.ndim != len(layer.kernel_size) + 2:
            return None
        slope, given = slope.movedim(1, -1), _windows(layer, given[:, patch.channels])
    else:
        if len(given) != count and given.ndim == 3 and given.shape[1] == count:
            given, slope = given.transpose(0, 1), slope.transpose(0, 1)
        given = given[..., patch.channels]
    if given.ndim < 2 or not len(given) or len(given) % count:
        return None
    slope = slope[..., patch.rows].reshape(count, -1, patch.shape[0])
    return slope.float(), given.reshape(count, slope.shape[1], -1).float()


def _windows(layer: nn.Conv1d | nn.Conv2d | nn.Conv3d, given: Tensor) -> Tensor:
    """Return what the kernel covers at each place: (records, *places, channels, *kernel)."""
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    windows = functional.pad(given, layer._reversed_padding_repeated_twice, mode)
    steps = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(steps, 2):
        windows = windows.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return windows.movedim(1, given.ndim - 1)


def _gradients(patch: Patch, slopes: Tensor, inputs: Tensor) -> Gradients:
    has_bias = patch.matrix.bias is not None
    if inputs.shape[1] == 1:
        vectors = functional.pad(inputs[:, 0], (0, 1), value=1.0) if has_bias else inputs[:, 0]
        return RankOne(slopes[:, 0], vectors)
    values = slopes.mT @ inputs
    return FullRank(torch.cat([values, slopes.sum(1)[..., None]], dim=2) if has_bias else values)
