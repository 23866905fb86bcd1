"""Which of the arrays that a server sends are frozen, and which are running statistics."""

from collections.abc import Mapping

from torch import Tensor, nn

from fedaudit.data.naming import listing
from fedaudit.federation.layout import Layout
from fedaudit.support.errors import InputError

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_NAMES_SHOWN = 3


def names_in(model: nn.Module, arrays: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the module's name for each array that is sent, by name or else by position."""
    state = model.state_dict()
    parameters = dict(model.named_parameters())
    trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
    for names in (list(arrays), list(state), list(parameters), trained):
        if len(names) == len(arrays) and all(
            name in state and state[name].shape == array.shape
            for name, array in zip(names, arrays.values(), strict=True)
        ):
            return dict(zip(arrays, names, strict=True))
    cause = f"its arrays are not those that the server sends, {listing(list(arrays), _NAMES_SHOWN)}"
    raise InputError.at("model", cause, "Give the network that the clients train")


def frozen_in(model: nn.Module, names: Mapping[str, str]) -> frozenset[str]:
    """Return the arrays among `names` that training cannot change."""
    state = model.state_dict()
    trained = {state[name].data_ptr() for name in Layout.of_module(model).by_name}
    return frozenset(sent for sent, own in names.items() if state[own].data_ptr() not in trained)


def guessed_names(arrays: Mapping[str, Tensor]) -> dict[str, str]:
    """Return each array's name, with PyTorch's ending added to a norm layer's statistics.

    A variance is a positive vector after a mean of its shape. It is followed by a count of
    batches, or else the two follow a positive scale and a shift.
    """
    keys, values = list(arrays), list(arrays.values())
    names = {key: key for key in keys}
    if any(key.endswith(_STATISTICS) for key in keys):
        return names
    for at in range(1, len(values)):
        variance, following = values[at], values[at + 1 : at + 2]
        if variance.ndim != 1 or values[at - 1].shape != variance.shape or variance.min() < 0:
            continue
        is_counted = bool(following) and _is_counter(following[0]) and bool(variance.any())
        layer = values[max(at - 3, 0) : at + 1]
        is_affine = [a.shape for a in layer] == [variance.shape] * 4 and bool(
            layer[0].min() > 0 and variance.min() > 0
        )
        if is_counted or is_affine:
            for key, ending in zip(keys[at - 1 : at + 1 + is_counted], _STATISTICS, strict=False):
                names[key] = f"{key}.{ending}"
    return names


def _is_counter(array: Tensor) -> bool:
    """Tell whether an array is a counter, which Flower's averaging turns into a float."""
    return array.ndim == 0 and bool(array >= 0) and bool(array % 1 == 0)


def is_statistic(name: str) -> bool:
    return name.endswith(_STATISTICS)
