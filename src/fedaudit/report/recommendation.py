"""What a search came to: its report, and the spec of its choice."""

import json
import math
import tomllib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import tomli_w

from fedaudit.audit.proof_search import TUNING_SEEDS, ProofOutcome, Tuned
from fedaudit.audit.recommend import MARGIN, SCREENING_REFERENCES, Outcome, Trial, is_of_use
from fedaudit.audit.remedies import UNCHANGED, SpecChange, repeats_for
from fedaudit.audit.spec import Spec
from fedaudit.data.naming import plural
from fedaudit.questions.results import AuditResult, Cell, Recommendation
from fedaudit.report.content.arms import summarise_arms, utility_of
from fedaudit.report.folder import JSON
from fedaudit.report.formatting import capitalised, joined, observer_name, sentence, without_nulls
from fedaudit.site import deployment
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Plot, Series, Table
from fedaudit.support.outputs import FileKind, is_edited_after
from fedaudit.support.paths import moved, without_folders

SPEC_NAME = "recommended.toml"
_READS_RECORDS = (
    "The search itself read the records many times, and no ε accounts for that. To keep the "
    "settings clear of them, search on public or made-up records."
)


def _is_unsealed_spec(path: Path) -> bool:
    """Tell whether release 0.2 wrote the spec, together with the report beside it."""
    text, report = path.read_text(encoding="utf-8"), path.with_name(JSON)
    is_backed = json.loads(report.read_bytes())["recommendation"]["is_found"]
    is_as_dumped = tomli_w.dumps(tomllib.loads(text)) == text
    return is_backed and is_as_dumped and not is_edited_after(path, [report])


RECOMMENDED_SPEC = FileKind("recommended spec", _is_unsealed_spec)


def check_files(out: Path, inputs: Collection[Path]) -> None:
    """Raise `InputError` unless the chosen spec and the files for the sites may be written."""
    RECOMMENDED_SPEC.check(out / SPEC_NAME, inputs)
    deployment.check_deployment(out, inputs)


def result_of(outcome: Outcome, spec: Spec) -> AuditResult:
    """Return the audit of the choice or, without one, the most telling one of the spec as it is."""
    chosen = outcome.confirmed
    shown = chosen or [trial for trial in outcome.trials if trial.change == UNCHANGED][-1]
    if chosen is None:
        advice = [*_no_choice(outcome, spec), *_why_no_proof(outcome)]
    elif outcome.is_proven:
        advice = [*_proven_choice(chosen, outcome), *_beside_the_proof(outcome)]
    else:
        advice = [*_unbroken_choice(chosen, outcome.trials), *_why_no_proof(outcome)]
    advice.append(_READS_RECORDS)
    if outcome.untried:
        advice.append(f"The search ran out of time before it tried {joined(outcome.untried)}.")
    recommendation = Recommendation(
        is_found=chosen is not None,
        is_proven=outcome.is_proven and not _unproven_cells(shown),
        federation=dict(shown.change.federation),
        model=dict(shown.change.model),
        defense=dict(shown.change.defense) if shown.change.defense else None,
        advice=advice,
        trade_off=_trade_off(outcome),
        utility_by_epsilon=_utility_by_epsilon(outcome.tuning),
        untried=list(outcome.untried),
    )
    result = shown.result.model_copy(update={"recommendation": recommendation})
    return without_folders(result, spec, spec.base)


def write_spec(outcome: Outcome, spec: Spec, folder: Path) -> None:
    """Write the chosen spec and the files for the sites, in place of an earlier search's."""
    deployment.remove_deployment(folder)
    if (chosen := outcome.confirmed) is None:
        RECOMMENDED_SPEC.remove(folder / SPEC_NAME)
        return
    change, path = chosen.change, folder / SPEC_NAME
    tables = change.applied_to(spec, chosen.seed)
    if not outcome.is_proven:
        tables["repeats"] = repeats_for(spec)
    text = tomli_w.dumps(moved(without_nulls(tables), spec.base, folder))
    RECOMMENDED_SPEC.write(path, f"{text}\n# {RECOMMENDED_SPEC.seal}\n".encode())
    if change.defense and "planned_size" in change.defense:
        alone = outcome.tuning.with_own_noise
        clients = chosen.result.provenance.clients or spec.federation.clients
        own_noise = alone.change if alone and change.defense.get("shared_noise") else None
        deployment.write_deployment(spec, path, clients, chosen.seed, change, own_noise)


def trial_line(trial: Trial | Tuned) -> str:
    """Return a line that tells the user what the search has just learnt."""
    if isinstance(trial, Tuned):
        return f"Tuning {trial.change}: {trial.utility.title} {trial.utility.text(trial.value)}"
    utility = utility_of(trial.arm)
    stage = "Confirming" if trial.is_full else "Trying"
    figure = utility.style.value(utility.estimate.value)
    return (
        f"{stage} {trial.change}, seed {trial.seed}: {trial.arm.verdict}, {utility.name} {figure}"
    )


def _unproven_cells(trial: Trial) -> list[Cell]:
    return [cell for cell in trial.arm.cells if cell.verdict and not cell.rests_on_proof]


def _cost(tuning: ProofOutcome) -> str:
    assert tuning.best
    assert tuning.unchanged
    utility = tuning.best.utility
    before, after = (utility.text(own.value) for own in (tuning.unchanged, tuning.best))
    return f"{utility.title} goes from {before} to {after}"


