"""The membership game of one simulated arm."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedaudit.attacks.attack import fitting
from fedaudit.attacks.membership.registry import ATTACKS
from fedaudit.data.copies import has_copies
from fedaudit.data.naming import listing, plural
from fedaudit.federation.records import Records
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import CoverageGap, Judgement
from fedaudit.questions.membership.controls import PositiveControl, ranks_members_higher
from fedaudit.questions.membership.findings import Scored, Truth
from fedaudit.questions.membership.game import MembershipGame, attacks_of, class_column
from fedaudit.questions.membership.settings import FEWEST_UNITS, MembershipSettings
from fedaudit.sources.candidates import CandidateSet
from fedaudit.sources.federations import Federations
from fedaudit.sources.positions import AttackAssignment
from fedaudit.stats.ranking import Ranking
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import Estimate
from fedaudit.support.seeding import stream

PAPER_ATTACKS = ("shadow-classifier", "confidence", "entropy", "modified-entropy")
"""Those of the AugMixCloak paper, whose attacker does not know of the defence."""
_FULL_CALIBRATION = 8
_MOST_COMPARED = 4000
_STARTING_MODEL = (
    "model.weights is only where the simulated training starts. To audit a finished model, run "
    "`fedaudit model WEIGHTS SPEC`."
)
_FINISHED_MODEL = (
    "The starting weights already fit the training records better than the test records, so those "
    f"that a coin leaves out are members all the same. {_STARTING_MODEL}"
)


def federations_of(arm: Arm) -> Federations:
    """The arm's federations. Without the membership question, every record is trained on."""
    spec, settings = arm.spec, arm.spec.table(MembershipSettings)
    count = 0 if settings is None else settings.candidates
    candidate_set = CandidateSet.draw(
        arm.dataset, arm.partition, count, stream(spec.seed, "candidates")
    )
    if (planted := arm.dataset.planted) is not None:
        clients = len(candidate_set.always)
        shares = (planted[planted % clients == client] for client in range(clients))
        always = tuple(map(np.append, candidate_set.always, shares))
        candidate_set = replace(candidate_set, always=always)
    plain = Federations(
        arm.recipe, candidate_set, spec.seed, spec.repeats, 0, (), arm.query_defenses
    )
    if settings is None:
        return plain
    suited = attacks_of(settings, spec.base, arm.model.task)
    running = (
        a
        for a in suited
        if a.name not in settings.skip and a.min_references <= settings.reference_models
    )
    attacks = fitting(running, arm.model)
    _require_candidates(arm, settings, candidate_set)
    return replace(
        plain, reference_count=settings.reference_models, attacks=attacks, has_decoy=True
    )


