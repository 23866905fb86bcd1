"""Private training as a simulated client does it, with seeded draws and no ledger."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.training import ClientFit, LocalTraining, Trainer
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import BUILT_IN
from fedaudit.privacy.gradients.clipper import Clipper
from fedaudit.privacy.gradients.model_check import layer_faults
from fedaudit.privacy.gradients.passes import Batch
from fedaudit.privacy.local_round import train_round
from fedaudit.privacy.objective import (
    TaskLoss,
    as_batch,
    content_keys,
    is_built_in,
    objective_of,
    records_loader,
)
from fedaudit.privacy.plan import ClippedUnit, SitePlan, step_faults
from fedaudit.privacy.randomness import SeededRandomness
from fedaudit.privacy.stacked import Member, can_stack, train_stacked
from fedaudit.privacy.units import UnitIndex
from fedaudit.support.arrays import Ints
from fedaudit.support.errors import Fault, collect_into, raise_faults
from fedaudit.tasks.task import Task

_CLIPPERS: WeakKeyDictionary[Network, Clipper] = WeakKeyDictionary()
_FAULTS: WeakKeyDictionary[ModelFactory, list[Fault]] = WeakKeyDictionary()
_COPIES: WeakKeyDictionary[Records, UnitIndex] = WeakKeyDictionary()


@dataclass(frozen=True)
class SimulatedTrainer(Trainer):
    """Runs the round that `PrivateTrainer` runs at a site."""

    plans: tuple[SitePlan, ...]
    """One for each client."""
    unit: ClippedUnit

    def train(self, network: Network, training: LocalTraining, fits: Sequence[ClientFit]) -> Tensor:
        if self.plans[0].honest_sites > 1:  # Another defence may have changed the training.
            raise_faults(step_faults(training))
        members = [Member(fit, self.plans[fit.client], self.units_of(fit.records)) for fit in fits]
        if _is_ours(network.factory) and can_stack(network, training, members):
            return train_stacked(network, training, members)
        return super().train(network, training, fits)

    def __call__(self, network: Network, training: LocalTraining, fit: ClientFit) -> Tensor:
        plan, factory = self.plans[fit.client], network.factory
        module, task = network.load(fit.start).train(), training.task_of(network, fit.records)
        if network not in _CLIPPERS:
            _CLIPPERS[network] = _clipper(factory, module, task, network.device)
        clipper = _CLIPPERS[network]
        vars(clipper.objective)["loss"] = TaskLoss(task)
        draws = SeededRandomness(fit.seed, network.device)
        read = records_loader(
            factory, fit.records, network.device, training.augment, draws.augmenting
        )

        def arranged(positions: Ints) -> list[Batch]:
            return [as_batch(network.arranged(own[0]), own[-1]) for own in read(positions)]

        load = arranged if _is_ours(factory) else read
        with draws.layers():
            train_round(clipper, load, self.units_of(fit.records), plan, training, draws)
        return network.read()

    def units_of(self, records: Records) -> UnitIndex:
        """Return the groups, or without any the sets of equal records."""
        if records.groups is not None:
            is_grouped = self.unit == "group"
            return UnitIndex.of(records.groups.tolist() if is_grouped else range(len(records)))
        if records not in _COPIES:
            _COPIES[records] = UnitIndex.of(content_keys(records))
        return _COPIES[records]


def model_faults(factory: ModelFactory) -> list[Fault]:
    """Return the reasons why the spec's model and task cannot be trained privately."""
    if factory not in _FAULTS:
        _FAULTS[factory] = task_faults(factory.task) or _module_faults(factory)
    return list(_FAULTS[factory])


def task_faults(task: Task) -> list[Fault]:
    if task.has_record_losses:
        return []
    cause = f"the loss of the task '{task.name}' belongs to a batch, and not to a record"
    return [Fault("task.name", cause, "Define record_losses in the task, or use local-dp")]


def _module_faults(factory: ModelFactory) -> list[Fault]:
    module = factory.build(0)
    faults = layer_faults(module, is_built_in=factory.settings.kind in BUILT_IN)
    if not faults:
        with collect_into(faults):
            _clipper(factory, module, factory.task, torch.device("cpu"))
    return faults


def _is_ours(factory: ModelFactory) -> bool:
    return factory.settings.kind in BUILT_IN and is_built_in(factory.task)


def _clipper(factory: ModelFactory, module: nn.Module, task: Task, device: torch.device) -> Clipper:
    objective = objective_of(factory, module, TaskLoss(task))
    if _is_ours(factory) and (clipper := Clipper.for_built_in(objective)):
        return clipper
    inputs, targets = factory.example(1)
    template = as_batch(factory.taken(inputs), targets)
    return Clipper.by_trial(objective, tuple(part.to(device) for part in template))
