"""What an arm's models are good for: the cost against which a defence is weighed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedaudit.data.naming import plural
from fedaudit.federation.defense import Defense
from fedaudit.federation.network import measure_answers
from fedaudit.federation.records import ALL, Positions, Records
from fedaudit.jobs.job import Effort, Job, Output, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.federations import federations_of
from fedaudit.questions.game import Flag, Game, Judgement
from fedaudit.questions.results import UtilityFigure
from fedaudit.sources.jobs import FederationJob
from fedaudit.sources.learning import learning_exhibits, log_of
from fedaudit.support.arrays import Floats, Ints
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Table
from fedaudit.support.seeding import stream
from fedaudit.support.usercode import blaming_user_code
from fedaudit.tasks.task import Task

_MOST_CLIENTS_LISTED = 100


def utility_figure(task: Task, name: str, outcomes: Floats, groups: Ints | None) -> UtilityFigure:
    """Return one of the task's figures, from `outcomes` of shape (models, records, columns)."""
    utility = task.utilities[name]
    with blaming_user_code(), np.errstate(all="ignore"):
        estimate, chance = task.estimate(name, outcomes, groups), task.chance(name, outcomes[0])
    return UtilityFigure(
        name=name,
        title=utility.title,
        value=estimate.value,
        low=estimate.low,
        high=estimate.high,
        chance=chance,
        higher_is_better=utility.higher_is_better,
        is_percentage=utility.is_percentage,
    )


@dataclass(frozen=True, eq=False)
class UtilityJob(Job):
    """Gives each served model's `outcomes` on the test records, and the training's log."""

    training: FederationJob
    defenses: tuple[Defense, ...]

    def needs(self) -> Sequence[Job]:
        return (self.training,)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        dataset, model = self.training.recipe.dataset, self.training.recipe.model
        test, finite = Records.of(dataset, dataset.test), []

        def outcomes(outputs: Tensor, targets: Tensor) -> Tensor:
            # The largest, since a defence may answer the logarithm of 0 for the others.
            finite.append(bool(outputs.reshape(len(outputs), -1).amax(dim=1).isfinite().all()))
            return model.task.outcomes(outputs, targets)

        queries = map(self.training.served(inputs[0], self.defenses, device), self._nodes)
        return {
            "outcomes": np.array([measure_answers(model, outcomes, q, test) for q in queries]),
            "is_finite": np.array(all(finite)),
            "heard": inputs[0]["heard"],
            "left_out": inputs[0]["left_out"],
            **log_of(inputs[0]),
        }

    def effort(self) -> Effort:
        recipe = self.training.recipe
        return Effort(recipe, queries=len(self._nodes) * len(recipe.dataset.test))

    @property
    def _nodes(self) -> list[int | None]:
        return self.training.protocol(self.defenses).serving_nodes


class UtilityGame(Game):
    """Measures an arm's utility, on the federations that its questions share."""

    def __init__(self, arm: Arm) -> None:
        self._arm, self._task = arm, arm.model.task
        self._utility = self._task.utilities[self._task.utility]
        self._jobs = [UtilityJob(job, arm.query_defenses) for job in federations_of(arm).targets]
        dataset = arm.dataset
        self._labels = dataset.labels[dataset.test]
        self._groups = None if dataset.groups is None else dataset.groups[dataset.test]

    def jobs(self) -> Sequence[Job]:
        return self._jobs

    def judge(self, outputs: Outputs) -> Judgement:
        task, results = self._task, [outputs[job] for job in self._jobs]
        outcomes = np.concatenate([result["outcomes"] for result in results])
        names = dict.fromkeys([task.utility, *(n for n in task.figures if n == "accuracy")])
        judgement = Judgement(
            exhibits=learning_exhibits(results, self._utility),
            utilities=[utility_figure(task, name, outcomes, self._groups) for name in names],
        )
        if self._arm.client_names:
            judgement.exhibits.append(self._clients(results))
        left_out = sum(int(result["left_out"].sum()) for result in results)
        if left_out or not all(result["is_finite"] for result in results):
            sign = (
                f"{plural(left_out, 'update')} held a NaN or an infinity, and had to be left out"
                if left_out
                else "the model's answers are not numbers"
            )
            reason = f"Training diverged: {sign}. Lower the learning rate."
            judgement.flags.append(Flag("training-converged", reason))
        return judgement

    def _clients(self, results: Sequence[Output]) -> Table:
        utility = self._utility
        by_node = np.stack([result["outcomes"] for result in results], axis=1)
        overall = [self._estimate(outcomes, ALL) for outcomes in by_node]
        trained = np.array(
            [
                [len(records) for records in job.training.clients] * (result["heard"] > 0)
                for job, result in zip(self._jobs, results, strict=True)
            ]
        ).mean(axis=0)
        rows: list[list[str | int | float | Estimate | None]] = []
        for client, name in enumerate(self._arm.client_names[:_MOST_CLIENTS_LISTED]):
            if client in self._arm.small_sites:
                rows.append([name, None, None, None, None])
                continue
            node = client if len(by_node) > 1 else 0
            like_own = self._estimate(by_node[node], self._test_records_like(client))
            held = self._arm.recipe.client_sizes[client]
            rows.append([name, held, round(trained[client]), overall[node], like_own])
        caption = (
            f"{round(trained.sum()):,} of the clients' {sum(self._arm.recipe.client_sizes):,} "
            "records were trained on. Records like a client's own are its site's, or else a "
            f"sample with its mix of {'classes' if self._task.has_classes else 'targets'}."
        )
        values = {node: own.value for node, own in enumerate(overall) if own.value is not None}
        if len(values) > 1:
            node = (min if utility.higher_is_better else max)(values, key=values.__getitem__)
            caption += (
                f" Each serves its own model, and that of {self._arm.client_names[node]} is "
                f"worst: {utility.text(values[node])}."
            )
        return Table(
            id="clients",
            title=f"Records and {utility.title} for each client",
            caption=caption,
            columns=[
                "Client",
                "Holds",
                "Trained on",
                f"Test {utility.title}",
                "On records like its own",
            ],
            rows=rows,
        )

    def _test_records_like(self, client: int) -> Ints:
        dataset, own = self._arm.dataset, self._arm.partition.records[client]
        if self._arm.has_real_sites and dataset.sites is not None:
            site = dataset.site_names.index(self._arm.partition.names[client])
            if len(at_site := np.flatnonzero(dataset.sites[dataset.test] == site)):
                return at_site
        supply = np.bincount(self._labels, minlength=dataset.num_classes)
        wanted = np.bincount(dataset.labels[own], minlength=dataset.num_classes) * (supply > 0)
        scale = np.min(supply[wanted > 0] / wanted[wanted > 0], initial=len(self._labels))
        order = stream(0, "like its own").permutation(len(self._labels))
        counts = np.round(wanted * scale).astype(np.int64)
        return np.concatenate([order[self._labels[order] == c][:n] for c, n in enumerate(counts)])

    def _estimate(self, outcomes: Floats, positions: Positions) -> Estimate:
        """Estimate the utility over the models (the first axis) and these test records."""
        groups = None if self._groups is None else self._groups[positions]
        with np.errstate(all="ignore"):
            return self._task.estimate(self._task.utility, outcomes[:, positions], groups)
