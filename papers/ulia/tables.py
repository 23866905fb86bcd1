"""The tables and the plot of docs/papers/ulia.md and results.md."""

from collections.abc import Callable, Iterator, Mapping

from fedaudit.questions.results import ArmResult
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Plot, Series, Table
from papers.figures import plot
from papers.markdown import (
    Cell,
    Makers,
    Reports,
    find_arm,
    find_exhibit,
    find_finding,
    interval,
    table,
)

Columns = Mapping[str, Callable[[ArmResult], Cell]]
Settings = Mapping[str, object]

DATA = {"mnist": "MNIST", "cifar10": "CIFAR-10"}
MNIST = {"mnist": "MNIST"}
METHODS = ("federaser", "rapid-retrain", "sga-ewc", "retrain")
IID, SKEWED = ({"federation.partition": kind} for kind in ("iid", "dirichlet"))
SAMPLE, CLASS, CLIENT = ({"unlearning.level": level} for level in ("sample", "class", "client"))


def _arms(
    reports: Reports, kind: str, *settings: Settings, data: Mapping[str, str] = DATA
) -> list[tuple[str, ArmResult]]:
    """Return the arms of one kind of spec that have any of these settings, with their data."""
    return [
        (name, arm)
        for spec, name in data.items()
        for arm in reports[f"{spec}-{kind}"].arms
        if any(own.items() <= arm.settings.items() for own in settings or [{}])
    ]


def _maker(
    kind: str, columns: Columns, *settings: Settings, data: Mapping[str, str] = DATA
) -> Callable[[Reports], str]:
    return lambda reports: _table(_arms(reports, kind, *settings, data=data), columns)


def _table(arms: list[tuple[str, ArmResult]], columns: Columns) -> str:
    """Make a row for each arm, named by its data and by the swept keys that differ."""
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
    """Return a cell of an exhibit's first row whose name starts so."""
    found = find_exhibit(arm, exhibit)
    assert isinstance(found, Table)
    return next(cells[column] for cells in found.rows if str(cells[0]).startswith(row))


def _value(figure: Cell) -> str:
    value = figure.value if isinstance(figure, Estimate) else figure
    return interval(None) if value is None else f"{value:.2f}".replace("-", "−")


def _by_threshold(arm: ArmResult) -> Series:
    found = find_exhibit(arm, "asr-by-threshold")
    assert isinstance(found, Plot)
    return found.series[0]


def _at_fitted_threshold(arm: ArmResult) -> str:
    curve = _by_threshold(arm)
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


def _thresholds(reports: Reports) -> str:
    panels = {"Sample level": IID | SAMPLE, "Class level": IID | CLASS}
    panels["Client level, non-IID"] = SKEWED | CLIENT
    curves = {
        title: [
            _by_threshold(arm).model_copy(update={"name": arm.settings["unlearning.method"]})
            for _, arm in _arms(reports, "levels", settings, data=MNIST)
        ]
        for title, settings in panels.items()
    }
    return plot(curves, "λ", "ASR of ulia, k unknown")


def _controls(reports: Reports) -> str:
    """Make the page's table of ULIA under each variation, with a column for each method."""
    levels, private = reports["mnist-levels"], reports["mnist-dp-sgd"]

    def without_history(arm: ArmResult) -> Cell:
        return _cell(arm, "ulia-gradient", "ASR without")

    rows = {
        "`ulia`": (levels, "none", IID, ATTACKS["`ulia`"]),
        "`random-direction`": (levels, "none", IID, lambda arm: _asr(arm, "random-direction")),
        "`ulia`, no earlier rounds": (levels, "none", IID, without_history),
        "`ulia`, full batches": (reports["mnist-full-batch"], "none", {}, ATTACKS["`ulia`"]),
    }
    for name, title in (("`ulia`", "`ulia`"), ("`calibrated`, server", "`calibrated`")):
        for epsilon in (8.0, 1.0):
            noise = {"defenses.epsilon": epsilon}
            rows[f"{title}, DP-SGD at ε = {epsilon:g}"] = (private, "dp-sgd", noise, ATTACKS[name])

    def cells() -> Iterator[list[Cell]]:
        for level in (SAMPLE, CLASS):
            for number, (title, (report, defense, settings, read)) in enumerate(rows.items()):
                wanted = (settings | level | {"unlearning.method": own} for own in METHODS)
                figures = (read(find_arm(report, defense, each)) for each in wanted)
                yield ["" if number else level["unlearning.level"], title, *figures]

    return table(["Level", "Attack", *(f"`{method}`" for method in METHODS)], cells())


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
ACCURACY: Columns = {"Test accuracy": _accuracies(3)}
COSINE: Columns = dict([next(iter(CAUSES.items()))])
UNDER_NOISE = ({"defenses.epsilon": epsilon} for epsilon in (8.0, 1.0))

TABLES: Makers = {
    "controls": _controls,
    "thresholds.svg": _thresholds,
    "cnn": _maker("cnn", {**ATTACKS, **ACCURACY}, data=MNIST),
    "cnn-rapid": _maker("cnn-rapid", {**ATTACKS, **ACCURACY}, data=MNIST),
    "full-batch": _maker("full-batch", {**ATTACKS, **COSINE, **ACCURACY}, data=MNIST),
    "dp-sgd": _maker("dp-sgd", {**ATTACKS, **ACCURACY}, *UNDER_NOISE, data=MNIST),
    "iid": _maker("levels", ATTACKS, IID | SAMPLE, IID | CLASS),
    "non-iid": _maker("levels", ATTACKS, SKEWED),
    "fractions": _maker("fractions", ATTACKS),
    "labels": _maker("labels", ATTACKS),
    "adam": _maker("adam", ATTACKS),
    "causes": _maker("levels", CAUSES, IID | SAMPLE, IID | CLASS),
    "mix": _maker("levels", MIX, SKEWED | SAMPLE),
    "forgetting": _maker("levels", FORGETTING, IID | CLASS),
    "rates": _maker("rates", FORGETTING, data=MNIST),
}
