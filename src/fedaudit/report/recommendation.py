"""What a search came to: its report, and the spec of its choice."""

import json
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

import tomli_w

from fedaudit.audit.recommend import MARGIN, SCREENING_REFERENCES, Outcome, Trial, is_of_use
from fedaudit.audit.remedies import Change
from fedaudit.audit.spec import Spec
from fedaudit.data.naming import plural
from fedaudit.questions.results import AuditResult, Recommendation
from fedaudit.report.content.arms import summarise_arms, utility_of
from fedaudit.report.folder import JSON
from fedaudit.report.formatting import capitalised, joined, observer_name, without_nulls
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Table
from fedaudit.support.outputs import FileKind, is_edited_after
from fedaudit.support.paths import moved, without_folders

SPEC_NAME = "recommended.toml"


def _is_unsealed_spec(path: Path) -> bool:
    """Tell whether release 0.2 wrote the spec, together with the report beside it."""
    text, report = path.read_text(encoding="utf-8"), path.with_name(JSON)
    is_backed = json.loads(report.read_bytes())["recommendation"]["is_found"]
    is_as_dumped = tomli_w.dumps(tomllib.loads(text)) == text
    return is_backed and is_as_dumped and not is_edited_after(path, [report])


RECOMMENDED_SPEC = FileKind("recommended spec", _is_unsealed_spec)


def result_of(outcome: Outcome, spec: Spec) -> AuditResult:
    """The audit of the choice or, without one, the most telling audit of the unchanged spec."""
    chosen, first = outcome.confirmed, outcome.trials[0]
    unchanged = [trial for trial in outcome.trials if trial.change == first.change]
    shown = chosen or unchanged[-1]
    advice = _choice(chosen, outcome.trials) if chosen else _no_choice(outcome, spec)
    recommendation = Recommendation(
        is_found=chosen is not None,
        federation=dict(chosen.change.federation) if chosen else {},
        defense=dict(chosen.change.defense) if chosen and chosen.change.defense else None,
        advice=[
            *advice,
            *["The search ran out of time, so a better change may exist."] * outcome.ran_out,
        ],
        trade_off=_trade_off(outcome),
    )
    result = shown.result.model_copy(update={"recommendation": recommendation})
    return without_folders(result, spec, spec.base)


def write_spec(outcome: Outcome, spec: Spec, folder: Path) -> None:
    """Write the chosen spec or, if there is none, remove the one of an earlier search."""
    if (chosen := outcome.confirmed) is None:
        RECOMMENDED_SPEC.remove(folder / SPEC_NAME)
        return
    tables = without_nulls(chosen.change.applied_to(spec, chosen.seed))
    tables = moved(tables, spec.base, folder)
    text = f"{tomli_w.dumps(tables)}\n# {RECOMMENDED_SPEC.seal}\n"
    RECOMMENDED_SPEC.write(folder / SPEC_NAME, text.encode())


def trial_line(trial: Trial) -> str:
    utility = utility_of(trial.arm)
    stage = "Confirming" if trial.is_full else "Trying"
    figure = utility.style.value(utility.estimate.value)
    return (
        f"{stage} {trial.change}, seed {trial.seed}: {trial.arm.verdict}, {utility.name} {figure}"
    )


def _choice(chosen: Trial, trials: Sequence[Trial]) -> Iterator[str]:
    own = [trial for trial in trials if trial.change == chosen.change and not trial.is_full]
    if chosen.change.words:
        before, after = (utility_of(trial.arm) for trial in (trials[0], own[0]))
        text = before.style.value
        yield f"Of the changes tried, this meets the policy at the least cost: {chosen.change}."
        yield (
            f"On the same records, {before.name} goes from {text(before.estimate.value)} to "
            f"{text(after.estimate.value)}."
        )
    else:
        yield "The federation meets the policy as it is."
    unproved = " It carries no formal guarantee." * (chosen.arm.guarantee is None)
    yield (
        f"It passed {plural(len(own), 'quick audit')}, and then this full one on a new draw of the "
        f"records.{unproved}"
    )


def _no_choice(outcome: Outcome, spec: Spec) -> Iterator[str]:
    first = outcome.trials[0]
    useful = [trial for trial in outcome.trials if is_of_use(trial.utility, first.utility)]
    yield "None of the changes tried is shown to meet the policy with a model that is of use."
    if not useful:
        yield "The model is hardly better than guessing as it is. Improve it first."
        return
    short = [trial for trial in useful if trial.unmet]
    if doubtful := [trial for trial in short if trial.arm.verdict == "inconclusive"]:
        nearest = min(doubtful, key=lambda trial: len(trial.unmet))
        proof = "" if spec.policy and spec.policy.max_epsilon else _BY_PROOF
        yield f"With {nearest.change}, the audit could not tell. More records may settle it{proof}."
    elif short:
        yield "It would take more records at each site, a smaller model or a looser policy."
    for trial in sorted(short, key=lambda trial: len(trial.unmet))[:1]:
        cells = trial.arm.cells
        unmet = {cell.observer for cell in trial.unmet}
        if met := dict.fromkeys(c.observer for c in cells if c.verdict and c.observer not in unmet):
            yield f"With {trial.change}, it is met against {joined(map(observer_name, met))}."


_BY_PROOF = ", and so may a policy that accepts a mathematical guarantee"


def _trade_off(outcome: Outcome) -> Table:
    by_change: dict[Change, list[Trial]] = {}
    for trial in outcome.trials:
        by_change.setdefault(trial.change, []).append(trial)
    utility = utility_of(outcome.trials[0].arm)
    questions = {
        leak.question.name: leak.question
        for leak in summarise_arms(outcome.trials[0].result)[0].leaks
        if leak.verdict
    }
    rows: list[list[str | int | float | Estimate | None]] = [
        [
            capitalised(str(change)),
            own[0].utility.estimate,
            *(_strongest(own[0], name) for name in questions),
            ", ".join(f"{trial.arm.verdict}{' in full' * trial.is_full}" for trial in own),
        ]
        for change, own in sorted(
            by_change.items(), key=lambda pair: -utility.sign * (pair[1][0].utility.value or 0)
        )
    ]
    return Table(
        id="recommendation",
        title="What each change costs",
        caption=" ".join(
            [
                f"The figures are those of a quick audit on the spec's seed, with at most "
                f"{SCREENING_REFERENCES} references. A change that costs utility has to pass on "
                f"every seed, against limits that are {MARGIN:.0%} nearer to guessing.",
                *outcome.refusals,
            ]
        ),
        columns=[
            "Change",
            capitalised(utility.name),
            *(f"{one.title} {one.main_metric.title}" for one in questions.values()),
            "Verdict on each seed",
        ],
        rows=rows,
    )


def _strongest(trial: Trial, question: str) -> Estimate | None:
    leaks = summarise_arms(trial.result)[0].leaks
    judged = [leak.main for leak in leaks if leak.question.name == question and leak.verdict]
    return judged[-1].estimate if judged and judged[-1] else None
