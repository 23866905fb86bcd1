"""Private training for a real site, paid for in its ledger."""

import copy
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel

from fedaudit.federation.client_dataset import ClientDataset
from fedaudit.federation.guarantee import Guarantee
from fedaudit.federation.loop_probes import CallWatcher
from fedaudit.federation.own_loop import AUDITED_ROUND
from fedaudit.federation.plain import trainable
from fedaudit.federation.training import LocalTraining
from fedaudit.privacy.bad_records import ForgivingClipper
from fedaudit.privacy.gradients.clipper import Clipper, Loader
from fedaudit.privacy.gradients.model_check import layer_faults
from fedaudit.privacy.ledger import DEFAULT_RUN, Ledger, RoundCost
from fedaudit.privacy.local_round import train_round
from fedaudit.privacy.objective import (
    Loss,
    Objective,
    TaskLoss,
    content_keys,
    objective_of,
    records_loader,
)
from fedaudit.privacy.plan import ClippedUnit, SitePlan
from fedaudit.privacy.randomness import Randomness, SecretRandomness
from fedaudit.privacy.simulated import task_faults
from fedaudit.privacy.site_data import (
    ItemReader,
    OwnLoss,
    group_keys,
    require_indexable,
    returned_loss,
    task_loss,
    unwrapped,
)
from fedaudit.privacy.site_spec import TrainerSpec
from fedaudit.privacy.units import UnitIndex
from fedaudit.support.errors import InputError, raise_faults

_LOG = logging.getLogger("fedaudit")
_FIRST = np.zeros(1, dtype=np.int64)


class PrivateTrainer:
    """Trains a site's model by DP-SGD, one round at a time, within the site's budget.

    It runs the code that an audit simulates for `dp-sgd`, with secret batches and noise. All its
    state is in the ledger, so it may be made anew for each round.

    Args:
        spec: The path of a spec, or its tables as a dict. It needs `[federation]` and a `dp-sgd`
            among its `[[defenses]]`.
        ledger: The site's ledger, which is made if it is missing. By default, `site.ledger`.
        budget: The most ε that all the ledger's runs may spend. By default, the one last given.
        run: The name that tells this run from the ledger's others.
        loss: The default for `train`.

    Raises:
        InputError: If the spec is wrong, or the ledger is damaged or is another site's.
    """

    def __init__(
        self,
        spec: str | PathLike[str] | Mapping[str, Any],
        ledger: str | PathLike[str] | None = None,
        *,
        budget: float | None = None,
        run: str = DEFAULT_RUN,
        loss: Loss | None = None,
    ) -> None:
        self._spec, self._run, self._loss = TrainerSpec.read(spec), str(run), loss
        if not (path := ledger or self._spec.ledger):
            cause = "none is named, and every round has to be paid for in one"
            raise InputError.at("ledger", cause, 'Pass ledger="site.ledger", or set site.ledger')
        self._ledger = Ledger(path, site=self._spec.site, budget=budget)

    @property
    def spent(self) -> Guarantee:
        """The guarantee over everything in the ledger, with its `epsilon` and `delta`."""
        return self._ledger.spent

    def train(
        self, model: nn.Module, dataset: Any, groups: Any = None, *, loss: Loss | None = None
    ) -> int:
        """Train the model in place for one round, on the device that it is on.

        The model changes only once the ledger has the round on disk. Its buffers never change.
        A record that cannot be trained on is an error in a run's first round. Later, its unit adds
        nothing, and only the site's log says so.

        Args:
            model: The model as the server sent it.
            dataset: A PyTorch `Dataset` whose items are (input, target), have further inputs
                before the target, or are dicts with the target under "label" or "labels".
            groups: Each record's patient, or other group, in the dataset's order. Without them,
                a record and its exact copies are the unit.
            loss: A function of (outputs, targets), which is called on one record at a time. By
                default, the loss of the spec's task.

        Returns:
            The weight to send with the update. The true number of records is not protected.

        Raises:
            BudgetSpent: If the round would pass the budget, or the run's planned `rounds`.
            InputError: If the model cannot be trained privately, or the ledger cannot be written.
        """
        working = _working_copy(model)
        require_indexable(dataset := unwrapped(dataset))
        known = dataset.records.groups if isinstance(dataset, ClientDataset) else None
        groups = known if groups is None else groups
        unit = self._unit(groups is not None)
        keys: Sequence[Hashable] | None = None
        if groups is not None:
            keys = group_keys(groups, len(dataset)) if unit == "group" else range(len(dataset))
            if unit == "group" and known is not None:
                _require_whole(known.tolist(), keys)
        plan, cost = self._planned(unit, len(dataset) if keys is None else len(set(keys)))
        self._ledger.require(cost, self._run)

        fitted = dataset.fitted_on_training if isinstance(dataset, ClientDataset) else ()
        if fitted:
            _LOG.warning("The ε of this round cannot be proven. %s", " ".join(fitted))

        number = AUDITED_ROUND.get() or self._ledger.rounds_paid(self._run) + 1
        training = LocalTraining.of(self._spec.federation).in_round(number)
        device = trainable(working)[0].device
        draws = SecretRandomness(device)
        with draws.layers(), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            loss = self._loss if loss is None else loss
            clipper, load, by_content = self._prepared(working, dataset, loss, training, draws)
            units = UnitIndex.of(by_content() if keys is None else keys)
            clipper = ForgivingClipper(clipper, has_begun=number > 1)
            train_round(clipper, load, units, plan, training, draws)
        seen: dict[str, Any] = {"units_held": len(units), "encoding_is_fitted": bool(fitted)}
        if self._spec.privacy.shared_noise:
            seen["noise_in_sum"] = training.learning_rate * plan.gradient_noise * plan.size
        self._pay_and_hand_over(cost.model_copy(update=seen), model, working)
        return plan.size

    def _unit(self, has_groups: bool) -> ClippedUnit:
        unit = self._spec.privacy.clipped_unit(has_groups or self._spec.names_groups)
        if unit == "group" and not has_groups:
            cause = "the spec protects whole groups, and nothing says which records form one"
            raise InputError.at("groups", cause, "Pass groups=, with an id for each record")
        return unit

    def _planned(self, unit: ClippedUnit, counted: int) -> tuple[SitePlan, RoundCost]:
        """Return the round's plan and cost, for the size that the run began with."""
        federation, privacy = self._spec.federation, self._spec.privacy
        is_counted = privacy.stated_size(federation) is None
        if first := self._ledger.planned(self._run):
            counted = first.planned_size
        elif is_counted and not counted:
            raise InputError.at("dataset", "it has no records", "Pass the site's training records")
        plan = privacy.plan(federation, federation.clients, counted)
        return plan, RoundCost(
            unit=unit,
            rounds=federation.rounds,
            steps=plan.steps,
            rate=plan.rate,
            noise_multiplier=plan.noise_multiplier,
            delta=privacy.delta,
            clip_norm=plan.clip_norm,
            planned_size=plan.size,
            size_is_counted=is_counted,
            weight=plan.size,
            honest_sites=plan.honest_sites,
            sites_in_sum=plan.fewest_sites,
        )

    def _prepared(
        self,
        model: nn.Module,
        dataset: Any,
        loss: Loss | None,
        training: LocalTraining,
        draws: Randomness,
    ) -> tuple[Clipper, Loader, Callable[[], Sequence[Hashable]]]:
        """Return the model's clipper, the dataset's loader, and a way to tell equal records."""
        own = None if loss is None else OwnLoss(loss)
        if not len(dataset):  # The round still has to release its noise.
            return Clipper(model, None), lambda _: [], list
        if isinstance(dataset, ClientDataset):
            factory, records = dataset.factory, dataset.records
            raise_faults([] if own else task_faults(factory.task))
            task = factory.task.weighted(training.class_weights, records.targets)
            task = task.smoothed(training.label_smoothing)
            objective = objective_of(factory, model, own or TaskLoss(task))
            device = trainable(model)[0].device
            load = records_loader(factory, records, device, training.augment, draws.augmenting)
            return Clipper.by_trial(objective, load(_FIRST)[0]), load, lambda: content_keys(records)
        reader = ItemReader(dataset, model)
        with_labels = reader.has_own_loss and own is None
        chosen = returned_loss if with_labels else own or task_loss(self._spec, training)
        objective = Objective(model, reader.runner(with_labels=with_labels), chosen)
        load = reader.loader(training, self._spec.task.name == "segmentation", draws.augmenting)
        return Clipper.by_trial(objective, load(_FIRST)[0]), load, reader.content_keys

    @torch.no_grad()
    def _pay_and_hand_over(self, cost: RoundCost, model: nn.Module, working: nn.Module) -> None:
        trained: dict[Tensor, Tensor] = dict(zip(trainable(model), trainable(working), strict=True))
        arrays = {n: t for n, t in model.state_dict(keep_vars=True).items() if torch.is_tensor(t)}
        before = {name: array.detach() for name, array in arrays.items()}
        after = {name: trained.get(array, array).detach() for name, array in arrays.items()}
        self._ledger.pay(cost, before, after, self._run)
        for parameter, values in trained.items():
            parameter.copy_(values)


