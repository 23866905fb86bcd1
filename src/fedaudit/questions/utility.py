"""What an arm's models are good for: the cost against which a defence is weighed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedaudit.data.naming import plural
from fedaudit.federation.defense import Defense
from fedaudit.federation.records import Records
from fedaudit.jobs.job import Effort, Job, Output, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import CoverageGap, Game, Judgement
from fedaudit.questions.learning import learning_exhibits, log_of
from fedaudit.questions.membership.jobs import FederationJob
from fedaudit.questions.membership.positions import serving_nodes
from fedaudit.questions.membership.simulated import federations_of
from fedaudit.questions.registry import QUESTIONS
from fedaudit.stats.rates import proportion
from fedaudit.support.arrays import Bools, Ints
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Table
from fedaudit.support.seeding import stream

_MOST_CLIENTS_LISTED = 100


@dataclass(frozen=True, eq=False)
class AccuracyJob(Job):
    """Gives which test records each served model gets `right`, and the training's log."""

    training: FederationJob
    defenses: tuple[Defense, ...]

    def needs(self) -> Sequence[Job]:
        return (self.training,)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        dataset = self.training.recipe.dataset
        test = Records.of(dataset, dataset.test)
        right, is_finite = [], True
        for query in map(self.training.served(inputs[0], self.defenses, device), self._nodes):
            answers = np.concatenate([query(test.features(part)) for part in test.blocks()])
            is_answered = np.isfinite(answers.max(axis=1))
            right.append(is_answered & (answers.argmax(axis=1) == test.labels))
            is_finite &= bool(is_answered.all())
        return {
            "right": np.array(right),
            "is_finite": np.array(is_finite),
            "heard": inputs[0]["heard"],
            "left_out": inputs[0]["left_out"],
            **log_of(inputs[0]),
        }

    def effort(self) -> Effort:
        recipe = self.training.recipe
        return Effort(recipe, queries=len(self._nodes) * len(recipe.dataset.test))

    @property
    def _nodes(self) -> list[int | None]:
        return serving_nodes(self.training.recipe.topology, bool(self.defenses))


class UtilityGame(Game):
    """Played in every arm, on the membership game's targets where there are any."""

    def __init__(self, arm: Arm) -> None:
        self._arm = arm
        self._jobs = [AccuracyJob(job, arm.query_defenses) for job in federations_of(arm).targets]
        self._labels = arm.dataset.labels[arm.dataset.test]
        self.guessing_accuracy = float(np.bincount(self._labels).max() / len(self._labels))

    def jobs(self) -> Sequence[Job]:
        return self._jobs

    def accuracy(self, outputs: Outputs) -> Estimate:
        right = np.concatenate([outputs[job]["right"] for job in self._jobs])
        return self._share(right, np.arange(len(self._labels)))

    def judge(self, outputs: Outputs) -> Judgement:
        results = [outputs[job] for job in self._jobs]
        judgement = Judgement(exhibits=[*learning_exhibits(results), self._clients(results)])
        left_out = sum(int(result["left_out"].sum()) for result in results)
        if left_out or not all(result["is_finite"] for result in results):
            sign = (
                f"{plural(left_out, 'update')} held a NaN or an infinity, and had to be left out"
                if left_out
                else "the model's answers are not numbers"
            )
            reason = f"Training diverged: {sign}. Lower the learning rate."
            judgement.warnings.append(reason)
            judgement.gaps += [CoverageGap(question, "outsider", reason) for question in QUESTIONS]
        accuracy = self.accuracy(outputs)
        if (accuracy.low or 0.0) <= self.guessing_accuracy:
            judgement.warnings.append(
                f"The model's accuracy, {accuracy.value:.1%}, is not clearly better than guessing "
                f"the largest class, {self.guessing_accuracy:.1%}. A model that has learnt more "
                "may leak more."
            )
        return judgement

    def _clients(self, results: Sequence[Output]) -> Table:
        right = np.array([result["right"] for result in results])
        everything = np.arange(len(self._labels))
        trained = np.array(
            [
                [len(records) for records in job.training.clients] * (result["heard"] > 0)
                for job, result in zip(self._jobs, results, strict=True)
            ]
        ).mean(axis=0)
        rows: list[list[str | int | float | Estimate | None]] = []
        for client, name in enumerate(self._arm.partition.names[:_MOST_CLIENTS_LISTED]):
            served = right[:, client if right.shape[1] > 1 else 0]
            like_own = self._share(served, self._test_records_like(client))
            held = self._arm.recipe.client_sizes[client]
            rows.append(
                [name, held, round(trained[client]), self._share(served, everything), like_own]
            )
        caption = (
            f"{round(trained.sum()):,} of the clients' {sum(self._arm.recipe.client_sizes):,} "
            "records were trained on. Records like a client's own are its site's, or else a "
            "sample with its mix of classes."
        )
        if right.shape[1] > 1:
            means = right.mean(axis=(0, 2))
            worst = self._arm.partition.names[int(means.argmin())]
            caption += (
                f" Each serves its own model, and that of {worst} is worst: {means.min():.1%}."
            )
        return Table(
            id="clients",
            title="Records and accuracy for each client",
            caption=caption,
            columns=["Client", "Holds", "Trained on", "Test accuracy", "On records like its own"],
            rows=rows,
        )

    def _test_records_like(self, client: int) -> Ints:
        dataset, own = self._arm.dataset, self._arm.partition.records[client]
        if self._arm.spec.federation.partition == "site" and dataset.sites is not None:
            site = dataset.site_names.index(self._arm.partition.names[client])
            if len(at_site := np.flatnonzero(dataset.sites[dataset.test] == site)):
                return at_site
        supply = np.bincount(self._labels, minlength=dataset.num_classes)
        wanted = np.bincount(dataset.labels[own], minlength=dataset.num_classes) * (supply > 0)
        scale = np.min(supply[wanted > 0] / wanted[wanted > 0], initial=len(self._labels))
        order = stream(0, "like its own").permutation(len(self._labels))
        counts = np.round(wanted * scale).astype(np.int64)
        return np.concatenate([order[self._labels[order] == c][:n] for c, n in enumerate(counts)])

    def _share(self, right: Bools, positions: Ints) -> Estimate:
        """Over models (rows) and the test records at these positions."""
        dataset = self._arm.dataset
        if len(right) == 1 and dataset.groups is None:
            return proportion(right[0, positions])
        units = dataset.units[dataset.test[positions]]
        return proportion(right[:, positions].ravel(), np.tile(units, len(right)))
