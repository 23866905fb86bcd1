"""The tables of docs/papers/ulia.md."""

from collections.abc import Callable, Iterator, Mapping

from fedaudit.questions.results import ArmResult, AuditResult
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Plot, Table
from papers.markdown import Cell, find_exhibit, find_finding, interval, table

Reports = Mapping[str, AuditResult]
Columns = Mapping[str, Callable[[ArmResult], Cell]]

DATA = {"mnist": "MNIST", "cifar10": "CIFAR-10"}


def tables(reports: Reports) -> dict[str, str]:
    iid, skewed = ({"federation.partition": kind} for kind in ("iid", "dirichlet"))
    by_class = {"unlearning.level": "class"}
    rates = [("MNIST", arm) for arm in reports["mnist-rates"].arms]
    testable = [
        (data, arm)
        for data, arm in _arms(reports, "levels", iid)
        if arm.settings["unlearning.level"] != "client"
    ]
    cnn = [("MNIST", arm) for arm in reports["mnist-cnn"].arms]
    return {
        "cnn": _table(cnn, ATTACKS | {"Test accuracy": _accuracies(3)}),
        "iid": _table(testable, ATTACKS),
        "non-iid": _table(_arms(reports, "levels", skewed), ATTACKS),
        "fractions": _table(_arms(reports, "fractions"), ATTACKS),
        "labels": _table(_arms(reports, "labels"), ATTACKS),
        "adam": _table(_arms(reports, "adam"), ATTACKS),
        "causes": _table(
            [
                *_arms(reports, "levels", iid | {"unlearning.level": "sample"}),
                *_arms(reports, "levels", iid | by_class),
            ],
            CAUSES,
        ),
        "mix": _table(_arms(reports, "levels", skewed | {"unlearning.level": "sample"}), MIX),
        "forgetting": _table(_arms(reports, "levels", iid | by_class), FORGETTING),
        "rates": _table(rates, FORGETTING),
    }


def _arms(
    reports: Reports, kind: str, settings: Mapping[str, str] | None = None
) -> list[tuple[str, ArmResult]]:
    return [
        (name, arm)
        for data, name in DATA.items()
        for arm in reports[f"{data}-{kind}"].arms
        if (settings or {}).items() <= arm.settings.items()
    ]


def _table(arms: list[tuple[str, ArmResult]], columns: Columns) -> str:
    """A row for each arm, named by its data and by the swept keys that differ between the rows."""
    keys = [key for key in arms[0][1].settings if len({arm.settings[key] for _, arm in arms}) > 1]

    def rows() -> Iterator[list[Cell]]:
        for data, arm in arms:
            swept = [str(arm.settings[key]) for key in keys]
            yield [data, *swept, *(read(arm) for read in columns.values())]

    titles = [key.partition(".")[2].replace("_", " ").capitalize() for key in keys]
    return table(["Data", *titles, *columns], rows())


def _asr(arm: ArmResult, attack: str, observer: str | None = None, metric: str = "asr") -> Estimate:
    return find_finding(arm, attack, observer).metrics[metric]


def _cell(arm: ArmResult, exhibit: str, row: str, column: int = 1) -> Cell:
    """From the first row whose name starts so."""
    found = find_exhibit(arm, exhibit)
    assert isinstance(found, Table)
    return next(cells[column] for cells in found.rows if str(cells[0]).startswith(row))


def _value(figure: Cell) -> str:
    value = figure.value if isinstance(figure, Estimate) else figure
    return interval(None) if value is None else f"{value:.2f}".replace("-", "−")


def _at_fitted_threshold(arm: ArmResult) -> str:
    plot = find_exhibit(arm, "asr-by-threshold")
    assert isinstance(plot, Plot)
    curve = plot.series[0]
    (fitted,) = curve.marked
    return f"{_value(curve.y[fitted])} at {curve.x[fitted]:g}".replace("-", "−")


def _accuracies(column: int) -> Callable[[ArmResult], str]:
    def read(arm: ArmResult) -> str:
        found = find_exhibit(arm, "forgetting")
        assert isinstance(found, Table)
        before, after = found.rows[:2]
        return f"{_value(before[column])} → {_value(after[column])}"

    return read


def _outcome(arm: ArmResult) -> str:
    failures = ("diverged", "did not forget", "did not keep the rest")
    said = [each for each in failures if any(each in warning for warning in arm.warnings)]
    return ", ".join(said) or "close to `retrain`"


ATTACKS: Columns = {
    "`ulia`": lambda arm: _asr(arm, "ulia"),
    "k unknown": lambda arm: _value(_asr(arm, "ulia", metric="asr_unknown_count")),
    "`local-only`": lambda arm: _value(_asr(arm, "local-only")),
    "`global-only`": lambda arm: _value(_asr(arm, "global-only")),
    "`calibrated`, server": lambda arm: _asr(arm, "calibrated", "server"),
    "participant": lambda arm: _value(_asr(arm, "calibrated", "participant")),
    "`prior`": lambda arm: _value(_asr(arm, "prior")),
}
CAUSES: Columns = {
    "Cosine with the true gradient": lambda arm: _cell(arm, "ulia-gradient", "Cosine of G"),
    "ASR on the true gradient": lambda arm: _value(_cell(arm, "ulia-gradient", "ASR if G")),
    "Cosine of the two changes": lambda arm: _value(_cell(arm, "ulia-gradient", "Cosine of the")),
    "‖G‖ with nothing forgotten, as a share": lambda arm: _value(
        _cell(arm, "ulia-gradient", "Size of G with nothing")
    ),
    "k unknown, λ calibrated": _at_fitted_threshold,
}
MIX: Columns = {
    "`ulia`": lambda arm: _value(_asr(arm, "ulia")),
    "`ulia` with nothing forgotten": lambda arm: _cell(arm, "nothing-to-forget", "ulia", 2),
    "`calibrated`, server": lambda arm: _value(_asr(arm, "calibrated", "server")),
    "with nothing forgotten": lambda arm: _cell(arm, "nothing-to-forget", "calibrated (s", 2),
}
FORGETTING: Columns = {
    "Forgotten class": _accuracies(1),
    "Remaining records": _accuracies(2),
    "Test records": _accuracies(3),
    "The report says": _outcome,
}
