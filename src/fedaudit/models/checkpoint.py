"""Telling a model's tensors from the rest of a checkpoint. Nothing that may matter is dropped."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fedaudit.data.naming import listing
from fedaudit.models.weights_formats import HOW_TO_SAVE
from fedaudit.support.errors import InputError, suggest

_STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network_weights")
_OF_TRAINING = re.compile(
    r"(^|[._])(loss(es|_?fn|_?func\w*)?|criteri(on|a)|(pos|class)_weights?|metrics?|acc(uracy)?"
    r"|auroc|optim(izer|iser)?s?|opt|(lr_)?schedulers?|(grad_|amp_|loss_)scaler|rng|callbacks"
    r"|loops|epochs?|(global_)?step|n_averaged|num_updates|decay|initted|total_(ops|params))"
    r"([._]|$)|\.state\.\d+(\.|$)",
    re.IGNORECASE,
)
_OF_AVERAGES = re.compile(r"(^|[._])(ema|swa|shadow)([._]|$)", re.IGNORECASE)
_OF_A_MODEL = re.compile(
    r"(^|[._])(weight|bias|temperature|mean|std|coef|intercept)_?$|lora_", re.IGNORECASE
)
_LEAST_COPIED = 2
"""A group with fewer tensors could be a copy of the model's only by chance."""


def belongs_to_training(name: str, tensor: Tensor) -> bool:
    """Return whether a tensor is a counter or part of a loss, a metric or an optimiser."""
    is_counter = tensor.numel() == 1 and not tensor.is_floating_point()
    is_of_layer = tensor.ndim > 1 and name.endswith(".weight") and "optim" not in name
    return is_counter or bool(_OF_TRAINING.search(name) and not is_of_layer)


def model_tensors(content: object, key: str, path: Path) -> tuple[dict[str, Tensor], list[str]]:
    """Return the tensors of the one model in a file, and the names of those that are left out.

    Args:
        content: All that the file holds.
        key: The part of it that the user chose, as a dotted name, or "" for none.
        path: The file, for messages.

    Raises:
        InputError: If it holds no model, or several and none was chosen.
    """
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for group, name, tensor in _tensors(content, "", path):
        groups[group][name] = tensor
    named = {_joined(g, name): tensor for g in groups for name, tensor in groups[g].items()}
    if not named:
        raise InputError.at(path, "it holds something other than named tensors", HOW_TO_SAVE)
    if key:
        return _chosen(named, key, path)
    main = _main_group(groups)
    state = groups.pop(main)
    if rivals := [group for group in groups if _is_other_copy(group, groups[group], state)]:
        raise several_models(path, [main, *rivals])
    copies = {group for group in groups if _is_same(groups[group], state)}
    others = {_joined(g, name): t for g in groups.keys() - copies for name, t in groups[g].items()}
    kept = {
        name: tensor
        for name, tensor in others.items()
        if _OF_A_MODEL.search(name) and not belongs_to_training(name, tensor)
    }
    if kept:  # Such as an encoder and a head, each under its name.
        state = {_joined(main, name): tensor for name, tensor in state.items()}
        kept |= {n: t for n, t in others.items() if not belongs_to_training(n, t)}
    return state | dict(sorted(kept.items())), sorted(others.keys() - kept.keys())


def several_models(path: object, keys: list[str]) -> InputError:
    """Return the error for a file with several versions of the model, under these keys."""
    shown = [f"'{key}'" if key else "no key" for key in keys]
    name = Path(str(path)).name
    return InputError.at(
        path,
        f"it holds different weights of the model under {listing(shown)}, as with an EMA",
        f"Name the one that you serve after a colon, as in {name}:{keys[-1] or keys[0]}",
    )


def _tensors(content: object, group: str, path: Path) -> Iterator[tuple[str, str, Tensor]]:
    """Yield each tensor with the dotted name of the dict or list that holds it, and its own."""
    if isinstance(content, Mapping | list | tuple):
        parts = content.items() if isinstance(content, Mapping) else enumerate(content)
        for name, value in ((str(name), value) for name, value in parts):
            if name.endswith("_extra_state") or (
                isinstance(value, Tensor) and not _is_dense(value)
            ):
                cause = f"it holds something other than named tensors, such as '{name}'"
                raise InputError.at(path, cause, f"{HOW_TO_SAVE}, unquantised")
            if isinstance(value, Tensor):
                yield group, name, value.detach()
            yield from _tensors(value, _joined(group, name), path)


def _main_group(groups: Mapping[str, Mapping[str, Tensor]]) -> str:
    def size(group: str) -> int:
        named = ((_joined(group, name), tensor) for name, tensor in groups[group].items())
        return sum(t.numel() for name, t in named if not belongs_to_training(name, t))

    return next((key for key in _STATE_KEYS if key in groups), None) or max(groups, key=size)


def _is_other_copy(name: str, group: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> bool:
    """Return whether a group holds other values for the model's matrices, under whatever names."""
    if _OF_TRAINING.search(name) and "callbacks" not in name and not _OF_AVERAGES.search(name):
        return False
    ours, theirs = (Counter(t.shape for t in part.values() if t.ndim) for part in (state, group))
    is_copy = len(group) >= min(_LEAST_COPIED, len(state)) and any(len(s) > 1 for s in theirs)
    return is_copy and (theirs <= ours or ours <= theirs) and not _is_same(group, state)


def _is_same(group: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> bool:
    return len(group) == len(state) and all(map(torch.equal, group.values(), state.values()))


def _chosen(
    named: Mapping[str, Tensor], key: str, path: Path
) -> tuple[dict[str, Tensor], list[str]]:
    starts = [f"{_joined(group, key)}." for group in ("", *_STATE_KEYS)]
    start = next((start for start in starts if any(n.startswith(start) for n in named)), None)
    if start is None:
        keys = {name.partition(".")[0] for name in named}
        raise InputError.at(path, f"it holds no tensors under '{key}'", suggest(key, keys))
    state = {n.removeprefix(start): tensor for n, tensor in named.items() if n.startswith(start)}
    return state, [name for name in named if not name.startswith(start)]


def _joined(group: str, name: str) -> str:
    return f"{group}.{name}" if group else name


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
