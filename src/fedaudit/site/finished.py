"""A finished model as a source: its weights, its members and its non-members, and no rounds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.attack import Attack, QueryAttack, RoundAttack, fitting
from fedaudit.attacks.membership.quantile import Quantile
from fedaudit.attacks.membership.update_reading import UpdateReading
from fedaudit.audit.run import arm_result, provenance_of
from fedaudit.data.dataset import Dataset
from fedaudit.data.store import digest_of
from fedaudit.data.twins import twin_warning
from fedaudit.federation.guarantee import NoGuarantee
from fedaudit.federation.network import Network
from fedaudit.federation.own_loop import load_loop, try_loop
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.topology import Topology
from fedaudit.federation.view import FederationProtocol
from fedaudit.jobs.job import Job, Outputs
from fedaudit.jobs.runner import Runner
from fedaudit.models.factory import ModelFactory
from fedaudit.models.weights_file import fit_weights, read_weights
from fedaudit.questions.game import CoverageGap, Judgement
from fedaudit.questions.membership.controls import PositiveControl
from fedaudit.questions.membership.findings import Scored
from fedaudit.questions.membership.game import MembershipGame, attacks_of, class_column
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import AuditResult
from fedaudit.questions.utility import utility_fields
from fedaudit.site.approximation import with_margin
from fedaudit.site.federations import LocalFederations, held_by, local_candidates, sized_for
from fedaudit.site.records import load_site_records
from fedaudit.site.site import task_and_model
from fedaudit.site.spec import SiteSpec
from fedaudit.site.split import SplitCheck
from fedaudit.sources.federations import Role
from fedaudit.sources.jobs import FederationJob
from fedaudit.sources.positions import AttackAssignment
from fedaudit.sources.recipe import Recipe
from fedaudit.support.arrays import Array, Bools, Floats, Ints
from fedaudit.support.paths import without_folders
from fedaudit.support.seeding import stream
from fedaudit.support.usercode import blaming_user_code

ON_TRUST = (
    "With no recording, the audit takes on trust that the listed records were trained on, that the "
    "others were not, and that they are prepared as in training."
)
_ONLY_THE_MODEL = (
    "Only the finished model was attacked. Participants and the server saw every round, and may "
    "have learnt far more: record the run to audit them."
)
_NO_EXPECTATION = (
    "A model that is fed wrongly seems to leak nothing. Set policy.min_utility to what you know "
    "this model reaches, so that the audit can tell."
)
_NO_REFERENCES = (
    "Without reference models the audit can show a leak, but not rule one out. Describe the "
    "training in [federation], so that it can train some."
)
_TWINS = (
    "Many non-members have a near twin among the members, which hides a leak. Hold out whole "
    "patients, and name them in data.group."
)


@dataclass(frozen=True, eq=False)
class FinishedModel:
    spec: SiteSpec
    recipe: Recipe
    """How references are trained. Its model starts where the finished one did, if that is known."""
    weights: Array
    notes: Sequence[str]

    @classmethod
    def open(cls, path: Path, spec: SiteSpec, store: Path) -> Self:
        train = spec.federation.train
        loop = None if train is None else load_loop(train, spec.base)
        saved = read_weights(path)
        if spec.model.weights and _is_same(saved, spec.base / spec.model.weights):
            spec = spec.model_copy(
                update={"model": spec.model.model_copy(update={"weights": None})}
            )
        dataset, factory = task_and_model(spec, load_site_records(spec, None, store))
        network = Network(factory, 0)
        module = network.load(network.initial)
        state = fit_weights(saved, module, optional=factory.needs_no_file(module))
        factory = _with_frozen(factory, state, network)
        weights = network.layout.pack(network.layout.views(network.initial) | state).numpy()
        notes = try_loop(loop, factory, Records.of(dataset, dataset.train)) if loop else []
        whole = {"topology": "server", "secure_aggregation": False, "local_layers": []}
        federation = spec.federation.model_copy(update=whole | {"client_fraction": 1.0})
        return cls(spec, Recipe(dataset, factory, federation, (), (), loop), weights, notes)

    @property
    def dataset(self) -> Dataset:
        return self.recipe.dataset

    @property
    def has_known_start(self) -> bool:
        layout = Network(self.recipe.model, 0).layout
        model = self.recipe.model
        is_pretrained = model.settings.kind == "hf" and not model.settings.lora
        return is_pretrained or bool(layout.by_name.keys() & model.start.keys())


def _is_same(saved: dict[str, Tensor], path: Path) -> bool:
    other = read_weights(path.expanduser()) if path.expanduser().is_file() else {}
    return saved.keys() == other.keys() and all(saved[name].equal(other[name]) for name in saved)


def _with_frozen(factory: ModelFactory, state: dict[str, Tensor], network: Network) -> ModelFactory:
    """Frozen arrays are no part of a model's vector, so they have to come with the network."""
    frozen = {name: a.numpy() for name, a in state.items() if name not in network.layout.by_name}
    fingerprint = digest_of(factory.fingerprint, *frozen.values())
    return replace(factory, start={**factory.start, **frozen}, fingerprint=fingerprint)


@dataclass(frozen=True, eq=False, kw_only=True)
class FinishedJob(FederationJob):
    """The whole training as one round, of which only the two ends are known."""

    weights: Array

    def play(self, network: Network, show: Callable[[Round], None]) -> Tensor:
        final = torch.tensor(self.weights, device=network.device)[None]
        show(Round(1, Topology("server", 1), network.initial[None], final, (), final[:0], (), 1))
        return final

    @property
    def trained_share(self) -> float:
        return 0.0

    def protocol(self, query_defenses: tuple[object, ...] = ()) -> FederationProtocol:
        as_one_round = {"rounds": 1, "aggregator": "fedavg"}
        return FederationProtocol(self.recipe.federation.model_copy(update=as_one_round), 1)

    def judged(self, heard: Ints) -> Bools:
        return np.ones(len(self.mask), dtype=np.bool_)


