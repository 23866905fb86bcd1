"""The job that trains one federation and puts several deletion requests to it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedaudit.attacks.unlearning import magnitudes
from fedaudit.attacks.unlearning.membership import SIGNALS, membership_signals
from fedaudit.attacks.unlearning.ulia import label_scores
from fedaudit.attacks.unlearning.view import RequesterView, UnlearningAttack
from fedaudit.federation.records import Records
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.questions.unlearning import measures
from fedaudit.questions.unlearning.federation import Answer, TrainedFederation
from fedaudit.sources.recipe import Recipe
from fedaudit.support.arrays import Array, Floats, Ints
from fedaudit.support.seeding import derive_seed, stream
from fedaudit.unlearning.methods import METHODS
from fedaudit.unlearning.requests import Request
from fedaudit.unlearning.settings import MethodSettings

CANDIDATES = 32
"""Forgotten records put to the membership attacks in a trial, each beside a stranger."""
ACCURACY_RECORDS = 2000
LOSS_RECORDS = 128

Row = Mapping[str, Array | float]


@dataclass(frozen=True, eq=False)
class UnlearningTrials(Job):
    """A job whose output holds columns named `table/column`, with a row for each request.

    `answered` has every request, and `trial` those whose models stayed finite. Where the trials
    are judged, `control` has the same with nothing forgotten, and `yardstick` has the first
    request beside plain retraining.
    """

    recipe: Recipe
    clients: Sequence[Ints]
    requests: Sequence[Request]
    method: MethodSettings
    attacks: tuple[UnlearningAttack, ...]
    probe: Ints
    strangers: Ints
    seed: int
    judged: bool
    """Whether the trials are judged. If not, the attacker simulates them."""

    def effort(self) -> Effort:
        answers = len(self.requests) + self.judged
        trainings = 1 + answers * METHODS[self.method.method].trainings
        trainings += self.judged and self.method.method != "retrain"
        views = len(self.requests) * (1 + self.judged)
        queries = views * (12 * len(self.probe) + 2 * LOSS_RECORDS)
        queries += self.judged * 6 * ACCURACY_RECORDS
        return Effort(self.recipe, trainings, queries, seconds=0.006 * views)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        federation = TrainedFederation(
            self.recipe,
            [self._records(own) for own in self.clients],
            {request.requester for request in self.requests},
            self._records(self.probe),
            stores_updates=METHODS[self.method.method].stores_updates,
            seed=self.seed,
            device=device,
        )
        tables: dict[str, list[Row]] = defaultdict(list)
        # A model that has diverged overflows, and its trial is then set aside.
        with np.errstate(all="ignore"):
            for number in range(len(self.requests)):
                self._play(federation, number, tables)
            if self.judged:
                tables["control"] = self._control(federation)
        return {
            f"{table}/{column}": np.array([row[column] for row in rows])
            for table, rows in tables.items()
            for column in (rows[0] if rows else ())
        }

    def _play(
        self, federation: TrainedFederation, number: int, tables: dict[str, list[Row]]
    ) -> None:
        request, rng = self.requests[number], stream(self.seed, "measures", number)
        answer = federation.answer(request, self.method, derive_seed(self.seed, "request", number))
        view = federation.view(request.requester, answer, rng)
        forgotten = request.forgotten(federation.clients)
        kept = _at_most(
            Records.joined(request.remaining(federation.clients)), ACCURACY_RECORDS, rng
        )
        growth = measures.loss_growth(view, kept.take(slice(LOSS_RECORDS)))
        row = self._attacked(federation, request, answer, rng) if np.isfinite(growth) else None
        tables["answered"].append({"diverged": row is None or growth > measures.DIVERGED_LOSS})
        if row is not None:
            checks = _checks(view, forgotten) if self.judged else {}
            membership = self._membership(view, forgotten, rng)
            tables["trial"].append({**row, **checks, "membership": membership})
        if self.judged and number == 0:
            tables["yardstick"].append(self._yardstick(federation, answer, kept, rng))

    def _attacked(
        self,
        federation: TrainedFederation,
        request: Request,
        answer: Answer,
        rng: np.random.Generator,
    ) -> Row | None:
        """Return the true labels and each attack's signals, unless the answer is not finite."""
        view = federation.view(request.requester, answer, rng)
        observed = {
            f"{attack.column}/{name}": np.asarray(signal)
            for attack in self.attacks
            for name, signal in attack.observe(view.cut_to(attack.needs)).items()
        }
        without_history = view.output.rows(magnitudes.gradient(view, history=False))
        observed["ulia-without-history"] = label_scores(without_history)
        runs = answer.unlearned.before, answer.unlearned.after
        if not all(r.finite for r in runs) or not all(
            np.isfinite(v).all() for v in observed.values()
        ):
            return None
        labels = np.arange(self.recipe.dataset.num_classes)
        return {
            **observed,
            "truth": np.isin(labels, request.forgotten(federation.clients).labels),
            "requester": request.requester,
            "size": measures.size(magnitudes.gradient(view)),
        }

    def _control(self, federation: TrainedFederation) -> list[Row]:
        """Run once with nothing to forget, and score that against each request's labels."""
        nothing = Request(self.requests[0].requester)
        answer = federation.answer(nothing, self.method, derive_seed(self.seed, "control"))
        rng = stream(self.seed, "control measures")
        rows = (self._attacked(federation, request, answer, rng) for request in self.requests)
        return [row for row in rows if row is not None]

    def _membership(
        self, view: RequesterView, forgotten: Records, rng: np.random.Generator
    ) -> Floats:
        """Return the signals of forgotten records, and then of strangers with their labels."""
        strangers = self._records(self.strangers)
        matched = np.flatnonzero(np.isin(forgotten.labels, strangers.labels))
        if not len(matched):
            return np.full((2 * CANDIDATES, SIGNALS), np.nan)
        members = forgotten.take(np.resize(rng.permutation(matched), CANDIDATES))
        others = [
            np.resize(rng.permutation(np.flatnonzero(strangers.labels == label)), count)
            for label, count in zip(*np.unique(members.labels, return_counts=True), strict=True)
        ]
        return membership_signals(
            view, Records.joined([members, strangers.take(np.concatenate(others))])
        )

    def _yardstick(
        self, federation: TrainedFederation, answer: Answer, kept: Records, rng: np.random.Generator
    ) -> Row:
        request, retrained = self.requests[0], answer
        if self.method.method != "retrain":
            seed = derive_seed(self.seed, "request", 0)
            retrained = federation.answer(request, MethodSettings(method="retrain"), seed)
        forgotten, test = (
            request.forgotten(federation.clients),
            self._records(self.recipe.dataset.test),
        )
        gone = np.setdiff1d(
            forgotten.labels, Records.joined(request.remaining(federation.clients)).labels
        )
        parts = (
            _at_most(forgotten, ACCURACY_RECORDS, rng),
            kept,
            _at_most(test.take(~np.isin(test.labels, gone)), ACCURACY_RECORDS, rng),
        )
        own, plain = (
            federation.view(request.requester, a, rng).shared for a in (answer, retrained)
        )
        models, end = (own.before, own.after, plain.after), federation.network.layout.parameters
        scale = measures.size(own.before[:end])
        return {
            "accuracy": np.array(
                [[measures.accuracy(federation.network, m, part) for part in parts] for m in models]
            ),
            "moved": np.array(
                [measures.ratio(measures.size((m - own.before)[:end]), scale) for m in models]
            ),
            "seconds": np.array([answer.seconds, retrained.seconds]),
        }

    def _records(self, rows: Ints) -> Records:
        return Records.of(self.recipe.dataset, rows)


def _checks(view: RequesterView, forgotten: Records) -> Row:
    """Measure how well G estimates the forgotten records' gradient at the global model before."""
    true = measures.true_gradient(view.network, view.shared.before, forgotten)
    estimate, end = magnitudes.gradient(view), len(true)
    return {
        "true-gradient": label_scores(view.output.rows(true)),
        "cosine": measures.cosine(estimate, true),
        "true-size": measures.size(true),
        "rate": view.rate,
        "agreement": measures.cosine(view.local.delta[:end], view.shared.delta[:end]),
    }


def _at_most(records: Records, count: int, rng: np.random.Generator) -> Records:
    return records.take(rng.permutation(len(records))[:count])


def table(outputs: Sequence[Output], name: str) -> dict[str, Array]:
    """Join several jobs' tables, with each row's job as its `federation`."""
    columns = defaultdict(list)
    for number, output in enumerate(outputs):
        keys = [key for key in output if key.startswith(f"{name}/")]
        for key in keys:
            columns[key.partition("/")[2]].append(output[key])
        if keys:
            columns["federation"].append(np.full(len(output[keys[0]]), number))
    return {column: np.concatenate(parts) for column, parts in columns.items()}
