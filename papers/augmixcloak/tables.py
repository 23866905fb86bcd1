"""The tables of docs/papers/augmixcloak.md."""

from collections.abc import Iterator, Mapping

from fedaudit.questions.cloak.game import LOOKUP
from fedaudit.questions.membership.game import PAPER_ATTACKS
from fedaudit.questions.results import ArmResult, AuditResult, Finding
from papers.markdown import Cell, find_exhibit, interval, percent, table

DATA = ("cifar10", "fashion-mnist")
COLUMNS = [
    *("Topology", "Defence", "Accuracy", "The paper's four F1"),
    *("`hash-evasion`", "`two-query`", "Best outsider", "On the weights"),
]
TUNER_COLUMNS = [
    *("Aim", "α", "Mean k", "The aim: calibration", "Other records"),
    *("Accuracy", "Best outsider", "Highest TPR at 1% FPR"),
]


def tables(reports: Mapping[str, AuditResult]) -> dict[str, str]:
    gates = ["Gate", "Members", "Non-members", "Members of others", "Change needed"]
    return {
        **{name: table(COLUMNS, _rows(reports[name])) for name in DATA},
        "gates": table(gates, _gates(reports["fashion-mnist"])),
        "tuner": table(TUNER_COLUMNS, _tuned(reports["tuner"])),
    }


def _findings(arm: ArmResult, observer: str) -> dict[str, Finding]:
    """Those on the model, and so without the look-up in a hash list."""
    judged = (f for f in arm.findings if "auc" in f.metrics and f.attack != LOOKUP)
    return {f.attack: f for f in judged if f.observer == observer}


def _best(arm: ArmResult, observer: str) -> Finding:
    return max(_findings(arm, observer).values(), key=lambda f: f.metrics["auc"].value)


def _named(finding: Finding) -> str:
    return f"{interval(finding.metrics['auc'])} `{finding.attack}`"


def _rows(report: AuditResult) -> Iterator[list[Cell]]:
    for arm in report.arms:
        outside, best = _findings(arm, "outsider"), _best(arm, "outsider")
        f1 = "f1" if arm.defense == "none" else "f1_unaware"
        yield [
            f"`{arm.settings.get('federation.topology', 'full')}`" * (arm.defense == "none"),
            arm.defense,
            f"{arm.accuracy.value:.1%}",
            " ".join(f"{outside[attack].metrics[f1].value:.2f}" for attack in PAPER_ATTACKS),
            *(
                f"{outside[attack].metrics['auc'].value:.2f}" if attack in outside else ""
                for attack in ("hash-evasion", "two-query")
            ),
            _named(best),
            f"{_best(arm, 'participant').metrics['auc'].value:.2f}",
        ]


def _gates(report: AuditResult) -> Iterator[list[Cell]]:
    for arm in report.arms:
        if arm.defense.endswith("gate") and arm.settings["federation.topology"] == "ring":
            fires = (percent(row[1]) for row in find_exhibit(arm, "cloak-gate").rows)
            effort = _findings(arm, "outsider")["hash-evasion"].details
            yield [arm.defense, *fires, f"{effort['mean_rms_change_in_grey_levels']:.1f}"]


def _outcome(arm: ArmResult) -> list[Cell]:
    rates = (f.metrics["tpr_at_1pct_fpr"] for f in _findings(arm, "outsider").values())
    highest = max(rates, key=lambda rate: rate.value)
    return [f"{arm.accuracy.value:.1%}", _named(_best(arm, "outsider")), highest]


def _tuned(report: AuditResult) -> Iterator[list[Cell]]:
    yield ["No defence", "", "", "", "", *_outcome(report.arms[0])]
    for arm in report.arms[1:]:
        (chosen,) = arm.defense_settings
        count = sum(
            k * weight for k, weight in zip(chosen["counts"], chosen["weights"], strict=True)
        )
        rows = find_exhibit(arm, "cloak-tuning").rows
        _, *sides = next(row for row in rows if row[0].startswith("Distance"))
        figures = (f"{chosen['alpha']:g}", f"{count:g}", *(f"{side:.2f}" for side in sides))
        yield [arm.defense, *figures, *_outcome(arm)]
