"""Reading saved weights, and pairing them with a network's own."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn

from fedaudit.data.naming import listing
from fedaudit.models.checkpoint import belongs_to_training, model_tensors, several_models
from fedaudit.models.foreign import ForeignModule
from fedaudit.models.weights_formats import find_weights, load_content
from fedaudit.support.errors import Fault, raise_faults

WRAPPER_PREFIXES = ("_module.", "module.", "_orig_mod.")
PLACE = "model.weights"
_SHOWN = 3
_SAME_NETWORK = "Use the network that the weights were saved from"
_OTHER_CLASSES = f"{_SAME_NETWORK}; if only its classes differ, set model.new_output_layer = true"
_ADDED_BY_PEFT = re.compile(
    r"^base_model\.model\.|\bbase_layer\.|\bmodules_to_save\.(default\.)?"
    r"|(?<=lora_magnitude_vector)(\.default)?\.weight$|(?<=lora_[AB])\.default"
    r"|(?<=lora_embedding_[AB])\.default"
)


class SavedWeights(dict[str, Tensor]):
    """The tensors of the model in a file, by name."""

    def __init__(self, tensors: Mapping[str, Tensor], path: Path, left_out: list[str]) -> None:
        super().__init__(tensors)
        self.path = path
        self.left_out = left_out
        """The names of the file's other tensors. `fit_weights` adds to them."""

    def notes(self) -> list[str]:
        """Return a sentence on what was left out, if anything was."""
        if not self.left_out:
            return []
        names = dict.fromkeys(".".join(name.split(".")[:2]) for name in self.left_out)
        shown = listing(list(names), 2 * _SHOWN)
        return [f"Left out of {self.path.name}, as no part of the audited model: {shown}."]


def read_weights(path: Path) -> SavedWeights:
    """Read the one model in a file, less wrappers' prefixes. Raises `InputError`.

    Args:
        path: A safetensors, NPZ or weights-only PyTorch file, or a folder or an index of shards
            that `save_pretrained` wrote. `FILE:KEY` chooses among several models in a file.
    """
    name, _, key = path.name.rpartition(":")
    is_keyed = name and not path.exists() and path.with_name(name).exists()
    path, key = (path.with_name(name), key) if is_keyed else (path, "")
    path = find_weights(path)
    return weights_in(load_content(path), path, key)


def weights_in(content: object, path: Path, key: str = "") -> SavedWeights:
    """Return the one model in a checkpoint's content, as `read_weights` does for its file."""
    tensors, left_out = model_tensors(content, key, path)
    names = list(tensors)
    while prefix := next((p for p in WRAPPER_PREFIXES if _all_start_with(names, p)), None):
        names = [name.removeprefix(prefix) for name in names]
    return SavedWeights(dict(zip(names, tensors.values(), strict=True)), path, left_out)


def fit_weights(
    saved: Mapping[str, Tensor],
    model: nn.Module,
    fresh: Collection[str] = (),
    optional: Collection[str] = (),
) -> dict[str, Tensor]:
    """Return the saved tensors under the model's names and in its types.

    Args:
        saved: Tensors by name, or by their position in a list.
        model: The network that they were saved from.
        fresh: The model's tensors that are not to be taken from the file.
        optional: The model's tensors that the file may lack.

    Raises:
        InputError: If a tensor is missing, misshapen, or neither the model's nor its training's.
    """
    wanted, source = model.state_dict(), saved
    saved = by_position(saved, model) or _without_outer_name(saved, wanted)
    given = {name: saved[name] for name in wanted if name in saved and name not in fresh}
    surplus = [name for name in saved if name not in wanted]
    buffers = {bare_name(name): buffer for name, buffer in model.named_buffers()}
    harmless = [name for name in surplus if _is_harmless(name, saved[name], buffers)]
    if isinstance(source, SavedWeights):
        source.left_out += harmless
    problems = [
        ("the file lacks", _missing(wanted, {*given, *fresh, *optional}), _OTHER_CLASSES),
        ("the model has no place for", [n for n in surplus if n not in harmless], _SAME_NETWORK),
        *_value_problems(given, model),
    ]
    raise_faults(
        Fault(PLACE, f"{cause} {listing(names, _SHOWN)}", remedy)
        for cause, names, remedy in problems
        if names
    )
    # A tied tensor is returned under each of its names, whichever the file has.
    tied = {(wanted[name].data_ptr(), wanted[name].shape): given[name] for name in given}
    found = {name: tied.get((own.data_ptr(), own.shape)) for name, own in wanted.items()}
    return {n: t.to(wanted[n].dtype) for n, t in found.items() if t is not None and n not in fresh}


def by_position(arrays: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor] | None:
    """Name a numbered list of arrays as the model does. Return None if they are no such list.

    The list may hold the model's whole state, its parameters, or those that are trained. For a
    model of another library it holds what that library gives, in its order and layout.
    """
    if not (positions := positions_of(arrays, model)):
        return None
    listed = [arrays[position] for position in positions]
    if isinstance(model, ForeignModule):
        return model.state_from(listed)
    parameters = dict(model.named_parameters())
    trained = [name for name in parameters if parameters[name].requires_grad]
    for names in (list(model.state_dict()), list(parameters), trained):
        if len(names) == len(listed):
            return dict(zip(names, listed, strict=True))
    return None