@dataclass(frozen=True, eq=False)
class FinishedFederations(LocalFederations):
    weights: Array = field(kw_only=True)

    def job(self, role: Role, index: int) -> FederationJob:
        members = np.isin(self.candidate_set.rows, self.recipe.dataset.train)
        watching = tuple(own for own in self.assignments if isinstance(own.attack, RoundAttack))
        given = self.recipe, self.candidate_set, members, self.seed, watching
        return FinishedJob(*given, weights=self.weights)


class FinishedMembershipGame(MembershipGame):
    """Whoever has the model counts as an outsider."""

    holds_weights = "outsider"

    def __init__(self, model: FinishedModel) -> None:
        self._model, spec, recipe = model, model.spec, model.recipe
        self.settings, dataset, task = spec.attacking, model.dataset, recipe.model.task
        offered = attacks_of(self.settings, spec.base, task)
        wanted = (*(a for a in offered if self._can_run(a)), Quantile())
        running = tuple(a for a in fitting(wanted, recipe.model) if not self.why_skipped(a))
        clients, count = spec.federation.clients or 1, self.settings.reference_models
        shared = local_candidates(dataset, clients, self.settings.candidates, spec.seed)
        real, asking = held_by(shared, 0), tuple(a for a in running if isinstance(a, QueryAttack))
        self._local = LocalFederations(
            sized_for(recipe, shared), shared, spec.seed, 0, count, asking, (), count > 0
        )
        target = FinishedFederations(
            sized_for(recipe, real), real, spec.seed, 1, 0, running, weights=model.weights
        )
        pool = replace(dataset, train=np.concatenate([dataset.train, dataset.test]))
        positive = PositiveControl(pool, task, "server", spec.seed)
        column = class_column(spec.data, task)
        super().__init__(target, wanted, self.settings, positive, (), self._local, column)
        self._split = SplitCheck(self._local)

    def _can_run(self, attack: Attack) -> bool:
        reads_step = isinstance(attack, UpdateReading) and attack.needs != "updates"
        return isinstance(attack, QueryAttack) or (reads_step and self._model.has_known_start)

    def jobs(self) -> Sequence[Job]:
        return [*super().jobs(), *self._split.jobs]

    def credited(self, assignment: AttackAssignment) -> AttackAssignment:
        return replace(assignment, observer="outsider")

    def judge(self, outputs: Outputs) -> Judgement:
        judgement, policy = super().judge(outputs), self._model.spec.policy
        judgement.gaps += [CoverageGap("membership", "outsider", why) for why in self._gaps()]
        if self._split.judge(judgement, self.truth(outputs), outputs) and policy:
            judgement.gaps += with_margin(judgement.gated, policy)
        judgement.warnings += [ON_TRUST, _ONLY_THE_MODEL, *self._model.notes]
        return judgement

    def exposure_without_references(self, runner: Runner) -> Floats:
        """How far each record stands out to the `quantile` attack."""
        own, job = next(pair for pair in self.scores if isinstance(pair[0].attack, Quantile))
        outputs = runner.run([job, self.scores[0][1]])
        truth = self.truth(outputs)
        scores: Floats = Scored.of(own, outputs[job], truth, slice(1)).scores[0]
        return np.maximum(np.nan_to_num(scores), 0)

    def _gaps(self) -> Iterator[str]:
        spec = self._model.spec
        if spec.policy and spec.policy.min_utility is None:
            yield _NO_EXPECTATION
        if spec.policy and not self.settings.reference_models:
            yield _NO_REFERENCES
        for name, question in QUESTIONS.items():
            is_limited = spec.policy and spec.table(question.settings) and spec.policy.limits(name)
            if name != "membership" and is_limited:
                yield (
                    f"The policy limits {name}, which a finished model cannot be tested for. "
                    f"Remove [{name}] and its limits, or record the run."
                )
        if twin_warning(self._model.dataset, stream(spec.seed, "twins")):
            yield _TWINS


def audit_model(
    model: FinishedModel, game: FinishedMembershipGame, runner: Runner, device: str = "cpu"
) -> AuditResult:
    """Membership in a finished model. `game` is made from the same model."""
    spec, dataset = model.spec, model.dataset
    outputs = runner.run(game.jobs())
    with blaming_user_code():
        judgement, network = game.judge(outputs), Network(model.recipe.model, 0, device)
        held_out, weights = Records.of(dataset, dataset.test), torch.tensor(model.weights)
        outcomes = network.measure(network.task.outcomes, weights.to(device), held_out)
    # Every observer has the finished model, so the limits hold for it whomever the policy names.
    policy = spec.policy and spec.policy.model_copy(update={"observers": ["outsider"]})
    arm = arm_result(
        judgement,
        policy,
        [("membership", "outsider")],
        1,
        NoGuarantee("A model's weights do not show how it was trained."),
        dataset,
        defense="none",
        decides=True,
        **utility_fields(network.task, outcomes[None], held_out.groups),
    )
    result = AuditResult(
        source="model",
        verdict=arm.verdict,
        reasons=arm.reasons,
        policy=policy.model_dump(mode="json") if policy else None,
        group_name=spec.data.group,
        warnings=list(dataset.warnings),
        arms=[arm],
        provenance=provenance_of(spec, dataset, device),
    )
    return without_folders(result, spec, spec.base)
