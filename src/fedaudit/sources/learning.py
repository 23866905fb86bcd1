"""How a federation's training went, round by round."""

from collections.abc import Sequence

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.jobs.job import Output
from fedaudit.support.arrays import Array
from fedaudit.support.exhibits import Exhibit, Plot, Series, Table
from fedaudit.support.seeding import stream
from fedaudit.tasks.task import Utility

_SAMPLE = 500
_CURVE, _NOTE = "curve/", "note/"


class LearningLog:
    """The utility on a fixed sample of the training and test records, and the defences' notes."""

    def __init__(self, network: Network, dataset: Dataset, clients: Sequence[Records]) -> None:
        self._network = network
        parts = {"training": Records.joined(clients), "test": Records.of(dataset, dataset.test)}
        self._samples = {
            name: records.take(stream(0, "learning curve").permutation(len(records))[:_SAMPLE])
            for name, records in parts.items()
            if len(records)
        }
        self._rounds: list[dict[str, float]] = []

    @staticmethod
    def queries(dataset: Dataset) -> int:
        return min(_SAMPLE, len(dataset.train)) + min(_SAMPLE, len(dataset.test))

    def observe(self, round_: Round) -> None:
        network, task = self._network, self._network.task
        measure = task.utilities[task.utility].measure
        entry = {_NOTE + name: value for name, value in round_.notes.items()}
        for name, sample in self._samples.items():
            # Several models share the sample, which estimates their mean at the cost of one.
            models = round_.after[: len(sample)]
            outcomes = [
                network.measure(task.outcomes, model, sample.take(slice(at, None, len(models))))
                for at, model in enumerate(models)
            ]
            with np.errstate(all="ignore"):
                entry[_CURVE + name] = measure(np.concatenate(outcomes))
        self._rounds.append(entry)

    def arrays(self) -> dict[str, Array]:
        names = dict.fromkeys(name for entry in self._rounds for name in entry)
        return {name: np.array([e.get(name, np.nan) for e in self._rounds]) for name in names}


def log_of(output: Output) -> dict[str, Array]:
    return {name: output[name] for name in output if name.startswith((_CURVE, _NOTE))}


def learning_exhibits(logs: Sequence[Output], utility: Utility) -> list[Exhibit]:
    """Return the learning curves and the defences' notes, from the targets' logs."""
    means = {
        name.removeprefix(_CURVE): np.mean([log[name] for log in logs if name in log], axis=0)
        for name in logs[0]
        if name.startswith(_CURVE)
    }
    curves = [
        Series(name=f"{name} records", x=(known + 1.0).tolist(), y=values[known].tolist())
        for name, values in means.items()
        if len(known := np.flatnonzero(np.isfinite(values)))
    ]
    exhibits: list[Exhibit] = []
    if curves:
        exhibits.append(
            Plot(
                id="learning",
                title="Learning curves",
                caption=f"On up to {_SAMPLE} records of each kind. A gap between the curves means "
                "that the model has memorised, though it can leak without one.",
                x_label="Round",
                y_label=utility.heading,
                series=curves,
            )
        )
    if notes := sorted(name for name in logs[0] if name.startswith(_NOTE)):
        values = np.column_stack([logs[0][name] for name in notes])
        exhibits.append(
            Table(
                id="rounds",
                title="What the defence did in each round",
                caption="In the first target federation.",
                columns=["Round", *(name.removeprefix(_NOTE) for name in notes)],
                rows=[
                    [number, *(float(value) if np.isfinite(value) else None for value in row)]
                    for number, row in enumerate(values, 1)
                ],
            )
        )
    return exhibits
