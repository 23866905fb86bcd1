"""Which of the arrays that a server sends are frozen, and which are running statistics."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from fedaudit.data.naming import listing
from fedaudit.federation.layout import Layout
from fedaudit.support.errors import InputError

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_NAMES_SHOWN = 3


def names_in(model: nn.Module, arrays: Mapping[str, Tensor]) -> dict[str, str]:
    """The module's name for each array that is sent, by name or else by position."""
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
    """The arrays, of those in `names`, that training cannot change."""
    state = model.state_dict()
    trained = {state[name].data_ptr() for name in Layout.of_module(model).by_name}
    return frozenset(sent for sent, own in names.items() if state[own].data_ptr() not in trained)


def guessed_names(arrays: Mapping[str, Tensor]) -> dict[str, str]:
    """Each array's name, with PyTorch's ending added where a norm layer's statistics lack it.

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
    """Averaging in Flower turns a counter into a float."""
    return array.ndim == 0 and bool(array >= 0) and bool(array % 1 == 0)


def is_statistic(name: str) -> bool:
    return name.endswith(_STATISTICS)


def left_unchanged(
    sent_out: Mapping[str, Tensor], replies: Sequence[Mapping[str, Tensor]]
) -> frozenset[str] | None:
    """The arrays that most clients agree in not training. None if no client trained anything.

    A majority must leave exactly the same arrays as they were, so that one client among three or
    more can neither start nor stop the noise on an array.
    """
    votes = Counter(
        frozenset(n for n, array in sent_out.items() if n not in reply or _same(reply[n], array))
        for reply in replies
    )
    del votes[frozenset(sent_out)]
    if not votes:
        return None
    ((unchanged, count),) = votes.most_common(1)
    return unchanged if 2 * count > votes.total() else frozenset()


def _same(returned: Tensor, sent: Tensor) -> bool:
    """A client may hold the array in a narrower type than the server."""
    return returned.equal(sent.to(returned.dtype))
