"""`fedaudit.ulia`: the attack on four state dicts from anyone's own unlearning code."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.unlearning import ulia as steps
from fedaudit.attacks.unlearning.state_dicts import Arrays, StateDict, output_weight, read_state
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults

Label = int | str


@dataclass(frozen=True)
class LabelRanking:
    """Every label with its score, the likeliest first. It iterates as (label, score) pairs."""

    labels: tuple[Label, ...]
    scores: tuple[float, ...]
    guess: tuple[Label, ...]
    """The labels that ULIA names as forgotten. Empty if it has no guess."""
    layer: str
    """The matrix that was read."""
    notes: tuple[str, ...] = ()
    """Why this ranking says less than it seems to."""

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[tuple[Label, float]]:
        return zip(self.labels, self.scores, strict=True)

    def __getitem__(self, rank: int) -> tuple[Label, float]:
        return self.labels[rank], self.scores[rank]


def ulia(
    local_before: StateDict,
    local_after: StateDict | None,
    global_before: StateDict,
    global_after: StateDict,
    *,
    count: int | None = None,
    threshold: float = steps.PAPER_THRESHOLD,
    layer: str | None = None,
    class_names: Sequence[str] | None = None,
    weight: float = 0.0,
    history: Iterable[tuple[StateDict, StateDict, StateDict]] = (),
) -> LabelRanking:
    """Rank the labels by how likely it is that a deletion request was about them.

    Each model is a state dict of tensors or NumPy arrays, a module, or the path of a safetensors
    or weights-only PyTorch file. A wrong guess shows only that this one attack failed.

    Args:
        local_before: The requester's model before unlearning.
        local_after: Its model afterwards, or None if it has left.
        global_before: The global model before unlearning.
        global_after: The global model afterwards.
        count: The number of forgotten labels, if it is known.
        threshold: λ. Without `count`, the guess is the labels whose z-score exceeds it.
        layer: The output layer's name. By default it is found from the arrays' shapes and names.
        class_names: A name for each row of that layer. By default, labels are the rows' numbers.
        weight: The requester's share in aggregation. It scales the scores, not their order.
        history: For each earlier round, the global model that the requester received, the model
            that it sent, and the next global model. It scales the scores, not their order.

    Returns:
        Every label with its score, the likeliest first, and the attack's `guess`.

    Raises:
        InputError: The models do not match, hold a NaN, or have no output layer to read.
    """
    given = {
        "local_before": local_before,
        "local_after": local_before if local_after is None else local_after,
        "global_before": global_before,
        "global_after": global_after,
    }
    faults = list(_option_faults(threshold, weight))
    states = {}
    for place, state in given.items():
        with collect_into(faults):
            states[place] = read_state(state, place)
    raise_faults(faults)
    num_classes = None if class_names is None else len(class_names)
    name = output_weight(states["global_before"], layer, num_classes)
    rows = _matrices(states, name)
    names = _label_names(len(rows["global_before"]), class_names, count, name)

    local = rows["local_after"] - rows["local_before"]
    shared = rows["global_after"] - rows["global_before"]
    rate = steps.estimate_rate(_step_ratio(n, models) for n, models in enumerate(history))
    scores = steps.label_scores(steps.estimate_gradient(local, shared, weight, rate))
    order = np.argsort(-scores, kind="stable")
    if count is not None and scores.any():
        guess = order[:count]
    else:
        guess = order[steps.standing_out(scores, threshold)[order]]
    return LabelRanking(
        labels=tuple(names[label] for label in order),
        scores=tuple(scores[order].tolist()),
        guess=tuple(names[label] for label in guess),
        layer=name,
        notes=tuple(_notes(local, shared)),
    )


def _option_faults(threshold: object, weight: object) -> Iterator[Fault]:
    if not isinstance(threshold, Real) or not math.isfinite(threshold):
        yield Fault("threshold", f"it is {threshold!r}", "Give a z-score, such as 0.9")
    if not isinstance(weight, Real) or not 0 <= float(weight) <= 1:
        yield Fault("weight", f"it is {weight!r}", "Give a share between 0 and 1")


def _matrices(states: Mapping[str, Arrays], name: str) -> dict[str, Tensor]:
    shape = states["global_before"][name].shape
    faults = []
    for place, arrays in states.items():
        if name not in arrays or arrays[name].shape != shape:
            cause = f"it has no '{name}' of shape {tuple(shape)}, as global_before has"
            faults.append(Fault(place, cause, "Give four models of the same network"))
        elif not arrays[name].isfinite().all():
            cause = f"'{name}' holds a NaN or an infinity, so training or unlearning diverged"
            faults.append(Fault(place, cause, "Lower its learning rate; this is not privacy"))
    raise_faults(faults)
    return {place: arrays[name].double() for place, arrays in states.items()}


def _label_names(
    rows: int, class_names: Sequence[str] | None, count: object, name: str
) -> Sequence[Label]:
    faults = []
    if rows < 2:
        cause = f"'{name}' has one row, and ULIA compares a row for each label"
        faults.append(Fault("layer", cause, "Use a model with an output for each class"))
    if class_names is not None and len(class_names) != rows:
        cause = f"there are {len(class_names)} names, and '{name}' has {rows} rows"
        faults.append(Fault("class_names", cause, "Give one for each row, or name the layer"))
    if count is not None and not (isinstance(count, Integral) and 1 <= int(count) <= rows):
        faults.append(Fault("count", f"it is {count!r}", f"Give a whole number from 1 to {rows}"))
    raise_faults(faults)
    return range(rows) if class_names is None else list(class_names)


def _step_ratio(number: int, models: Sequence[StateDict]) -> float | None:
    place = f"history[{number}]"
    states = [read_state(model, place) for model in models] if isinstance(models, Sequence) else []
    shapes = [{name: array.shape for name, array in state.items()} for state in states]
    if len(states) != 3 or not shapes[0] or not shapes[0] == shapes[1] == shapes[2]:
        raise InputError.at(
            place,
            "it is not three models of the same network",
            "Give the model received, the model sent and the next global model",
        )
    flat = (torch.cat([state[name].flatten().double() for name in shapes[0]]) for state in states)
    return steps.step_ratio(*flat)


def _notes(local: Tensor, shared: Tensor) -> Iterator[str]:
    if not local.any() and not shared.any():
        yield "The output layer did not change, so there is no guess."
    elif torch.equal(local, shared):
        yield (
            "The requester's change is the global change, so G is 0 and there is no guess. That "
            "change alone may still name the labels: pass local_after=None to rank by it."
        )
    elif not local.any():
        yield "The requester's model did not change, so the ranking is by the global change alone."
    if len(shared) == 2:
        yield "With two classes both rows change by as much, so ULIA cannot tell them apart."
