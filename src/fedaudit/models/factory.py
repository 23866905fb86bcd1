"""Building the networks that the `[model]` table describes, in any process."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.data.dataset import Dataset, separated
from fedaudit.data.items import ItemForm
from fedaudit.data.naming import plural
from fedaudit.data.store import digest_of
from fedaudit.models import adapt, trial
from fedaudit.models.builders import Builder, builder_for
from fedaudit.models.fitted_estimator import FittedEstimator
from fedaudit.models.lora import Adapters, has_adapters, require_saved_scale
from fedaudit.models.outputs import as_outputs, find_output_layer, fitting_parts
from fedaudit.models.own import OwnNetwork
from fedaudit.models.settings import BACKBONE, BUILT_IN, ModelSettings, Normalization
from fedaudit.models.timm_network import TimmNetwork
from fedaudit.models.transformer import TransformerNetwork
from fedaudit.models.weights_file import SavedWeights, fit_weights, read_weights
from fedaudit.support.arrays import Array
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.memory import is_out_of_memory
from fedaudit.support.randomness import seeded_globals
from fedaudit.support.reuse import libraries_digest
from fedaudit.support.seeding import derive_seed
from fedaudit.support.settings import InMemory
from fedaudit.tasks.classification import Classification
from fedaudit.tasks.task import Inputs, Task

_TRIAL_BATCH = 4


@dataclass(frozen=True, eq=False)
class ModelFactory:
    """All that it takes to build the model, so that a worker needs no file and no download."""

    settings: ModelSettings
    input_shape: tuple[int, ...]
    task: Task
    network: Builder = field(repr=False)
    blanks: tuple[Array, Array] = field(repr=False)
    """The features and the targets of one record as stored, all zero."""
    normalization: Normalization | None = None
    takes_ids: tuple[bool, ...] = (False,)
    """For each input that the network takes, whether whole numbers reach it as int64."""
    takes_tuple: bool = False
    """Whether `forward` takes several inputs as one argument."""
    start: Mapping[str, Array] = field(default_factory=dict, repr=False)
    """Starting weights. The seed decides those that are not here."""
    frozen: frozenset[str] = field(default=frozenset(), repr=False)
    fingerprint: str = ""
    """A digest of the settings, shapes, code and weights, and of no path."""
    item_form: ItemForm | None = field(default=None, repr=False)
    """The form in which a user's training function is given the records."""
    needs_own_loop: Fault | None = None
    """Why the built-in loop cannot train this model as its user does, if it cannot."""
    notes: tuple[str, ...] = ()

    @classmethod
    def for_data(
        cls, settings: ModelSettings, base: Path, dataset: Dataset, task: Task
    ) -> "ModelFactory":
        """Make the model of a task on this data, and try it on a batch. Raises `InputError`."""
        rows = dataset.train[:_TRIAL_BATCH]
        features, targets = dataset.features_of(rows), dataset.targets_of(rows)
        blanks = np.zeros_like(features[:1]), np.zeros_like(targets[:1])
        factory = cls.create(settings, base, dataset.input_shape, task, blanks, dataset.item_form)
        raise_faults(factory.check(features, targets))
        return factory

    @classmethod
    def for_estimator(cls, fitted: FittedEstimator) -> Self:
        """Make the model that answers as a fitted estimator does, or as its clones do."""
        dataset, task, rows = fitted.dataset, fitted.task, fitted.dataset.train[:1]
        blanks = np.zeros_like(dataset.features_of(rows)), np.zeros_like(dataset.targets_of(rows))
        settings = ModelSettings(name=InMemory(None, fitted.code.name))
        fingerprint = digest_of(fitted.code.fingerprint, dataset.fingerprint, task.fingerprint)
        return cls(settings, dataset.input_shape, task, fitted, blanks, fingerprint=fingerprint)

    @classmethod
    def create(
        cls,
        settings: ModelSettings,
        base: Path,
        input_shape: tuple[int, ...],
        task: Task | int,
        blanks: tuple[Array, Array] | None = None,
        item_form: ItemForm | None = None,
    ) -> "ModelFactory":
        """Read the code and weights that `settings` name, relative to `base`.

        A number as `task` is that many classes. With no `blanks`, records are floats with a class.
        """
        if not isinstance(task, Task):
            task = Classification([str(label) for label in range(task)])
        shape = tuple(map(int, input_shape))
        blanks = blanks or (np.zeros((1, *shape), np.float32), np.zeros(1, np.int64))
        faults = list(_normalization_faults(settings.normalize, shape))
        saved = None
        if settings.weights:
            with collect_into(faults):
                saved = read_weights(base / Path(settings.weights.replace("\\", "/")).expanduser())
        with collect_into(faults), seeded_globals(0), _within_memory():
            network = builder_for(settings, base, shape, task, blanks[0])
            takes_ids = (isinstance(network, TransformerNetwork),)
            factory = trial.with_calling_convention(
                cls(settings, shape, task, network, blanks, None, takes_ids, item_form=item_form)
            )
            factory = factory._built_for(saved)
            model = factory.new_model()
            with collect_into(faults):
                factory = replace(factory, frozen=factory._frozen_tensors(model))
            factory = trial.with_training_outputs(factory._with_start(model, saved))
            factory = replace(factory, fingerprint=factory._digest(model))
        raise_faults(faults)
        return factory

    def with_finished(self, saved: SavedWeights) -> tuple[Self, dict[str, Tensor]]:
        """Return the factory of the model that a finished model's file serves, and its state.

        What is not trained is no part of a model's vector, so the factory takes it from the file.
        """
        with seeded_globals(0), _within_memory():
            factory = self._built_for(saved)
            model = factory.new_model()
            factory = replace(factory, frozen=factory._frozen_tensors(model))
            state = factory._fitted(saved, model)
            built = factory.build(0)
        parameters = built.named_parameters(remove_duplicate=False)
        fixed = {name for name, parameter in parameters if not parameter.requires_grad}
        fixed |= adapt.fixed_buffers(built)
        start = {**factory.start, **{n: as_array(state[n]) for n in state if n in fixed}}
        factory = replace(factory, start=start, notes=(*self.notes, *saved.notes()))
        return replace(factory, fingerprint=factory._digest(model)), state

    @cached_property
    def item_layouts(self) -> adapt.InputLayouts | None:
        """How the axes of the user's items differ from those of the stored records, if they do."""
        forms = self.item_form.inputs if self.item_form else ()
        if all(form.channels == "as stored" or form.type.holder == "pillow" for form in forms):
            return None
        return adapt.InputLayouts(forms, tuple(p.shape[1:] for p in separated(self.blanks[0])))

    @property
    def num_classes(self) -> int:
        """The width of the last layer."""
        return self.task.num_outputs

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.task.output_shape(self.input_shape)

    def build(self, seed: int) -> nn.Module:
        """Return a new network on the CPU, in training mode, with its starting weights."""
        with seeded_globals(derive_seed(seed, "initial weights")):
            model = self.new_model()
        if self.start:
            adapt.load_frozen_apart(model, {n: torch.tensor(a) for n, a in self.start.items()})
        if self.needs_own_loop:
            adapt.keep_served_outputs(model)
        if self.normalization:
            adapt.normalise_inputs(model, self.normalization, self.input_shape)
        adapt.allow_single_records(model)
        adapt.freeze(model, self.frozen)
        model.train()
        return model

    def taken(self, inputs: Inputs) -> Inputs:
        """Return the inputs of a batch that the network takes, each in the type that it takes."""
        given = zip(inputs if isinstance(inputs, tuple) else [inputs], self.takes_ids, strict=False)
        batch = tuple(part if is_ids else part.float() for part, is_ids in given)
        return batch[0] if len(batch) == 1 else batch

    def forward(self, module: Callable[..., object], inputs: Inputs) -> Tensor:
        """Run a built network on a batch, and return float32 in the shape that the task reads."""
        return self.outputs_in(*self._returned(module, inputs))

    def _returned(self, module: Callable[..., object], inputs: Inputs) -> tuple[object, int]:
        """Return all that the network gives for a batch, and the number of records in it."""
        batch = self.taken(inputs)
        parts = batch if isinstance(batch, tuple) else (batch,)
        return module(batch) if self.takes_tuple else module(*parts), len(parts[0])

    def outputs_in(self, returned: object, count: int) -> Tensor:
        """Pick the outputs from what the network returned for that many records."""
        return as_outputs(returned, (count, *self.output_shape), self._has_classes)

    @property
    def _has_classes(self) -> bool:
        return self.task.reads in ("class", "mask")

    @cached_property
    def takes_channels_last(self) -> bool:
        """Whether images may lie in memory that way. A user's `view` often forbids it."""
        if len(self.input_shape) != 3 or self.takes_ids != (False,) or self.settings.kind == "mlp":
            return False
        if self.settings.kind in BUILT_IN:
            return True
        with suppress(Exception), seeded_globals(0):
            model, inputs = self.build(0).eval(), self.example(3)[0]
            assert isinstance(inputs, Tensor)
            outputs = self.forward(model, inputs.to(memory_format=torch.channels_last))
            is_same = torch.allclose(outputs, self.forward(model, inputs), rtol=1e-3, atol=1e-4)
            torch.autograd.backward(
                self.forward(model.train(), inputs.to(memory_format=torch.channels_last)).sum()
            )
            return is_same and any(isinstance(layer, nn.Conv2d) for layer in model.modules())
        return False

    def describe_inputs(self) -> str:
        """Describe the inputs, as in `float32 of shape 1 × 8 × 8, scaled to [0, 1]`."""
        return " and ".join(
            f"{'int64' if is_ids else 'float32'} of shape {' × '.join(map(str, part.shape[1:]))}"
            + (", scaled to [0, 1]" if part.dtype.kind == "u" else "")
            for part, is_ids in zip(separated(self.blanks[0]), self.takes_ids, strict=False)
        )

    def decode(self, ids: Array) -> str:
        """Return token ids as text, or as numbers where the model has no tokeniser."""
        if isinstance(self.network, TransformerNetwork):
            return self.network.pretrained.decode(ids)
        return " ".join(map(str, ids.ravel().tolist()))

    def input_faults(self) -> list[Fault]:
        """Return the fault of a network of ours that would ignore some of a record's inputs."""
        if self.settings.kind == "own" or len(separated(self.blanks[0])) == 1:
            return []
        cause = f"'{self.settings.name}' takes one input, and a record has several"
        remedy = "Name a model of your own that takes them all, or remove data.features"
        return [Fault("model.name", cause, remedy)]

    def warnings(self) -> list[str]:
        """Return what the user should know about how their model and its weights were read."""
        return [*self.notes, *self._unused_inputs()]

    @cached_property
    def rival_outputs(self) -> int:
        """How many of the tensors that the model returns could be its predictions."""
        parts = []
        if isinstance(self.network, OwnNetwork):
            # A model may reject made-up records; it has been tried on real ones.
            with suppress(Exception), seeded_globals(0), torch.no_grad():
                returned, count = self._returned(self.build(0), self.example(3)[0])
                parts = fitting_parts(returned, (count, *self.output_shape), self._has_classes)
        return len(parts)

    def _unused_inputs(self) -> list[str]:
        unused = separated(self.blanks[0])[len(self.takes_ids) :]
        if not unused:
            return []
        shapes = " and ".join(" × ".join(map(str, part.shape[1:])) or "1" for part in unused)
        return [
            f"The model takes {plural(len(self.takes_ids), 'input')}, so a record's further "
            f"inputs, of shape {shapes}, are unused. To audit a model that reads them, give its "
            "forward an argument with no default for each."
        ]

    def example(self, count: int) -> tuple[Inputs, Tensor]:
        """Return a batch of made-up inputs and targets: floats are random, and all else is zero."""
        features, targets = (blank.repeat(count, axis=0) for blank in self.blanks)
        for part in separated(features):
            if part.dtype.kind != "i":
                brightest = np.iinfo(part.dtype).max if part.dtype.kind == "u" else 1
                part[...] = brightest * np.random.default_rng(0).random(part.shape)
        return self.task.inputs(features), self.task.targets(targets)

    def check(self, features: Array, targets: Array | None = None) -> list[Fault]:
        """Return what goes wrong when the model answers and learns from these stored records."""
        faults: list[Fault] = []
        stored = self.blanks[1].repeat(len(features), axis=0) if targets is None else targets
        with (
            collect_into(faults),
            seeded_globals(0),
            _within_memory(),
            trial.explaining(self, len(features)),
        ):
            trial.try_batch(self, features, self.task.targets(stored))
        return faults

    def new_model(self) -> nn.Module:
        """Return the network with any lazy layers sized, before the spec's keys change it."""
        model = self.network()
        if _lazy_tensors(model):
            with trial.explaining(self, 2), torch.no_grad():
                self.forward(model.eval(), self.example(2)[0])
        for name in _lazy_tensors(model):
            cause = f"the lazy layer of '{name}' is never run, so it has no size"
            raise InputError.at("model.name", cause, "Remove it, or give it a size")
        return model

    def _output_tensors(self, model: nn.Module) -> set[str]:
        with trial.explaining(self, 2):
            layer = find_output_layer(model, self.example(2)[0], self.forward)
        return {name for name, _ in model.get_submodule(layer).named_parameters(layer)}

    def _frozen_tensors(self, model: nn.Module) -> frozenset[str]:
        names = adapt.matching_tensors(model, [p for p in self.settings.freeze if p != BACKBONE])
        if BACKBONE in self.settings.freeze:
            names |= set(adapt.tensor_names(model)) - self._output_tensors(model)
        return frozenset(names)

    def needs_no_file(self, model: nn.Module) -> set[str]:
        """Return the arrays that a file may lack: those of a base model under its adapters."""
        if not (isinstance(self.network, TransformerNetwork) and self.network.adapters):
            return set()
        parameters = model.named_parameters(remove_duplicate=False)
        return model.state_dict().keys() - {n for n, p in parameters if p.requires_grad}

    def _built_for(self, saved: SavedWeights | None) -> Self:
        """Return the factory with the adapters that the weights, or else the spec, call for."""
        if not isinstance(network := self.network, TransformerNetwork):
            return self
        adapters = Adapters.of(self.settings.lora, saved)
        if network.adapters and not (saved and has_adapters(saved)):
            adapters = network.adapters
        network = replace(network, adapters=adapters)
        if saved:
            network.require_base_of(saved.path, self.task.names)
        return replace(self, network=network)

    def _fitted(
        self, saved: SavedWeights, model: nn.Module, fresh: Collection[str] = ()
    ) -> dict[str, Tensor]:
        require_saved_scale(model, saved)
        return fit_weights(saved, model, fresh, self.needs_no_file(model))

    def _with_start(self, model: nn.Module, saved: SavedWeights | None) -> Self:
        state: Mapping[str, Tensor] = {}
        normalization = self.settings.normalize
        if saved:
            fresh = self._output_tensors(model) if self.settings.new_output_layer else set()
            state = self._fitted(saved, model, fresh)
        elif isinstance(self.network, TimmNetwork) and self.settings.downloads_weights:
            state, expected = self.network.download()
            normalization = normalization or expected
        start = {name: as_array(tensor) for name, tensor in state.items()}
        notes = tuple(saved.notes()) if saved else ()
        return replace(self, start=start, normalization=normalization, notes=notes)

    def _digest(self, model: nn.Module) -> str:
        arrays = dict(self.start)
        source = self.settings.name
        if isinstance(self.network, TimmNetwork):
            source += self.network.version + libraries_digest(["timm"])
        elif isinstance(self.network, TransformerNetwork):
            source = self.network.pretrained.version + libraries_digest(["transformers", "peft"])
            source += self.network.adapters.arguments if self.network.adapters else ""
        elif isinstance(self.network, OwnNetwork):
            source = self.network.code.fingerprint
            # The function may itself load weights or sizes from a file, which can change.
            built = {n: t for n, t in model.state_dict().items() if isinstance(t, Tensor)}
            arrays = {name: as_array(tensor) for name, tensor in built.items()} | arrays
        settings = self.settings.model_dump_json(exclude={"name", "weights"})
        inputs = self.input_shape, self.blanks[0].dtype, self.takes_ids, self.item_form
        described = (source, settings, self.normalization, inputs, self.task.fingerprint)
        digest = hashlib.sha256(repr(described).encode())
        for name, array in sorted(arrays.items()):
            digest.update(f"{name}{array.shape}".encode() + array.tobytes())
        return digest.hexdigest()


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = "Use narrower layers, or a machine with more memory"
        raise InputError.at("model", "the network does not fit in memory", remedy) from None


def _lazy_tensors(model: nn.Module) -> list[str]:
    state = model.state_dict(keep_vars=True)
    return [name for name, tensor in state.items() if nn.parameter.is_lazy(tensor)]


def _normalization_faults(by: Normalization | None, shape: tuple[int, ...]) -> Iterator[Fault]:
    what = "channel" if len(shape) == 3 else "feature"
    for key, values in by or ():
        if len(values) not in (1, shape[0]):
            yield Fault(
                f"model.normalize.{key}",
                f"it has {len(values)} numbers, and a record has {shape[0]} {what}(s)",
                f"Give one number, or one for each {what}",
            )


def as_array(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
