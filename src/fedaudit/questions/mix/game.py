"""The game about a site's mix. Half of the trials calibrate the attack, and the rest judge it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedaudit.attacks.mix import guessed_mixes
from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import Observer
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import Game, Judgement, gated_metrics
from fedaudit.questions.mix.question import MIX, MIX_GAIN, MixSettings
from fedaudit.questions.mix.trials import CONTROL, MixTrial
from fedaudit.questions.results import Control, Finding, Part
from fedaudit.stats.rates import mean
from fedaudit.support.arrays import Floats
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import Estimate

_ATTACK = "mix-regression"
_MOST_TARGETS = 8
_ALIKE = 1.5
"""Sites whose sizes are within this factor of each other share their calibration."""
_SURE = 0.999


@dataclass(frozen=True, eq=False)
class MixErrors:
    """The share of a site's records that are put in a wrong class, as (trials, targets)."""

    attack: Floats
    guessing: Floats

    def gain(self, confidence: float = 0.95, targets: slice = slice(None)) -> Estimate:
        """Return the share of guessing's error that is removed. A trial counts as one sample."""
        attack, guessing = (own[:, targets].mean(axis=1) for own in (self.attack, self.guessing))
        usual = max(guessing.mean(), 1e-12)
        ratio = attack.mean() / usual
        found = mean(1 - ratio - (attack - ratio * guessing) / usual, confidence)
        return replace(found, high=found.high and min(found.high, 1.0))


class MixGame(Game):
    def __init__(self, arm: Arm, settings: MixSettings) -> None:
        dataset, sizes = arm.dataset, np.array(arm.recipe.client_sizes)
        if len(np.unique(dataset.labels[dataset.train])) < 2:
            cause = "the records are all of one class, so no site has a mix"
            raise InputError.at(MIX.name, cause, "Remove the table")
        # The largest sites weigh most in a mean, and have the least noise in their updates.
        largest = np.argsort(-sizes, kind="stable")[: min(_MOST_TARGETS, np.count_nonzero(sizes))]
        targets = tuple(sorted(largest.tolist()))
        self._arm, self._sizes = arm, sizes[list(targets)]
        self._names = [arm.client_names[target] for target in targets]
        self._trials = [
            MixTrial(arm.recipe, targets, settings.concentration, arm.spec.seed, number)
            for number in range(2 * settings.trials)
        ]

    def jobs(self) -> Sequence[Job]:
        return self._trials

    def summary(self) -> Sequence[str]:
        return [
            f"Mix: {plural(len(self._names), 'site')} in {plural(len(self._trials) // 2, 'trial')}"
            ", and as many for calibration."
        ]

    def judge(self, outputs: Outputs) -> Judgement:
        def stacked(name: str) -> Floats:
            return np.stack([outputs[trial][name] for trial in self._trials])

        mixes, judgement = stacked("mixes"), Judgement(relations=[(MIX.name, ["replace"])])
        for question, observer in self._arm.cells:
            if question == MIX.name:
                errors = self._errors(stacked(observer), mixes)
                judgement.extend(self._judge_observer(observer, errors))
        alone = stacked(CONTROL)
        finds = (self._errors(alone, mixes).gain().low or 0) > 0
        is_calm = (self._errors(np.roll(alone, 1, axis=0), mixes).gain(_SURE).low or 0) <= 0
        positive = f"One update with no defence {'shows' if finds else 'does not show'} the mix."
        negative = f"Another federation's update {'does not show' if is_calm else 'shows'} the mix."
        judgement.controls += [
            Control(question=MIX.name, kind="negative", held=is_calm, detail=negative),
            Control(question=MIX.name, kind="positive", held=finds, detail=positive),
        ]
        return judgement

    def _errors(self, signals: Floats, mixes: Floats) -> MixErrors:
        (known, asked), (known_mixes, true) = np.split(signals, 2), np.split(mixes, 2)
        guesses = np.empty_like(true)
        for target, size in enumerate(self._sizes):
            is_alike = np.abs(np.log(self._sizes / size)) < np.log(_ALIKE)
            pooled = (np.concatenate(own[:, is_alike]) for own in (known, known_mixes))
            guesses[:, target] = guessed_mixes(asked[:, target], *pooled)
        usual = known_mixes.mean(axis=(0, 1))
        return MixErrors(*(np.abs(own - true).sum(axis=2) / 2 for own in (guesses, usual)))

    def _judge_observer(self, observer: Observer, errors: MixErrors) -> Judgement:
        trials = len(errors.attack)
        by_site = {
            name: partial(errors.gain, targets=slice(place, place + 1))
            for place, name in enumerate(self._names)
        }
        parts = [Part(name=name, metrics={MIX_GAIN.id: gain()}) for name, gain in by_site.items()]
        finding = Finding(
            question=MIX.name,
            observer=observer,
            attack=_ATTACK,
            metrics={MIX_GAIN.id: errors.gain()},
            unit="trial",
            covers="the draw of the mixes and the training",
            members=trials,
            clients=sorted(parts, key=lambda part: -(part.metrics[MIX_GAIN.id].value or 0)),
            details={
                "error": float(errors.attack.mean()),
                "error_by_guessing": float(errors.guessing.mean()),
            },
        )
        judgement = Judgement.of(finding, {MIX_GAIN.id: errors.gain}, trials)
        for name, gain in by_site.items():
            (figure,) = gated_metrics(finding, {MIX_GAIN.id: gain}, trials, name)
            judgement.gated.append(replace(figure, only_fails=True))
        return judgement
