"""Reading saved weights, and pairing them with a network's own."""

import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from fedaudit.support.errors import Fault, InputError, raise_faults
from fedaudit.support.files import MAX_MODEL_BYTES, check_size

WRAPPER_PREFIXES = ("_module.", "module.", "_orig_mod.")
CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "net")
HOW_TO_SAVE = "Save model.state_dict() with safetensors.torch.save_file or torch.save"
PLACE = "model.weights"


def read_weights(path: Path) -> dict[str, Tensor]:
    """A state dict from a safetensors or weights-only PyTorch file, less wrappers' prefixes."""
    content = _load(path)
    if isinstance(content, Mapping):
        nested = (content[key] for key in CHECKPOINT_KEYS if isinstance(content.get(key), Mapping))
        content = next(nested, content)
    if not (
        isinstance(content, Mapping)
        and content
        and all(isinstance(name, str) and _is_dense(value) for name, value in content.items())
    ):
        raise InputError.at(path, "it holds something other than named tensors", HOW_TO_SAVE)
    names = list(content)
    while prefix := next((p for p in WRAPPER_PREFIXES if _all_start_with(names, p)), None):
        names = [name.removeprefix(prefix) for name in names]
    return {name: value.detach() for name, value in zip(names, content.values(), strict=True)}


def fit_weights(
    saved: Mapping[str, Tensor],
    model: nn.Module,
    fresh: Collection[str] = (),
    optional: Collection[str] = (),
) -> dict[str, Tensor]:
    """The saved tensors under the model's names and types, but for the `fresh` ones."""
    wanted = model.state_dict()
    saved = renamed(saved, wanted)
    given = {name: saved[name] for name in wanted if name in saved and name not in fresh}
    # safetensors keeps one name of a tied tensor, and old files have no count of batches.
    covered = {
        wanted[name].data_ptr()
        for name in wanted
        if name in given or name in fresh or name in optional
    }
    missing = [
        name
        for name, tensor in wanted.items()
        if tensor.data_ptr() not in covered and not name.endswith("num_batches_tracked")
    ]
    misshapen = [
        f"{name} is {tuple(tensor.shape)} where the model has {tuple(wanted[name].shape)}"
        for name, tensor in given.items()
        if tensor.shape != wanted[name].shape
    ]
    given = {name: tensor.to(wanted[name].dtype) for name, tensor in given.items()}
    same_network = "Use the network that the weights were saved from"
    other_classes = f"{same_network}; if only its classes differ, set model.new_output_layer = true"
    problems = [
        ("the file lacks", missing, other_classes),
        ("the model has no place for", [n for n in saved if n not in wanted], same_network),
        ("shapes differ:", misshapen, other_classes),
        (
            "there is a NaN or an infinity in",
            [n for n, _ in model.named_parameters() if n in given and not _is_finite(given[n])],
            "Use weights from a run that did not diverge",
        ),
    ]
    raise_faults(
        Fault(PLACE, f"{cause} {_some(items)}", remedy)
        for cause, items, remedy in problems
        if items
    )
    return given


def _load(path: Path) -> object:
    try:
        check_size(path, MAX_MODEL_BYTES)
        with path.open("rb") as file:
            # A safetensors file is a length of eight bytes, and then JSON.
            is_safetensors = file.read(9)[8:] == b"{"
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        remedy = "Give the path of a weights file, relative to the spec"
        raise InputError.at(path, f"cannot read it: {reason}", remedy) from None
    try:
        if is_safetensors:
            return safetensors.torch.load(path.read_bytes())
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # The two readers raise a dozen types between them.
        cause = (
            "it is not a whole safetensors or weights-only PyTorch file "
            "(a file with other Python objects, such as a whole model, could run code)"
        )
        raise InputError.at(path, cause, HOW_TO_SAVE) from None


def renamed(saved: Mapping[str, Tensor], wanted: Iterable[str]) -> dict[str, Tensor]:
    """Pair names that differ by a wrapper at any depth, or by Lightning's one outer name."""
    wanted = set(wanted)
    by_bare_name = {_bare(name): name for name in wanted}
    names = {name: _bare(name) for name in saved}
    outer = next(iter(names.values())).split(".")[0] + "."
    if by_bare_name.keys().isdisjoint(names.values()) and _all_start_with(names.values(), outer):
        names = {name: bare.removeprefix(outer) for name, bare in names.items()}
    return {
        name if name in wanted else by_bare_name.get(names[name], name): tensor
        for name, tensor in saved.items()
    }


def _bare(name: str) -> str:
    """Without what wrappers add, and what peft adds or leaves out as it saves an adapter."""
    name = re.sub(
        r"^base_model\.model\.|(?<=\.lora_[AB]\.)default\.|modules_to_save\.default\.", "", name
    )
    return ".".join(part for part in name.split(".") if f"{part}." not in WRAPPER_PREFIXES)


def _all_start_with(names: Iterable[str], prefix: str) -> bool:
    return all(name.startswith(prefix) for name in names)


def _is_dense(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized)
    )


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.isfinite().all())


def _some(items: list[str], shown: int = 3) -> str:
    rest = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + rest
