"""Tests of the attacks themselves, and when it means little that they rebuilt nothing."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedaudit.attacks.layer_inputs import layers_of
from fedaudit.attacks.reconstruction.view import ReconstructionAttack
from fedaudit.data.naming import listing
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.local_layers import local_names
from fedaudit.federation.network import Network
from fedaudit.federation.training import LocalTraining
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.game import Flag, Judgement
from fedaudit.questions.membership.blind_spots import blind_spots
from fedaudit.questions.reconstruction.findings import Attacked
from fedaudit.questions.reconstruction.jobs import AttackJob, RehearsalJob
from fedaudit.questions.reconstruction.made_updates import DecoyUpdate, Rehearsal, RehearsalKind
from fedaudit.questions.reconstruction.updates import Attacker, SentUpdates
from fedaudit.questions.results import Control
from fedaudit.sources.recipe import Recipe
from fedaudit.support.estimate import corrected

_QUESTION = "reconstruction"
_FALSE_ALARM = 0.01
_LEAST_ROWS = 4
_ON_HIDDEN_STATES = re.compile(r"(^|\.)(weight_hh\w*|weight_ih_l[1-9]\w*|out_proj\.weight)$")
"""PyTorch's recurrent and attention matrices, whose rows are as long as a record by chance."""
_CLEARLY = 0.85
"""A control takes this much nearer a guess, since a mean record is sometimes nearer too."""
_REMEDY = "Use a defence with a proof, such as dp-sgd"


def why_silence_is_weak(training: LocalTraining) -> str | None:
    """Say why updates from this training may hold records that the attacks miss, if they may."""
    if training.optimizer == "sgd" and not training.runs_own_loop:
        return None
    how = "by your own loop" if training.runs_own_loop else f"with {training.optimizer}"
    return (
        f"The clients train {how}, so an update need not be a sum of gradients. The attacks read "
        f"only part of such an update, and a better one may rebuild more. {_REMEDY}, or train by "
        "plain SGD."
    )


def rehearsals(
    attacker: Attacker,
    sent: SentUpdates,
    attack: ReconstructionAttack,
    kind: RehearsalKind,
    number: int | None = None,
) -> tuple[RehearsalJob, ...]:
    """Return a rehearsal for each of the attack's choices, by default in the first round."""
    update, recipe = Rehearsal(attacker, sent, number or sent.rounds[0], kind), attacker.recipe
    # `best_options` picks by position, so all rehearsals that tune must list the same choices.
    training = update.training if kind in ("plain", "few") else recipe.training
    sends = attack.observer == "malicious-server"
    return tuple(
        RehearsalJob(replace(update, attack=attack, options=own) if sends else update, attack, own)
        for own in attack.choices(recipe.model, training)
    )


def tuning_of(
    attacker: Attacker, sent: SentUpdates, attack: ReconstructionAttack, number: int | None
) -> tuple[Job, ...]:
    """Return the jobs that settle an attack's choices for a round, or for the released model."""
    kind: RehearsalKind = "long" if number is None else "small" if attack.is_costly else "like"
    jobs = rehearsals(attacker, sent, attack, kind, number)
    return jobs if len(jobs) > 1 else ()


