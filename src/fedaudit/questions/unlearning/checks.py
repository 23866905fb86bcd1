"""The tests of ULIA that its paper lacks, as exhibits and as a control."""

from collections.abc import Sequence

import numpy as np

from fedaudit.attacks.unlearning.ulia import z_scores
from fedaudit.questions.results import Control
from fedaudit.questions.unlearning.outcomes import Attempt, Outcomes
from fedaudit.stats.overlap import top_overlap
from fedaudit.support.arrays import Floats
from fedaudit.support.estimate import Estimate, corrected
from fedaudit.support.exhibits import Plot, Series, Table

SWEPT_THRESHOLDS = [-1.0, -0.5, 0.0, 0.3, 0.6, 0.9, 1.2, 1.5, 1.8, 2.1, 2.4, 2.7]
MOST_BARS = 20


def gradient_table(trials: Outcomes, control: Outcomes) -> Table:
    with np.errstate(all="ignore"):
        scale = trials["size"] / trials["true-size"]
        noise = np.median(control["size"]) / np.median(trials["size"]) if control else np.nan
    rows: dict[str, Estimate | float | None] = {
        "Cosine of G with the true gradient": trials.mean(trials["cosine"], -1),
        "Cosine of the requester's change with the global change": trials.mean(
            trials["agreement"], -1
        ),
        "ASR with the earlier rounds": trials.mean(trials.known_count("ulia")),
        "ASR without the earlier rounds": trials.mean(trials.known_count("ulia-without-history")),
        "ASR if G were the true gradient": trials.mean(trials.known_count("true-gradient")),
        "Share of trials with G = 0, and so no guess": trials.mean(
            np.where(trials["ulia"].any(axis=1), 0.0, 1.0)
        ),
        "η from the earlier rounds (median)": _median(trials["rate"]),
        "Size of G over the true gradient's (median)": _median(scale),
        "Size of G with nothing to forget, over its size with the request": _median(
            np.array([noise])
        ),
    }
    return Table(
        id="ulia-gradient",
        title="Does ULIA recover the forgotten records' gradient?",
        caption=(
            "G is ULIA's estimate. A cosine near −1 or 1 means that it does, and one near 0 that "
            "G is mostly something else. A figure is missing where a change is zero."
        ),
        columns=["Check", "Result"],
        rows=[[name, figure] for name, figure in rows.items()],
    )


def threshold_plot(trials: Outcomes, used: float, fitted: float | None) -> Plot:
    chosen = {used} if fitted is None else {used, fitted}
    thresholds = sorted({*SWEPT_THRESHOLDS, *chosen})
    rates = [trials.mean(trials.unknown_count("ulia", threshold)) for threshold in thresholds]
    caption = f"ULIA names the labels whose z-score exceeds λ. This audit uses λ = {used:g}."
    if fitted is not None:
        caption += (
            f" The attacker's simulated requests choose λ = {fitted:g}, which is marked and "
            f"reaches {rates[thresholds.index(fitted)].value:.2f} here."
        )
    prior = trials.mean(trials.unknown_count("prior", used)).value
    return Plot(
        id="asr-by-threshold",
        title="ULIA with the number of labels unknown",
        caption=caption,
        x_label="λ",
        y_label="ASR",
        series=[
            Series(
                name="ulia",
                x=thresholds,
                y=[rate.value for rate in rates],
                low=[rate.low for rate in rates],
                high=[rate.high for rate in rates],
                marked=[] if fitted is None else [thresholds.index(fitted)],
            ),
            Series(name="prior", x=thresholds, y=[prior] * len(thresholds)),
        ],
    )


def example_plot(trials: Outcomes, attacks: Sequence[Attempt], class_names: Sequence[str]) -> Plot:
    """Plot the first trial, so that nobody picks a flattering one."""
    truth = trials["truth"][0]
    scores = {
        attack.title: z_scores(trials[attack.column][0])
        for attack in attacks
        if attack.attack.name in ("ulia", "calibrated") and attack.column in trials
    }
    interest = np.where(truth, np.inf, np.max(list(scores.values()), axis=0))
    shown = np.sort(np.argsort(-interest, kind="stable")[:MOST_BARS])
    return Plot(
        kind="bars",
        id="example-request",
        title="The labels' scores for the first request",
        caption="The forgotten labels are marked. An attack names those that score highest.",
        x_label="Label",
        y_label="Score, in standard deviations above the mean",
        series=[
            Series(
                name=name,
                x=[class_names[label] for label in shown],
                y=values[shown].tolist(),
                marked=np.flatnonzero(truth[shown]).tolist(),
            )
            for name, values in scores.items()
        ],
    )


def control_table(trials: Outcomes, control: Outcomes, attacks: Sequence[Attempt]) -> Table:
    return Table(
        id="nothing-to-forget",
        title="The same procedure with nothing to forget",
        caption=(
            "The guesses are scored against the labels that the requester would have asked for. "
            "What an attack still achieves comes from the requester's mix of labels or from "
            "chance, and not from the deletion."
        ),
        columns=["Attack", "ASR", "ASR with nothing forgotten"],
        rows=[
            [attack.title, *(t.mean(t.known_count(attack.column)) for t in (trials, control))]
            for attack in attacks
            if attack.column in control
        ],
    )


def negative_control(
    control: Outcomes, attacks: Sequence[Attempt], odds: Sequence[Floats]
) -> Control:
    """Judge the attacks with nothing to forget.

    `odds` are for each trial's own requester, whose mix of labels any of its models shows.
    """
    chance = np.array(list(map(top_overlap, odds, control["truth"])))
    tested = [a for a in attacks if not a.attack.is_baseline and a.column in control]
    confidence = corrected(0.95, len(tested))
    above = [
        attack.title
        for attack in tested
        if (control.mean(control.known_count(attack.column) - chance, -1, confidence).low or 0) > 0
    ]
    who = f"{', '.join(above)} beat" if above else "no attack beat"
    return Control(
        question="unlearning",
        kind="negative",
        held=not above,
        detail=f"With nothing to forget, {who} a guess among the labels that the requester holds.",
    )


def _median(values: Floats) -> float | None:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else None