def _require_whole(known: Sequence[int], keys: Sequence[Hashable]) -> None:
    if len(set(zip(known, keys, strict=True))) > len(set(known)):
        cause = "they split a group of the dataset, so its ε would not hold"
        raise InputError.at("groups", cause, "Pass the groups that came with it, in its order")


def _working_copy(model: nn.Module) -> nn.Module:
    """Return a copy in training mode that shares the frozen weights, if it can train privately."""
    if not isinstance(model, nn.Module):
        raise InputError.at("model", f"it is a {type(model).__name__}", "Pass a torch.nn.Module")
    if not trainable(model):
        raise InputError.at("model", "none of its weights can train", "Unfreeze some")
    while isinstance(model, nn.DataParallel | DistributedDataParallel) or _is_compiled(model):
        model = next(model.children())
    shared: dict[int, Tensor] = {id(p): p for p in model.parameters() if not p.requires_grad}
    # What an earlier pass left in an attribute is part of its graph, and cannot be copied.
    kept = (value for layer in model.modules() for value in vars(layer).values())
    shared |= {id(t): t.detach() for t in kept if isinstance(t, Tensor) and not t.is_leaf}
    try:
        working = copy.deepcopy(model, shared).train()
    except (TypeError, RuntimeError) as error:
        cause = f"it cannot be copied, and a round trains a copy until it is paid for: {error}"
        raise InputError.at("model", cause, "Keep files and locks outside the model") from None
    for layer, copied in zip(model.modules(), working.modules(), strict=True):
        is_set_apart = model.training or not trainable(layer)
        if isinstance(layer, _NormBase) and not layer.training and is_set_apart:
            copied.eval()
    raise_faults(layer_faults(working))
    CallWatcher.remove_from(working)
    return working


def _is_compiled(model: nn.Module) -> bool:
    return "_orig_mod" in model._modules
