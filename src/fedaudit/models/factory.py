"""From the `[model]` table to networks, in any process."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedaudit.models import adapt
from fedaudit.models.built_in import BuiltInNetwork
from fedaudit.models.output_layer import find_output_layer
from fedaudit.models.own import OwnNetwork
from fedaudit.models.settings import BACKBONE, TIMM_PREFIX, ModelSettings, Normalization
from fedaudit.models.timm_network import TimmNetwork
from fedaudit.models.trial import require_logits, try_batch
from fedaudit.models.weights_file import fit_weights, read_weights
from fedaudit.support.arrays import Array
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.randomness import seeded_globals
from fedaudit.support.seeding import derive_seed
from fedaudit.support.usercode import UserCode

Network = BuiltInNetwork | OwnNetwork | TimmNetwork


@dataclass(frozen=True, eq=False)
class ModelFactory:
    """All that it takes to build the model, so that a worker needs no file and no download."""

    settings: ModelSettings
    input_shape: tuple[int, ...]
    num_classes: int
    network: Network = field(repr=False)
    normalization: Normalization | None = None
    start: Mapping[str, Array] = field(default_factory=dict, repr=False)
    """Starting weights. The seed decides those that are not here."""
    frozen: frozenset[str] = field(default=frozenset(), repr=False)
    fingerprint: str = ""
    """A digest of the settings, shapes, code and weights, and of no path."""

    @classmethod
    def create(
        cls, settings: ModelSettings, base: Path, input_shape: tuple[int, ...], num_classes: int
    ) -> Self:
        """Read the code and weights that `settings` name, relative to `base`."""
        shape, classes = tuple(map(int, input_shape)), int(num_classes)
        faults = list(_normalization_faults(settings.normalize, shape))
        saved: dict[str, Tensor] = {}
        if settings.weights:
            with collect_into(faults):
                saved = read_weights(base / Path(settings.weights.replace("\\", "/")).expanduser())
        with collect_into(faults), seeded_globals(0):
            factory = cls(settings, shape, classes, _network(settings, base, shape, classes))
            model = factory.network()
            with collect_into(faults):
                factory = replace(factory, frozen=factory._frozen_tensors(model))
            factory = factory._with_start(model, saved)
        raise_faults(faults)
        return replace(factory, fingerprint=factory._digest(model))

    def build(self, seed: int) -> nn.Module:
        """A new network on the CPU, in training mode, that gives logits."""
        with seeded_globals(derive_seed(seed, "initial weights")):
            model = self.network()
        if self.start:
            state = {name: torch.tensor(array) for name, array in self.start.items()}
            model.load_state_dict(state, strict=False)
        if self.normalization:
            adapt.normalise_inputs(model, self.normalization, self.input_shape)
        adapt.allow_single_records(model)
        adapt.freeze(model, self.frozen)
        model.train()
        return model

    def check(self, inputs: NDArray[np.float32]) -> list[Fault]:
        """What goes wrong when the model answers and learns from this batch."""
        faults: list[Fault] = []
        with collect_into(faults), seeded_globals(0), self._explaining(inputs.shape):
            try_batch(self.build(0), torch.tensor(inputs), self.num_classes)
        return faults

    @contextmanager
    def _explaining(self, batch_shape: tuple[int, ...]) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            doing = f"running a float32 batch of shape {batch_shape}"
            cause = f"{doing} failed: {error}"
            if isinstance(self.network, OwnNetwork):
                cause = self.network.code.blame(error, doing).faults[0].cause
            remedy = f"Make the model fit records of shape {self.input_shape}"
            if len(self.input_shape) == 3:
                remedy += " (channels, height, width), or set data.image_size to what it expects"
            raise InputError.at("model.name", cause, remedy) from None

    def _output_tensors(self, model: nn.Module) -> set[str]:
        example = torch.rand(2, *self.input_shape)
        with self._explaining(tuple(example.shape)), torch.no_grad():
            require_logits(model.eval()(example), len(example), self.num_classes)
            layer = find_output_layer(model, example)
        return {name for name, _ in model.get_submodule(layer).named_parameters(layer)}

    def _frozen_tensors(self, model: nn.Module) -> frozenset[str]:
        names = adapt.matching_tensors(model, [p for p in self.settings.freeze if p != BACKBONE])
        if BACKBONE in self.settings.freeze:
            names |= set(adapt.tensor_names(model)) - self._output_tensors(model)
        return frozenset(names)

    def _with_start(self, model: nn.Module, saved: Mapping[str, Tensor]) -> Self:
        state: Mapping[str, Tensor] = {}
        normalization = self.settings.normalize
        if saved:
            fresh = self._output_tensors(model) if self.settings.new_output_layer else set()
            state = fit_weights(saved, model, fresh)
        elif isinstance(self.network, TimmNetwork) and self.settings.downloads_weights:
            state, expected = self.network.download()
            normalization = normalization or expected
        start = {name: _as_array(tensor) for name, tensor in state.items()}
        return replace(self, start=start, normalization=normalization)

    def _digest(self, model: nn.Module) -> str:
        arrays = dict(self.start)
        source = self.settings.name
        if isinstance(self.network, TimmNetwork):
            source += self.network.version
        elif isinstance(self.network, OwnNetwork):
            source = self.network.code.fingerprint
            # The function may itself load weights or sizes from a file, which can change.
            built = {n: t for n, t in model.state_dict().items() if isinstance(t, Tensor)}
            arrays = {name: _as_array(tensor) for name, tensor in built.items()} | arrays
        settings = self.settings.model_dump_json(exclude={"name", "weights"})
        described = (source, settings, self.normalization, self.input_shape, self.num_classes)
        digest = hashlib.sha256(repr(described).encode())
        for name, array in sorted(arrays.items()):
            digest.update(f"{name}{array.shape}".encode() + array.tobytes())
        return digest.hexdigest()


def _network(settings: ModelSettings, base: Path, shape: tuple[int, ...], classes: int) -> Network:
    if settings.kind == "own":
        return OwnNetwork(UserCode.read(settings.name, base, "model.name"), shape, classes)
    if settings.kind == "timm":
        name = settings.name.removeprefix(TIMM_PREFIX).strip()
        return TimmNetwork(name, settings.dropout, shape, classes)
    network = BuiltInNetwork(settings, shape, classes)
    network.require_buildable()
    return network


def _normalization_faults(by: Normalization | None, shape: tuple[int, ...]) -> Iterator[Fault]:
    what = "channel" if len(shape) == 3 else "feature"
    for key, values in by or ():
        if len(values) not in (1, shape[0]):
            yield Fault(
                f"model.normalize.{key}",
                f"it has {len(values)} numbers, and a record has {shape[0]} {what}(s)",
                f"Give one number, or one for each {what}",
            )


def _as_array(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
