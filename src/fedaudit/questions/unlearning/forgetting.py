"""Did it forget, and at what cost? The method beside plain retraining, on the same requests."""

from collections.abc import Iterator, Mapping

import numpy as np

from fedaudit.data.naming import plural
from fedaudit.questions.game import Flag
from fedaudit.questions.unlearning.outcomes import Outcomes
from fedaudit.stats.rates import mean
from fedaudit.support.arrays import Array, Floats
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Table
from fedaudit.unlearning.settings import UnlearningSettings

_BEFORE, _METHOD, _RETRAINED = range(3)
_PARTS = ("forgotten", "remaining", "test")
_ROUNDING = 1e-6

_MEMBERSHIP_ATTACKS = {
    "before": "The model before",
    "after": "The model after",
    "difference": "The difference between the two",
}


def shortfalls(yardstick: Mapping[str, Array], settings: UnlearningSettings) -> Iterator[str]:
    """Yield how the method falls short of `retrain`, as clauses that follow its name."""
    if settings.method == "retrain":
        return
    if (yardstick["moved"][:, _METHOD] < _ROUNDING).all():
        yield "left the global model as it was"
    lost = []
    for column, part in enumerate(_PARTS):
        own, plain = (yardstick["accuracy"][:, row, column] for row in (_METHOD, _RETRAINED))
        excess = _mean(own - plain)
        if excess.value is None:
            continue
        figures = (
            f"accuracy on the {part} records is {np.nanmean(own):.0%}, "
            f"against {np.nanmean(plain):.0%} after retrain"
        )
        # Below class level the forgotten records are few, and their accuracy moves by chance.
        is_clear = settings.level == "class" or excess.low is None or excess.low > 0
        if part == "forgotten" and excess.value > settings.tolerance and is_clear:
            yield f"did not forget ({figures})"
        elif part != "forgotten" and -excess.value > settings.tolerance:
            lost.append(figures)
    if lost:
        yield f"did not keep the rest ({lost[-1]})"


def accuracy_table(yardstick: Mapping[str, Array], settings: UnlearningSettings) -> Table:
    names = {_BEFORE: "Before", _METHOD: settings.method, _RETRAINED: "retrain"}
    if settings.method == "retrain":
        del names[_RETRAINED]
    failed = list(shortfalls(yardstick, settings))
    close = f"No shortfall of over {settings.tolerance * 100:g} points from retrain shows."
    outcome = f"{settings.method} {' and '.join(failed)}." if failed else close
    return Table(
        id="forgetting",
        title="Did it forget, and what did it keep?",
        caption=(
            f"Accuracy, over {plural(len(yardstick['moved']), 'request')} on a federation each. "
            "The test records leave out a class that is forgotten everywhere. "
            f"{'' if settings.method == 'retrain' else outcome}"
        ).strip(),
        columns=["Model", *(f"{part.capitalize()} records" for part in _PARTS), "Weights moved by"],
        rows=[
            [
                name,
                *(_share(yardstick["accuracy"][:, row, part]) for part in range(len(_PARTS))),
                _as_percent(_mean(yardstick["moved"][:, row]).value),
            ]
            for row, name in names.items()
        ],
    )


def time_table(yardstick: Mapping[str, Array], settings: UnlearningSettings) -> Table:
    own, plain = np.median(yardstick["seconds"], axis=0).tolist()
    times = {settings.method: own, "retrain": plain}
    return Table(
        id="unlearning-time",
        title="Time to honour a request",
        caption="The median, in this simulation. It is the one figure that varies between runs.",
        columns=["Method", "Seconds", "Times that of retrain"],
        rows=[[name, seconds, seconds / plain] for name, seconds in times.items()],
    )


def membership_aucs(trials: Outcomes) -> dict[str, Estimate]:
    return {
        attack: trials.mean(trials[f"auc-{attack}"])
        for attack in _MEMBERSHIP_ATTACKS
        if f"auc-{attack}" in trials
    }


def membership_table(aucs: Mapping[str, Estimate], *, strangers_are_spare: bool) -> Table:
    caption = "Forgotten records against records of the same labels that were never trained on. "
    if not strangers_are_spare:
        caption += "Those are test records: if they differ from the clients', that shows here too. "
    return Table(
        id="forgotten-membership",
        title="Can the forgotten records still be recognised?",
        caption=f"{caption}Guessing has an AUC of 0.5.",
        columns=["The attacker reads", "AUC"],
        rows=[[_MEMBERSHIP_ATTACKS[attack], auc] for attack, auc in aucs.items()],
    )


def recognised(aucs: Mapping[str, Estimate]) -> Iterator[Flag]:
    """Flag each view from which the forgotten records can still be told from others."""
    for attack, auc in aucs.items():
        if attack != "before" and auc.low is not None and auc.low > 0.5:
            source = (
                "the unlearned model" if attack == "after" else "the change in the global model"
            )
            reason = (
                f"The forgotten records can be recognised from {source} (AUC {auc.value:.2f}). "
                "Retrain without them, or train with a defence that comes with a proof."
            )
            yield Flag("records-forgotten", reason, "unlearning")


def _mean(values: Floats) -> Estimate:
    return mean(values[np.isfinite(values)])


def _share(values: Floats) -> Estimate:
    share = _mean(values)
    if share.low is None or share.high is None:
        return share
    return Estimate(share.value, max(share.low, 0.0), min(share.high, 1.0))


def _as_percent(share: float | None) -> str | None:
    return None if share is None else f"{share * 100:.3g}%"
