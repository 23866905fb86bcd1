"""Pairing the site's own network with the arrays of a recording."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedaudit.data.naming import listing
from fedaudit.data.store import digest_of
from fedaudit.federation.layout import Layout
from fedaudit.federation.local_layers import local_names
from fedaudit.federation.network import Network
from fedaudit.federation.recording.reader import Recording
from fedaudit.models.factory import ModelFactory
from fedaudit.models.foreign import ForeignModule
from fedaudit.models.weights_file import by_position, positions_of, renamed
from fedaudit.support.errors import Fault, InputError, raise_faults

_SHOWN = 3
_SAME_NETWORK = (
    "Give the network that the run trained. If the site lacks some of its classes, list them all "
    "in site.classes"
)


@dataclass(frozen=True, eq=False)
class FittedModel:
    """The site's network, starting from the recording's first model."""

    factory: ModelFactory
    layout: Layout
    names: Mapping[str, str]
    """The network's name for each recorded array."""
    local: frozenset[str] = frozenset()
    """The arrays that stayed at the site. They keep the values of `model.weights` throughout."""
    foreign: ForeignModule | None = None
    """The network, if the run sent its arrays in another library's layout."""

    @classmethod
    def of(cls, factory: ModelFactory, recording: Recording, patterns: Sequence[str] = ()) -> Self:
        """Pair the network with a recording. `patterns` are `federation.local_layers`."""
        module = factory.build(0)
        first = recording.folder.read_model(recording.initial.model)
        named = local_names(Network(factory, 0), patterns) if patterns else set()
        names = _pairing(first, module, named)
        foreign = module if isinstance(module, ForeignModule) else None
        start = _as_state(first, names, foreign)
        layout, state = Layout.of_module(module), module.state_dict()
        local = _local_arrays(factory, named, layout.by_name.keys() - start.keys())
        start = {name: array for name, array in start.items() if name not in local}
        own = {name: state[name] for name in local}
        _require_fit(start | own, {name: tuple(a.shape) for name, a in state.items()}, layout)
        _require_frozen(start, _as_state(recording.latest_model(), names, foreign), layout, state)
        arrays = {n: (a.float() if a.is_floating_point() else a).numpy() for n, a in start.items()}
        fingerprint = digest_of(factory.fingerprint, recording.initial.model.sha256, *sorted(local))
        factory = replace(factory, start={**factory.start, **arrays}, fingerprint=fingerprint)
        return cls(factory, layout, names, local, foreign)

    @property
    def fingerprint(self) -> str:
        return self.factory.fingerprint

    def pack(self, recorded: Mapping[str, Tensor]) -> Tensor:
        arrays = _as_state(recorded, self.names, self.foreign)
        slots, start = self.layout.by_name, self.factory.start
        arrays |= {name: torch.tensor(start[name]) for name in self.local if name in start}
        arrays = {name: torch.zeros(()) for name in slots if _is_counter(name)} | arrays
        shapes = {name: slot.shape for name, slot in slots.items()}
        _require_fit({name: arrays[name] for name in slots if name in arrays}, shapes, self.layout)
        return self.layout.pack(arrays)

    def shared_places(self) -> Tensor:
        """Return where the trained parameters that travel lie in a model's vector."""
        slots = (s for s in self.layout.slots if s.span.stop <= self.layout.parameters)
        spans = [slot.span for slot in slots if slot.name not in self.local]
        return torch.cat([torch.arange(span.start, span.stop) for span in spans])


def _local_arrays(
    factory: ModelFactory, named: set[str], unrecorded: Collection[str]
) -> frozenset[str]:
    local = frozenset(named | {name for name in unrecorded if not _is_counter(name)})
    is_whole = all(name in local for name in Layout.of_module(factory.build(0)).by_name)
    if is_whole or not local:
        return frozenset()
    if not factory.settings.weights:
        raise InputError.at(
            "model.weights",
            f"the recording lacks {listing(sorted(local), _SHOWN)}, as if they stayed at each site",
            "Set it to the site's own final model, from which they are read. If no layer stayed at "
            "the site, give the network that the run trained",
        )
    return local


def _as_state(
    recorded: Mapping[str, Tensor], names: Mapping[str, str], foreign: ForeignModule | None
) -> dict[str, Tensor]:
    """Return recorded arrays under the network's names, and in its layout."""
    converted = by_position(recorded, foreign) if foreign else None
    return converted or {names.get(name, name): array for name, array in recorded.items()}


def _pairing(
    recorded: Mapping[str, Tensor], module: nn.Module, local: Collection[str]
) -> dict[str, str]:
    """Pair arrays by name, or by position where the run sent a list, which Flower numbers."""
    positions, state = positions_of(recorded, module), module.state_dict()
    if positions and not isinstance(module, ForeignModule):
        shapes = [recorded[position].shape for position in positions]
        for names in _lists_sent(module, local):
            if shapes == [state[name].shape for name in names]:
                return dict(zip(positions, names, strict=True))
    if listed := by_position(recorded, module):
        return dict(zip(positions, listed, strict=False))
    paired = renamed(recorded, state)
    if len(paired) < len(recorded):
        raise InputError.at("model", "two recorded arrays have one name in it", _SAME_NETWORK)
    return dict(zip(recorded, paired, strict=True))


def _lists_sent(module: nn.Module, local: Collection[str]) -> Iterator[list[str]]:
    """Yield the lists of arrays that apps send: whole ones, then ones without the local layers."""
    state, parameters = list(module.state_dict()), dict(module.named_parameters())
    trained = [name for name in parameters if parameters[name].requires_grad]
    norms = {name for name, layer in module.named_modules() if isinstance(layer, _NormBase)}
    in_norms = {name for name in state if name.rpartition(".")[0] in norms}
    for kept_back in ((), local, in_norms):
        for names in (state, parameters, trained, [n for n in state if not _is_counter(n)]):
            yield [name for name in names if name not in kept_back]


def _require_fit(
    recorded: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], layout: Layout
) -> None:
    problems = {
        "the recording lacks": [
            name for name in layout.by_name if name not in recorded and not _is_counter(name)
        ],
        "the model has no place for": [name for name in recorded if name not in shapes],
        "shapes differ:": [
            f"{name} is recorded as {tuple(array.shape)} and the model has {shapes[name]}"
            for name, array in recorded.items()
            if name in shapes and array.shape != shapes[name]
        ],
    }
    raise_faults(
        Fault("model", f"it does not fit: {cause} {listing(names, _SHOWN)}", _SAME_NETWORK)
        for cause, names in problems.items()
        if names
    )


def _require_frozen(
    first: Mapping[str, Tensor],
    latest: Mapping[str, Tensor],
    layout: Layout,
    state: Mapping[str, Tensor],
) -> None:
    """Refuse frozen weights that moved in the run, since they are read only once."""
    followed = {state[name].data_ptr() for name in layout.by_name}
    moved = [
        name
        for name, array in first.items()
        if state[name].data_ptr() not in followed
        and name in latest
        and not (
            latest[name].shape == array.shape
            and torch.allclose(latest[name].double(), array.double(), rtol=1e-3, atol=1e-6)
        )
    ]
    if moved:
        cause = f"it does not fit: it freezes {listing(moved, _SHOWN)}, which the run changed"
        raise InputError.at("model", cause, "Freeze only what stayed the same")


def _is_counter(name: str) -> bool:
    return name.endswith("num_batches_tracked")
