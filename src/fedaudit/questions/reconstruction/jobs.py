"""One attack on one update. The attack gets a view, and only then are its guesses compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedaudit.attacks.attack import Signals, place_of
from fedaudit.attacks.reconstruction.gradient_matching import guesses_held
from fedaudit.attacks.reconstruction.view import Options, ReconstructionAttack
from fedaudit.federation.records import Records
from fedaudit.federation.training import LocalTraining
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.questions.reconstruction.likeness import first_inputs, likeness
from fedaudit.questions.reconstruction.made_updates import Rehearsal, best_options
from fedaudit.questions.reconstruction.updates import Attacker, SeenUpdate
from fedaudit.sources.jobs import FederationJob
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import stream

_MOST_JUDGED = 2000
_ENOUGH_RECORDS = 256


def _observed(
    attacker: Attacker,
    attack: ReconstructionAttack,
    update: SeenUpdate,
    options: Options,
    rehearsed: LocalTraining | None = None,
) -> Signals:
    network = attacker.recipe.network(0, str(update.before.device))
    view = attacker.view(network, update, options, rehearsed, rehearsing=rehearsed is not None)
    signals = {name: np.asarray(array) for name, array in attack.observe(view).items()}
    shape, guesses = network.factory.input_shape, signals.get("guesses")
    if "shares" not in signals and (
        guesses is None or (guesses.shape[1:] != shape and not network.factory.takes_ids[0])
    ):
        cause = (
            f"{attack.name} gave no `guesses` of shape (any number, {', '.join(map(str, shape))})"
        )
        raise InputError.at(place_of(attack), cause, "Make `observe` return them")
    return signals


def _effort(attacker: Attacker, attack: ReconstructionAttack, records: int) -> Effort:
    settings = attacker.settings
    queries, seconds = attack.cost(
        attacker.recipe.model, settings.steps, guesses_held(records, settings.guesses)
    )
    return Effort(attacker.recipe, queries=queries, seconds=seconds + 0.05)


@dataclass(frozen=True, eq=False)
class RehearsalJob(Job):
    """Gives the `ratios` of the rehearsed records, and their geometric mean as `mismatch`."""

    update: Rehearsal
    attack: ReconstructionAttack
    options: Options

    def needs(self) -> Sequence[Job]:
        return (self.update,)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        attacker = self.update.attacker
        if (update := SeenUpdate.read(inputs[0], "0", device)) is None:
            return {"ratios": np.zeros(0), "mismatch": np.array(np.inf)}
        signals = _observed(attacker, self.attack, update, self.options, self.update.training)
        true = Records.of(attacker.recipe.dataset, attacker.own_rows[::-1][: update.count])
        records, are_ids = (
            (true, attacker.records(rehearsing=True)),
            attacker.recipe.model.takes_ids[0],
        )
        ratios = likeness(signals["guesses"], *(first_inputs(r, are_ids) for r in records)).ratio
        return {"ratios": ratios, "mismatch": np.exp(np.log(ratios.clip(0.05, 3)).mean())}

    def effort(self) -> Effort:
        attacker = self.update.attacker
        records = self.update.size(min(attacker.recipe.client_sizes) // 2)
        return _effort(attacker, self.attack, records)


@dataclass(frozen=True, eq=False)
class AttackJob(Job):
    """Gives the `guesses`, the candidates that they are judged `at`, and their `Likeness`.

    It gives nothing if the slot holds no update. For `label-counts` it gives `labels_counted`.
    """

    attacker: Attacker
    target: FederationJob
    source: Job
    slot: str
    attack: ReconstructionAttack
    tuning: tuple[Job, ...] = ()

    def needs(self) -> Sequence[Job]:
        return (self.source, *self.tuning)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        if (update := SeenUpdate.read(inputs[0], self.slot, device)) is None:
            return {}
        if self._is_spared(lambda slot: int(inputs[0][f"{slot}/count"])):
            return {}
        recipe, candidates = self.attacker.recipe, self.target.candidate_set
        options = best_options(self.attack, recipe, inputs[1:])
        signals = _observed(self.attacker, self.attack, update, options)
        if "guesses" not in signals:
            return self._counted(signals["shares"], update.holders)
        at = np.flatnonzero(np.isin(candidates.holders, update.holders))
        at = np.sort(stream(0, "judged").permutation(at)[:_MOST_JUDGED])
        if not len(at):
            return {}
        records = candidates.candidates(recipe.dataset).take(at), self.attacker.records()
        guesses = signals["guesses"]
        found = likeness(guesses, *(first_inputs(r, recipe.model.takes_ids[0]) for r in records))
        quality = {f"quality/{name}": values for name, values in found.quality.items()}
        nearest: dict[str, Array] = {"guess": found.guess, "own": found.own}
        return {"guesses": guesses, "at": at, "ratio": found.ratio, **nearest, **quality}

    def effort(self) -> Effort:
        sizes = self.attacker.recipe.client_sizes
        is_single = (
            self.slot.rpartition("/")[2].isdigit() and not self.target.protocol().shows_sums_only
        )
        records = (min(sizes) if is_single else sum(sizes)) // 2
        if self._is_spared(lambda _: records):
            return Effort(self.attacker.recipe)
        return _effort(self.attacker, self.attack, records)

    def _is_spared(self, count_in: Callable[[str], int]) -> bool:
        """Tell whether a costly attack has had enough records in the round's smaller updates."""
        number, _, place = self.slot.rpartition("/")
        if not (self.attack.is_costly and number and place.isdigit()):
            return False
        earlier = (count_in(f"{number}/{smaller}") for smaller in range(int(place)))
        return sum(earlier) >= _ENOUGH_RECORDS

    def _counted(self, shares: Array, holders: Sequence[int]) -> Output:
        """Return the share of labels that the attack counts rightly, and that by its own mix."""
        clients = self.target.clients
        held = [clients[holder] for holder in holders if holder < len(clients)]
        if not sum(map(len, held)):
            return {}
        labels = Records.joined(held).labels
        true, prior = (
            np.bincount(own, minlength=len(shares)) / len(own)
            for own in (labels, self.attacker.records().labels)
        )
        right = {"labels_counted": shares, "labels_by_guessing": prior}
        return {name: np.minimum(guess, true).sum() for name, guess in right.items()}