def _proven_choice(chosen: Trial, outcome: Outcome) -> Iterator[str]:
    yield f"Of the ways tried, this meets the policy by proof at the least cost: {chosen.change}."
    yield f"With all the clients' records, {_cost(outcome.tuning)}."
    if questions := dict.fromkeys(cell.question for cell in _unproven_cells(chosen)):
        yield f"The proof does not cover all of {joined(questions)}. There, no attack broke it."


def _beside_the_proof(outcome: Outcome) -> Iterator[str]:
    if (alone := outcome.tuning.with_own_noise) is not None:
        figure = alone.utility.text(alone.value)
        yield f"With no secure aggregation, the best proven {alone.utility.title} is {figure}."
    if outcome.unbroken is not None:
        utility = utility_of(next(t for t in outcome.trials if t.change == outcome.unbroken).arm)
        yield (
            f"The best that merely was not broken is {outcome.unbroken}, with {utility.name} "
            f"{utility.style.value(utility.estimate.value)} in its audit. A better attack could "
            "overturn that pass."
        )
    elif outcome.trials:
        yield "Of the changes without such a proof that were tried, none passed."


def _why_no_proof(outcome: Outcome) -> Iterator[str]:
    tuning = outcome.tuning
    if tuning.best is None:
        yield f"No proof was found. {sentence(tuning.obstacle or '')}"
    elif outcome.proof_audit is None:
        yield f"A proof takes ε = {tuning.best.epsilon:g}, at which {_cost(tuning)}."
    else:
        reasons = " ".join(outcome.proof_audit.result.reasons[:1])
        yield f"The best training with a proof did not pass its audit. {reasons}".strip()


def _unbroken_choice(chosen: Trial, trials: Sequence[Trial]) -> Iterator[str]:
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
    yield (
        f"It passed {plural(len(own), 'quick audit')}, and then this full one on a new draw of the "
        "records. No proof keeps a better attack within the limits."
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
    """Return each audited change: the proven one, the best that was not broken, then the rest."""
    by_change: dict[SpecChange, list[Trial]] = {}
    for trial in (*filter(None, [outcome.proof_audit]), *outcome.trials):
        by_change.setdefault(trial.change, []).append(trial)
    first = next(iter(by_change.values()))[0]
    utility = utility_of(first.arm)
    leaks = summarise_arms(first.result)[0].leaks
    questions = {leak.question.name: leak.question for leak in leaks if leak.verdict}
    roles = {outcome.unbroken: "Best that was not broken: "}
    if outcome.is_proven:
        roles[first.change] = "Best with a proof: "

    def rank(own: list[Trial]) -> tuple[bool, bool, float]:
        is_proven = outcome.is_proven and own[0] is first
        return is_proven, own[0].change in roles, utility.sign * (own[0].utility.value or 0)

    rows: list[list[str | int | float | Estimate | None]] = [
        [
            capitalised(f"{roles.get(own[0].change, '')}{own[0].change}"),
            own[0].utility.estimate,
            *(_strongest(own[0], name) for name in questions),
            ", ".join(map(_verdict_of, own)),
        ]
        for own in sorted(by_change.values(), key=rank, reverse=True)
    ]
    return Table(
        id="recommendation",
        title="What each change costs",
        caption=" ".join(
            [
                f"The figures are those of a quick audit, with at most {SCREENING_REFERENCES} "
                "references, which leaves out half of the records in question. A change that "
                "costs utility and has no proof has to pass on every seed, against limits that "
                f"are {MARGIN:.0%} nearer to guessing.",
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


def _verdict_of(trial: Trial) -> str:
    if trial.arm.verdict == "pass" and not _unproven_cells(trial):
        return "pass by proof"
    return f"{trial.arm.verdict} in full" if trial.is_full else str(trial.arm.verdict)


def _utility_by_epsilon(tuning: ProofOutcome) -> Plot | None:
    if not (tuning.best and tuning.unchanged):
        return None
    epsilons = [own.epsilon for own in tuning.curve]

    def line(name: str, points: Sequence[Tuned], marked: Sequence[int] = ()) -> Series:
        values = [own.value if math.isfinite(own.value) else None for own in points]
        return Series(name=name, x=epsilons, y=values, marked=list(marked))

    heading = tuning.best.utility.heading
    return Plot(
        id="utility-by-epsilon",
        title=f"{heading} against ε",
        caption=(
            f"The star is the largest ε that proves the policy's limits. Each point is the mean of "
            f"{TUNING_SEEDS} trainings on all the clients' records, with the settings that were "
            f"tuned at the star in {plural(tuning.trainings, 'training')}."
        ),
        x_label="ε",
        y_label=heading,
        log_x=True,
        series=[
            line("DP-SGD", tuning.curve, [tuning.curve.index(tuning.best)]),
            line("As it is", [tuning.unchanged] * len(epsilons)),
        ],
    )


def _strongest(trial: Trial, question: str) -> Estimate | None:
    leaks = summarise_arms(trial.result)[0].leaks
    judged = [leak.main for leak in leaks if leak.question.name == question and leak.verdict]
    return judged[-1].estimate if judged and judged[-1] else None
