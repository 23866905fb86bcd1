"""The tables of docs/papers/augmixcloak.md and results.md."""

from collections.abc import Iterator

from fedaudit.questions.cloak.game import LOOKUP
from fedaudit.questions.membership.game import PAPER_ATTACKS
from fedaudit.questions.results import ArmResult, AuditResult, Finding
from papers.markdown import (
    Cell,
    Makers,
    Reports,
    best_finding,
    find_arm,
    find_exhibit,
    named_auc,
    percent,
    table,
)

NETWORKS = {
    "cifar100-resnet18": "CIFAR-100, ResNet18",
    "tiny-imagenet-resnet18": "Tiny-ImageNet, ResNet18",
    "cifar10-vgg16": "CIFAR-10, VGG16",
}
OUTSIDE = ["The paper's four F1", "`hash-evasion`", "`two-query`", "Best outsider"]
ACCURACIES = ["Test accuracy", "Training accuracy"]
WHOLE = ["Topology", "Defence", *ACCURACIES, *OUTSIDE, "On the weights"]
TUNER = [
    *("Aim", "α", "Mean k", "The aim: calibration", "Other records"),
    *("Accuracy", "Best outsider", "Highest TPR at 1% FPR"),
]
TOPOLOGY = "federation.topology"


def _findings(arm: ArmResult, observer: str) -> dict[str, Finding]:
    """Return an observer's attacks on the model, and so not the look-up in a hash list."""
    judged = (f for f in arm.findings if "auc" in f.metrics and f.attack != LOOKUP)
    return {f.attack: f for f in judged if f.observer == observer}


def _best(arm: ArmResult, observer: str) -> str:
    return named_auc(best_finding(_findings(arm, observer).values()))


def _outside(arm: ArmResult) -> list[Cell]:
    found, f1 = _findings(arm, "outsider"), "f1" if arm.defense == "none" else "f1_unaware"
    return [
        " ".join(f"{found[attack].metrics[f1].value:.2f}" for attack in PAPER_ATTACKS),
        *(
            f"{found[attack].metrics['auc'].value:.2f}" if attack in found else ""
            for attack in ("hash-evasion", "two-query")
        ),
        _best(arm, "outsider"),
    ]


def _accuracies(report: AuditResult, arm: ArmResult) -> list[Cell]:
    """Return the served accuracy on test records and on members, whom only a cloak's game asks."""
    if arm.defense.endswith("gate"):
        training = percent(find_exhibit(arm, "cloak-gate").rows[0][2])
    elif arm.defense == "none" and any(other.defense == "exact gate" for other in report.arms):
        cloaked = find_arm(report, "exact gate", arm.settings)
        training = percent(find_exhibit(cloaked, "cloak-gate").rows[0][3])
    else:
        training = ""
    return [percent(arm.accuracy), training]


def _topology(arm: ArmResult) -> str:
    return f"`{arm.settings.get(TOPOLOGY, 'full')}`" if arm.defense == "none" else ""


def _whole(report: AuditResult) -> Iterator[list[Cell]]:
    for arm in report.arms:
        figures = *_accuracies(report, arm), *_outside(arm), _best(arm, "participant")
        yield [_topology(arm), arm.defense, *figures]


def _cifar10(reports: Reports) -> str:
    return table(WHOLE[1:], (row[1:] for row in _whole(reports["cifar10"])))


def _networks(reports: Reports) -> str:
    rows = (
        ["" if number else title, arm.defense, *_accuracies(reports[spec], arm), *_outside(arm)]
        for spec, title in NETWORKS.items()
        for number, arm in enumerate(reports[spec].arms)
    )
    return table(["Data, network", "Defence", *ACCURACIES, *OUTSIDE], rows)


def _beside_dp_sgd(reports: Reports) -> str:
    arms = [arm for arm in reports["fashion-mnist"].arms if arm.settings[TOPOLOGY] == "full"]
    rows = (
        [arm.defense, percent(arm.accuracy), _best(arm, "outsider"), _best(arm, "participant")]
        for arm in (*arms, find_arm(reports["dp-sgd"], "dp-sgd"))
    )
    return table(["Defence", "Test accuracy", "Best outsider", "On the weights"], rows)


def _search(reports: Reports) -> str:
    """Make the table of accuracies, with a column for each learning rate."""
    rows: dict[tuple[object, ...], dict[object, str]] = {}
    for arm in reports["dp-sgd-tuning"].arms:
        if arm.defense == "dp-sgd":
            *others, rate = arm.settings.values()
            rows.setdefault(tuple(others), {})[rate] = f"{arm.accuracy.value:.1%}"
    rates = (f"Rate {rate:g}" for rate in next(iter(rows.values())))
    cells = ([*map(str, others), *row.values()] for others, row in rows.items())
    return table(["Epochs", "Batch", *rates], cells)


def _gates(report: AuditResult) -> Iterator[list[Cell]]:
    for arm in report.arms:
        if arm.defense.endswith("gate") and arm.settings[TOPOLOGY] == "ring":
            fires = (percent(row[1]) for row in find_exhibit(arm, "cloak-gate").rows)
            effort = _findings(arm, "outsider")["hash-evasion"].details
            yield [arm.defense, *fires, f"{effort['mean_rms_change_in_grey_levels']:.1f}"]


def _outcome(arm: ArmResult) -> list[Cell]:
    rates = (f.metrics["tpr_at_1pct_fpr"] for f in _findings(arm, "outsider").values())
    highest = max(rates, key=lambda rate: rate.value)
    return [f"{arm.accuracy.value:.1%}", _best(arm, "outsider"), highest]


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


TABLES: Makers = {
    "cifar10": _cifar10,
    "networks": _networks,
    "dp-sgd": _beside_dp_sgd,
    "search": _search,
    "fashion-mnist": lambda reports: table(WHOLE, _whole(reports["fashion-mnist"])),
    "gates": lambda reports: table(
        ["Gate", "Members", "Non-members", "Members of others", "Change needed"],
        _gates(reports["fashion-mnist"]),
    ),
    "tuner": lambda reports: table(TUNER, _tuned(reports["tuner"])),
}