class Controls:
    """Each attack on records that it should rebuild, and on an update that cannot hold them."""

    def __init__(
        self,
        attacker: Attacker,
        sent: SentUpdates,
        attacks: Sequence[ReconstructionAttack],
        has_rounds: bool,
    ) -> None:
        self._attacker, self._has_rounds, number = attacker, has_rounds, sent.rounds[0]
        # A language model is tested by what it recites, which has controls of its own.
        self._inverts_weights = attacker.recipe.model.task.reads != "tokens"
        on_updates = attacks if has_rounds or self._inverts_weights else ()
        by_kind: dict[RehearsalKind, Sequence[ReconstructionAttack]] = {
            "plain": on_updates,
            "few": attacks if has_rounds else (),
            "long": [
                attack for attack in attacks if attack.reads_released and self._inverts_weights
            ],
        }
        self._rehearsed = {
            kind: {attack: rehearsals(attacker, sent, attack, kind) for attack in own}
            for kind, own in by_kind.items()
        }
        decoy = DecoyUpdate(attacker, sent, number)
        self._decoys = [
            AttackJob(attacker, sent.source, decoy, "0", attack, tuning)
            for attack in attacks
            if attack.observer != "malicious-server"
            for tuning in [tuning_of(attacker, sent, attack, number if has_rounds else None)]
        ]

    def jobs(self) -> list[Job]:
        by_attack = (jobs for own in self._rehearsed.values() for jobs in own.values())
        return [*(job for jobs in by_attack for job in jobs), *self._decoys]

    def flags_before(self) -> list[Flag]:
        """Return the doubts about the attacks' strength that the model and training raise."""
        recipe = self._attacker.recipe
        # The controls can hold by another layer, and the released model has these parts too.
        unread = [*blind_spots(recipe, reads_steps=False), *_unread_prototypes(recipe)]
        flags = [Flag("whole-update-read", reason, _QUESTION, "outsider") for reason in unread]
        reason = why_silence_is_weak(recipe.setup.training())
        return [*flags, _weak(reason, "participant")] if reason and self._has_rounds else flags

    def judge(self, outputs: Outputs) -> Judgement:
        controls = [self._negative(outputs)]
        if self._has_rounds or self._inverts_weights:
            working = [attack.name for attack in self._working("plain", outputs)]
            who = listing(working) or "No attack"
            detail = f"{who} rebuilt one record from one step of SGD on this model."
            held = bool(working)
            controls.append(Control(question=_QUESTION, kind="positive", held=held, detail=detail))
        return Judgement(controls=controls, flags=list(self._failures(outputs)))

    def _working(self, kind: RehearsalKind, outputs: Outputs) -> list[ReconstructionAttack]:
        return [
            attack
            for attack, jobs in self._rehearsed[kind].items()
            if any((outputs[job]["ratios"] < _CLEARLY).any() for job in jobs)
        ]

    def _failures(self, outputs: Outputs) -> Iterator[Flag]:
        """Flag each observer whose attacks miss even two records that went through the training."""
        missed = (
            "No attack rebuilds a record from {} on just two, with no defence, so their silence "
            "says nothing here. {}."
        )
        if self._inverts_weights and not self._working("long", outputs):
            yield _weak(missed.format("a model that was trained", _REMEDY), "outsider")
        observers = {attack.observer for attack in self._working("few", outputs)}
        if self._has_rounds and not observers - {"malicious-server"}:
            yield _weak(missed.format("an update", _REMEDY), "participant")
        if self._attacker.settings.malicious and "malicious-server" not in observers:
            reason = "A server that alters the model is not tested: no trap works on this model."
            yield _weak(reason, "malicious-server")

    def _negative(self, outputs: Outputs) -> Control:
        confidence = corrected(1 - _FALSE_ALARM, len(self._decoys))
        alarms = [
            job.attack.name
            for job in self._decoys
            if (attacked := Attacked.of([(job.target, outputs[job])]))
            and (attacked.share("rebuilt", confidence).low or 0) > 0
        ]
        who = listing(alarms) or "No attack"
        detail = f"{who} rebuilt the members from an update that was trained on other coins."
        return Control(question=_QUESTION, kind="negative", held=not alarms, detail=detail)


def _unread_prototypes(recipe: Recipe) -> Iterator[str]:
    """Yield a reason if trained arrays have rows of a record's size that no attack reads out."""
    network, size = Network(recipe.model, 0), math.prod(recipe.model.input_shape)
    patterns = recipe.federation.local_layers
    local = local_names(network, patterns) if patterns else ()
    known = {*local, *(layer.name for layer in layers_of(recipe.model))}
    names = [
        slot.name
        for slot in network.layout.slots
        if slot.name not in known
        and not _ON_HIDDEN_STATES.search(slot.name)
        and _LEAST_ROWS * size <= math.prod(slot.shape)
        and slot.span.stop <= network.layout.parameters
        and any(math.prod(slot.shape[start:]) == size for start in range(1, len(slot.shape)))
    ]
    if names and not recipe.model.takes_ids[0]:
        yield (
            f"The rows of {listing(names, 3)} have the shape of a record and may hold one, and no "
            f"attack reads them out. {_REMEDY}."
        )


def _weak(reason: str, observer: Observer) -> Flag:
    return Flag("reconstruction-works", reason, _QUESTION, observer)