def positions_of(arrays: Mapping[str, Tensor], model: nn.Module) -> Sequence[str]:
    """Return the keys of a list of arrays in their order, or none if the arrays are no list."""
    usual = model.array_names if isinstance(model, ForeignModule) else ()
    orders = (usual, [str(position) for position in range(len(arrays))])
    return next((order for order in orders if arrays.keys() == set(order)), ())


def renamed(saved: Mapping[str, Tensor], wanted: Iterable[str]) -> dict[str, Tensor]:
    """Pair names that differ by a wrapper at any depth, or by an outer name that all share."""
    wanted = set(wanted)
    prefixes = _outer_names(saved, wanted)
    return dict(_paired(saved, wanted, prefixes[0] if prefixes else ""))


def bare_name(name: str) -> str:
    """Return a name without what wrappers add, and what peft adds or leaves out as it saves."""
    parts = _ADDED_BY_PEFT.sub("", name).split(".")
    return ".".join(part for part in parts if f"{part}." not in WRAPPER_PREFIXES)


def _without_outer_name(
    saved: Mapping[str, Tensor], wanted: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Rename as `renamed` does, and refuse a second version of the model among the names."""
    prefixes = _outer_names(saved, wanted) or [""]
    versions = [_paired(saved, wanted, prefix) for prefix in prefixes]
    first = dict(versions[0])
    for version in versions:
        pairs = ((first.get(name, t), t) for name, t in version if name in wanted)
        if any(one is not other and not one.equal(other) for one, other in pairs):
            keys = [prefix.rstrip(".") for prefix in prefixes]
            wrappers = {n.partition(".")[0] for n in saved if n.startswith(WRAPPER_PREFIXES)}
            raise several_models(getattr(saved, "path", PLACE), [*keys, *sorted(wrappers)])
    copies = {
        name
        for version in versions[1:]
        for name, (paired, _) in zip(saved, version, strict=True)
        if paired in wanted
    }
    return {name: t for name, t in first.items() if name in wanted or name not in copies}


def _outer_names(saved: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """List the prefixes, such as Lightning's `model.`, under which the model's names are found."""
    bare = set(map(bare_name, wanted))
    found = Counter(
        ".".join([*parts[:depth], ""])
        for parts in (bare_name(name).split(".") for name in saved)
        for depth in range(len(parts))
        if bare_name(".".join(parts[depth:])) in bare
    )
    most = max(found.values(), default=0)
    return [prefix for prefix, count in found.items() if count == most]


def _paired(
    saved: Mapping[str, Tensor], wanted: Collection[str], prefix: str
) -> list[tuple[str, Tensor]]:
    by_bare_name = {bare_name(name): name for name in wanted}

    def pair(name: str) -> str:
        if not prefix and name in wanted:
            return name
        if not (bare := bare_name(name)).startswith(prefix):
            return f"{name} (outside {prefix[:-1]})" if name in wanted else name
        return by_bare_name.get(bare_name(bare.removeprefix(prefix)), name)

    return [(pair(name), tensor) for name, tensor in saved.items()]


def _is_harmless(name: str, tensor: Tensor, buffers: Mapping[str, Tensor]) -> bool:
    """Tell whether a tensor is part of the training, or a constant that the model does not save."""
    constants = (buffer for own, buffer in buffers.items() if f".{name}".endswith(f".{own}"))
    return belongs_to_training(name, tensor) or any(map(tensor.equal, constants))


def _missing(wanted: Mapping[str, Tensor], present: Collection[str]) -> list[str]:
    # safetensors keeps one name of a tied tensor, and old files have no count of batches.
    covered = {wanted[name].data_ptr() for name in wanted if name in present}
    return [
        name
        for name, tensor in wanted.items()
        if tensor.data_ptr() not in covered and not name.endswith("num_batches_tracked")
    ]


def _value_problems(
    given: Mapping[str, Tensor], model: nn.Module
) -> list[tuple[str, Sequence[str], str]]:
    wanted = model.state_dict()
    parameters = dict(model.named_parameters()).keys() & given.keys()
    misshapen = [
        f"{name} is {tuple(tensor.shape)} where the model has {tuple(wanted[name].shape)}"
        for name, tensor in given.items()
        if tensor.shape != wanted[name].shape
    ]
    first_of = {wanted[name].data_ptr(): name for name in reversed(list(given))}
    untied = [
        f"{first} and {name}"
        for name, tensor in given.items()
        if (first := first_of[wanted[name].data_ptr()]) != name
        and wanted[first].shape == wanted[name].shape
        and not given[first].equal(tensor)
    ]
    quantised = [n for n in given if n in parameters and not given[n].is_floating_point()]
    diverged = [n for n in given if n in parameters and not given[n].float().isfinite().all()]
    return [
        ("shapes differ:", misshapen, _OTHER_CLASSES),
        ("the model ties, and the file has different values for,", untied, _SAME_NETWORK),
        ("there are whole numbers in", quantised, "Save the weights unquantised"),
        ("there is a NaN or an infinity in", diverged, "Use weights of a run that did not diverge"),
    ]


def _all_start_with(names: Iterable[str], prefix: str) -> bool:
    return all(name.startswith(prefix) for name in names)