class SimulatedMembershipGame(MembershipGame):
    def __init__(self, arm: Arm, settings: MembershipSettings) -> None:
        spec, own = arm.spec, federations_of(arm)
        task, topology = arm.model.task, spec.federation.topology
        positive = PositiveControl(arm.dataset, task, topology, spec.seed, settings.skip)
        attacks = attacks_of(settings, spec.base, task)
        column = class_column(spec.data, task)
        super().__init__(own, attacks, settings, positive, arm.partition.names, None, column)
        self._arm, self._starts_trained = arm, _starts_trained(arm)
        self._unit = "record" if arm.dataset.groups is None else "group"
        undefended = replace(own, recipe=replace(own.recipe, defenses=()), query_defenses=())
        self._unaware = {
            assignment: own.score_job(assignment, undefended)
            for assignment, _ in self.scores
            if arm.defenses and assignment.attack.name in PAPER_ATTACKS
        }
        if own.query_defenses:
            # Whoever holds the weights runs the outsider's attacks on them, undefended.
            bare = replace(own, query_defenses=())
            self.scores += [
                (replace(assignment, observer="participant"), bare.score_job(assignment))
                for assignment in bare.assignments
                if assignment.observer == "outsider" and not self.why_skipped(assignment.attack)
            ]

    def jobs(self) -> Sequence[Job]:
        return [*super().jobs(), *self._unaware.values()]

    def judge_attacks(self, outputs: Outputs, truth: Truth) -> Judgement:
        judgement = super().judge_attacks(outputs, truth)
        for reason in (*_unjudged(truth), *[_FINISHED_MODEL] * self._starts_trained):
            judgement.warnings.append(reason)
            judgement.gaps.append(CoverageGap("membership", "outsider", reason))
        return judgement

    def more_metrics(
        self, assignment: AttackAssignment, outputs: Outputs, truth: Truth
    ) -> Mapping[str, Estimate]:
        if (job := self._unaware.get(assignment)) is None:
            return {}
        scored = Scored.of(assignment, outputs[job], truth, slice(len(truth.mask)))
        return {"f1_unaware": scored.f1(truth)}

    def summary(self) -> Sequence[str]:
        federations = self.federations
        overall, smallest = federations.candidate_set.unit_count, self._smallest_client()
        task, protocol = self._arm.model.task, federations.protocol
        unsuited = [
            attack.name
            for attack in ATTACKS
            if attack.needs_classes and not task.has_classes and attack.observer_in(protocol)
        ]
        return [
            f"Membership: {plural(overall, self._unit)} tossed in or out, "
            f"{plural(len(federations.assignments), 'attack')}, "
            f"{plural(federations.reference_count, 'reference federation')}. "
            f"An AUC near 0.5 will be known to ±{_margin(overall):.3f} overall, "
            f"and to ±{_margin(smallest):.3f} for the smallest client.",
            *[f"{listing(unsuited)} read classes, which {task.name} has not, and are left out."]
            * bool(unsuited),
            *self.unfit,
        ]

    def warnings(self) -> Sequence[str]:
        warnings, references = [], self.federations.reference_count
        if references < _FULL_CALIBRATION:
            warnings.append(
                f"With {plural(references, 'reference federation')}, the calibrated membership "
                "attacks are weaker than a patient attacker's, and understate the leak."
            )
        if self._arm.spec.model.weights and not self._arm.spec.model.new_output_layer:
            warnings.append(_FINISHED_MODEL if self._starts_trained else _STARTING_MODEL)
        if has_copies(self._arm.dataset):
            warnings.append(
                "Some records are exactly equal. Each set of them is in or out together, and "
                "counts as one, since leaving out a copy hides nothing."
            )
        limits, units = self._arm.limits("membership"), f"{self._unit}s"
        smallest, overall = self._smallest_client(), self.federations.candidate_set.unit_count
        if 0.5 + _margin(smallest) > limits.get("auc", 1):
            warnings.append(
                f"The smallest client has too few {units} among the candidates ({smallest:,}) for "
                f"its AUC to be shown within {limits['auc']:g}, so membership cannot pass."
            )
        highest = _at_chance(overall).tpr_at(0.01).high
        if (1 if highest is None else highest) > limits.get("tpr_at_1pct_fpr", 1):
            warnings.append(
                f"{overall:,} {units} are too few for the TPR at 1% FPR to be shown within "
                f"{limits['tpr_at_1pct_fpr']:g}, so membership is unlikely to pass."
            )
        return warnings

    def _smallest_client(self) -> int:
        candidates = self.federations.candidate_set
        counts = np.bincount(np.unique([candidates.holders, candidates.units], axis=1)[0])
        return int(counts[counts > 0].min())


def _starts_trained(arm: Arm) -> bool:
    if not arm.spec.model.weights:
        return False
    dataset, network = arm.dataset, arm.recipe.network(0, "cpu")
    rng = stream(0, "starting weights")
    sides = [rng.permutation(side)[:_MOST_COMPARED] for side in (dataset.train, dataset.test)]
    records = Records.of(dataset, np.concatenate(sides))
    signal = network.measure(network.task.signal, network.initial, records)[:, 0]
    members = np.arange(len(records)) < len(sides[0])
    return ranks_members_higher(signal, records.labels, members, dataset.units[records.rows])


def _at_chance(units: int) -> Ranking:
    scores = np.arange(max(units, 2))
    return Ranking(scores, scores % 2 == 0)


def _margin(units: int) -> float:
    auc = _at_chance(units).auc()
    return ((auc.high or 1.0) - (auc.low or 0.0)) / 2


def _unjudged(truth: Truth) -> Iterator[str]:
    names = np.array(truth.client_names)
    holding, judged = set(truth.holders), set(truth.holders[truth.judged.any(axis=0)])
    if bare := sorted(set(range(len(names))) - holding):
        yield (
            f"No candidate belongs to {listing(names[bare].tolist())}, whose risk is thus unknown. "
            "Raise membership.candidates."
        )
    if unheard := sorted(holding - judged):
        yield (
            f"No round sampled {listing(names[unheard].tolist())}, whose risk is thus unknown. "
            "Raise federation.rounds or client_fraction, or try another seed."
        )


def _require_candidates(
    arm: Arm, settings: MembershipSettings, candidate_set: CandidateSet
) -> None:
    held = sum(arm.recipe.client_sizes)
    if settings.candidates is not None and settings.candidates > held:
        raise InputError.at(
            "membership.candidates",
            f"it is {settings.candidates:,}, and the clients hold {plural(held, 'record')}",
            "Lower it or remove it, or give the clients more records",
        )
    if candidate_set.unit_count < FEWEST_UNITS:
        unit = "record" if arm.dataset.groups is None else "group"
        raise InputError.at(
            "membership.candidates",
            f"{plural(candidate_set.unit_count, unit)} are too few to toss coins for",
            f"Use at least {FEWEST_UNITS}: raise it, give the clients more, or audit more data",
        )
