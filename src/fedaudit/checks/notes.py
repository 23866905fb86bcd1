"""What a reader should know beside a verdict, and which leaves a pass standing."""

from collections.abc import Iterator

from fedaudit.checks.check import Check, unless_simulated
from fedaudit.checks.recording import NOT_RECORDED, on_recording
from fedaudit.data.naming import listing
from fedaudit.federation.guarantee import NoGuarantee
from fedaudit.questions.arm import Arm
from fedaudit.questions.guarantees import arm_guarantees
from fedaudit.sources.finished import FinishedModel
from fedaudit.sources.recorded.run import RecordedRun

_FEWEST_IN_A_SUM = 4


def _unjudged_questions(arm: Arm) -> Iterator[str]:
    if policy := arm.spec.policy:
        judged = {question for question, observer in arm.cells if policy.judges(question, observer)}
        for question in arm.questions:
            if question not in judged:
                yield f"The policy does not judge {question}, so the verdict says nothing of it."


def _large_epsilon(arm: Arm) -> Iterator[str]:
    claims = arm_guarantees(arm)
    if not isinstance(claims, NoGuarantee):
        first_of_unit = {claim.unit: claim for claim in reversed(claims)}
        yield from (claim.caveat for claim in reversed(first_of_unit.values()) if claim.caveat)


def _query_defenses(arm: Arm) -> Iterator[str]:
    if names := " and ".join(defense.name for defense in arm.query_defenses):
        yield (
            f"Only outsiders meet {names}. Participants and any server hold the weights, and so "
            "bypass a defence at query time."
        )


def _replaced_loop(arm: Arm) -> Iterator[str]:
    if arm.own_loop and not arm.recipe.setup.training(arm.defenses).runs_own_loop:
        yield (
            "This defence replaces federation.train with a loop of its own, which follows the "
            "other keys of [federation]. The figures are for that loop, and not for yours."
        )


def _small_sum(arm: Arm) -> Iterator[str]:
    if isinstance(arm.source, RecordedRun):
        recording = arm.source.site.recording
        is_summed, count = recording.manifest.secure_aggregation, float(recording.site_count)
    else:
        federation = arm.recipe.federation
        is_summed = federation.secure_aggregation
        count = federation.clients_per_round(len(arm.recipe.client_sizes))
    colluders = arm.recipe.federation.colluders
    if is_summed and (count := max(count - colluders, 1)) < _FEWEST_IN_A_SUM:
        left = " beside the colluders' own" if colluders else ""
        yield (
            f"Secure aggregation hides little in a sum of {count:g}{left}: whoever knows all the "
            "updates but one has that one too."
        )


def _local_layers(run: RecordedRun) -> Iterator[str]:
    if local := sorted(run.site.model.local):
        yield (
            f"The site kept {listing(local, 2)} to itself. Every observer is given their final "
            "values, which a real one lacks, so the figures may overstate the leak."
        )


def _model_alone(arm: Arm) -> Iterator[str]:
    if isinstance(arm.source, FinishedModel):
        yield (
            "With no recording, the audit takes on trust that the listed records were trained on, "
            "that the others were not, and that they are prepared as in training."
        )
        yield (
            "Only the finished model was attacked. Participants and the server saw every round, "
            "and may have learnt far more: record the run to audit them."
        )


CHECKS = (
    Check("sample-size", "note", "The sample is large enough for a pass by measurement.", "proof"),
    Check(
        "every-question-judged",
        "note",
        "The policy judges every question that is asked.",
        before=_unjudged_questions,
    ),
    Check(
        "small-epsilon",
        "note",
        "A stated ε is small enough to rely on.",
        before=_large_epsilon,
        not_for={"model": "A model's weights show no ε."},
    ),
    Check(
        "defense-meets-everyone",
        "note",
        "No defence acts only at query time, where those who hold the weights bypass it.",
        before=_query_defenses,
        not_for=unless_simulated("A real run's model is attacked with no defence at query time."),
    ),
    Check(
        "own-loop-audited",
        "note",
        "No defence replaces your own training function.",
        before=_replaced_loop,
        not_for=unless_simulated("The real training is what is attacked."),
    ),
    Check(
        "large-secure-sum",
        "note",
        f"A secure sum has {_FEWEST_IN_A_SUM} sites or more.",
        before=_small_sum,
        not_for={"model": "A finished model has no rounds."},
    ),
    Check(
        "no-local-layers",
        "note",
        "The observers are given no layer that stayed at the site.",
        before=on_recording(_local_layers),
        not_for=NOT_RECORDED | {"simulation": "Each observer gets only what it would really get."},
    ),
    Check(
        "rounds-audited",
        "note",
        "The rounds of the training are audited, and not only its result.",
        before=_model_alone,
        not_for={
            "simulation": "A simulation has its rounds.",
            "recording": "A recording has its rounds.",
        },
    ),
)
