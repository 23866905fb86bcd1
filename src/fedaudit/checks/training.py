"""Whether the audited model is one that has learnt, and has learnt only in the audited training."""

from collections.abc import Iterator

import numpy as np

from fedaudit.checks.check import Check
from fedaudit.federation.records import Records
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import Judgement
from fedaudit.questions.membership.controls import ranks_members_higher
from fedaudit.sources.finished import FinishedModel
from fedaudit.sources.recorded.run import RecordedRun
from fedaudit.support.seeding import stream

_MOST_COMPARED = 4000
_FINISHED_MODEL = "To audit a finished model, run `fedaudit model WEIGHTS SPEC`."
_TRAINED_START = {
    "simulation": "The starting weights already fit the training records better than the test "
    "records, so those that a coin leaves out are members all the same. model.weights is only "
    f"where the simulated training starts. {_FINISHED_MODEL}",
    "recording": "The first recorded model already fits members better than held-out records, so "
    "training may have begun before the recording. Record the run from its first round.",
    "model": "The starting weights already fit members better than non-members, and references "
    "start from them. Set model.weights to the weights from before any training on these records.",
}


def _diverged(arm: Arm) -> Iterator[str]:
    if isinstance(run := arm.source, RecordedRun) and run.inspection.diverged_in is not None:
        yield (
            f"Training diverged by round {run.inspection.diverged_in}, so only earlier models "
            "were attacked."
        )


def _guessing(arm: Arm, judgement: Judgement) -> Iterator[str]:
    for figure in judgement.utilities[:1]:
        if figure.value is None or figure.chance is None or figure.beats_chance:
            continue
        text = arm.model.task.utilities[figure.name].text
        guess = "guessing the largest class" if figure.name == "accuracy" else "guessing"
        # At a site, what guessing reaches can count a few records.
        level = "" if arm.real_run else f", {text(figure.chance)}"
        yield (
            f"The model's {figure.title}, {text(figure.value)}, is not clearly better than "
            f"{guess}{level}. A model that has learnt more may leak more: check its inputs, or "
            "train it longer."
        )


def _short_of_utility(arm: Arm, judgement: Judgement) -> Iterator[str]:
    policy = arm.spec.policy
    if policy is None:
        return
    if policy.min_utility is None:
        if isinstance(arm.source, FinishedModel):
            yield (
                "A model that is fed wrongly seems to leak nothing. Set policy.min_utility to what "
                "you know this model reaches, so that the audit can tell."
            )
        return
    for figure in judgement.utilities[:1]:
        if not figure.reaches(policy.min_utility):
            reached = "unknown" if figure.value is None else f"{figure.value:.3g}"
            yield (
                f"The model's {figure.title} is {reached}, and policy.min_utility expects "
                f"{policy.min_utility:g}."
            )


def _rival_outputs(arm: Arm) -> Iterator[str]:
    if (count := arm.model.rival_outputs) > 1:
        yield (
            f"The model returns {count} tensors that could be its predictions, and the attacks "
            'read only the first. Return the one that is served in a dict under "logits".'
        )


def _trained_start(arm: Arm) -> Iterator[str]:
    if not arm.model.start:
        return
    dataset, network = arm.dataset, arm.recipe.network(0, "cpu")
    rng = stream(0, "starting weights")
    sides = [rng.permutation(side)[:_MOST_COMPARED] for side in (dataset.train, dataset.test)]
    records = Records.of(dataset, np.concatenate(sides))
    signal = network.measure(network.task.signal, network.initial, records)[:, 0]
    members = np.arange(len(records)) < len(sides[0])
    if ranks_members_higher(signal, records.labels, members, dataset.units[records.rows]):
        yield _TRAINED_START[arm.source.kind]


CHECKS = (
    Check(
        "training-converged",
        "not-what-ran",
        "No training diverged.",
        before=_diverged,
        always_shown=True,
    ),
    Check(
        "beats-guessing",
        "weak-attacks",
        "The model is clearly better than guessing.",
        "proof",
        after=_guessing,
        always_shown=True,
    ),
    Check(
        "expected-utility",
        "not-what-ran",
        "The model reaches `policy.min_utility`, which a finished model must have.",
        after=_short_of_utility,
    ),
    Check(
        "one-prediction",
        "weak-attacks",
        "The model returns only one tensor that could be its predictions, or names it.",
        "proof",
        before=_rival_outputs,
        always_shown=True,
    ),
    Check(
        "untrained-start",
        "not-what-ran",
        "The starting weights have not been trained on the members.",
        before=_trained_start,
        about="records",
        always_shown=True,
    ),
)
