"""The outsider's test of a language model: does it recite the texts that it was trained on?"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedaudit.attacks.reconstruction.regurgitation import is_continued
from fedaudit.federation.defense import Defense
from fedaudit.federation.network import measure_answers
from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.jobs.job import Effort, Job, Output, Outputs
from fedaudit.questions.game import Judgement
from fedaudit.questions.reconstruction.updates import RELEASED, Attacker, SeenUpdate, SentUpdates
from fedaudit.questions.results import Control, Finding
from fedaudit.stats.rates import difference, proportion
from fedaudit.support.arrays import Bools, Ints
from fedaudit.support.estimate import Estimate
from fedaudit.support.seeding import stream

_QUESTION = "reconstruction"
_MOST_JUDGED = 2000
_PLANTED, _MOST_BLOCKS = 2, 20
_OVERTRAINING = LocalTraining(10, _PLANTED, "adam", 0.003)
_SURE = 0.99


@dataclass(frozen=True, eq=False)
class RecitalJob(Job):
    """Gives the candidates that are asked `at`, and which the `final` and `start` models recite."""

    sent: SentUpdates
    defenses: tuple[Defense, ...]

    def needs(self) -> Sequence[Job]:
        return (self.sent,)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        target = self.sent.source
        recipe, candidates = target.recipe, target.candidate_set
        at = np.sort(stream(0, "judged").permutation(len(candidates))[:_MOST_JUDGED])
        texts, holders = candidates.candidates(recipe.dataset).take(at), candidates.holders[at]
        served, final = target.served(inputs[0], self.defenses, device), np.zeros(len(at), np.bool_)
        # Where the clients serve different models, each is asked about its own texts.
        for node in target.protocol(self.defenses).serving_nodes:
            own = np.ones(len(at), np.bool_) if node is None else holders == node
            if own.any():
                answers = measure_answers(recipe.model, is_continued, served(node), texts.take(own))
                final[own] = answers[:, 0] > 0
        released = SeenUpdate.read(inputs[0], RELEASED, device)
        assert released
        start = served.network.measure(is_continued, released.before, texts)[:, 0] > 0
        return {"at": at, "final": final, "start": start}

    def effort(self) -> Effort:
        target = self.sent.source
        return Effort(target.recipe, queries=2 * min(len(target.candidate_set), _MOST_JUDGED))


@dataclass(frozen=True, eq=False)
class PlantedRecitalJob(Job):
    """Gives whether the model `recites` the attacker's longest texts once it is overtrained."""

    attacker: Attacker

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        network, own = self.attacker.recipe.network(0, device), self.attacker.records()
        lengths = (network.task.targets(own.targets()) >= 0).sum(dim=1).numpy()
        texts, weights = own.take(np.argsort(-lengths, kind="stable")[:_PLANTED]), network.initial
        for block in range(_MOST_BLOCKS):
            weights = train_clients(network, _OVERTRAINING, [ClientFit(0, weights, texts, block)])[
                0
            ]
            if network.measure(is_continued, weights, texts).any():
                return {"recites": np.array(True)}
        return {"recites": np.array(False)}

    def effort(self) -> Effort:
        return Effort(self.attacker.recipe, queries=3 * _PLANTED * _OVERTRAINING.epochs * 4)


class Regurgitation:
    """The attack with its two controls, on each target federation."""

    name = "regurgitation"

    def __init__(
        self, attacker: Attacker, sent: Sequence[SentUpdates], defenses: tuple[Defense, ...]
    ) -> None:
        self._recitals = [RecitalJob(own, defenses) for own in sent]
        self._planted = PlantedRecitalJob(attacker)

    def jobs(self) -> list[Job]:
        return [*self._recitals, self._planted]

    def judge(self, outputs: Outputs) -> Judgement:
        asked = [(job.sent.source, outputs[job]["at"]) for job in self._recitals]
        is_member = np.concatenate([target.mask[at] for target, at in asked])
        units = np.concatenate([target.candidate_set.units[at] for target, at in asked])
        final, start = (
            np.concatenate([outputs[job][model] for job in self._recitals])
            for model in ("final", "start")
        )
        interval = partial(_excess, final, is_member, units)
        at_start = _excess(start, is_member, units, _SURE)
        sides = {"members": is_member, "non_members": ~is_member}
        finding = Finding(
            question=_QUESTION,
            observer="outsider",
            attack=self.name,
            metrics={"regurgitated": interval(0.95)},
            covers="the draw of texts, and not the training",
            members=int(is_member.sum()),
            non_members=int((~is_member).sum()),
            details={
                **{
                    f"share_of_{name}": float(final[own].mean())
                    for name, own in sides.items()
                    if own.any()
                },
                "regurgitated_by_the_start": at_start.value or 0.0,
            },
        )
        judgement = Judgement.of(finding, {"regurgitated": interval}, len(final))
        is_even, recites = not (at_start.low or 0) > 0, bool(outputs[self._planted]["recites"])
        negative = f"The starting model recites {'no ' if is_even else ''}more members than others."
        outcome = "from them" if recites else "neither"
        positive = f"A model that is overtrained on two texts recites {outcome}."
        judgement.controls += [
            Control(question=_QUESTION, kind="negative", held=is_even, detail=negative),
            Control(question=_QUESTION, kind="positive", held=recites, detail=positive),
        ]
        return judgement


def _excess(is_recited: Bools, is_member: Bools, units: Ints, confidence: float) -> Estimate:
    """Return the share of the members that are recited, less that of the non-members."""
    sides = (is_member, ~is_member)
    return difference(*(proportion(is_recited[own], units[own], confidence) for own in sides))
