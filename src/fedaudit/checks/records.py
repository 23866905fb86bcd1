"""Whether the members and the non-members are what the audit takes them for."""

from collections.abc import Iterator

from fedaudit.checks.check import Check, unless_simulated
from fedaudit.data.twins import twin_warning
from fedaudit.questions.arm import Arm
from fedaudit.support.seeding import stream

_MOST_BLURRED = 0.01


def _near_twins(arm: Arm) -> Iterator[str]:
    # With groups too: twins in different groups show that those are not the people.
    yield from twin_warning(arm.dataset, stream(arm.spec.seed, "data", "twins"))


def _parted_people(arm: Arm) -> Iterator[str]:
    if found := arm.dataset.parted_people:
        yield f'{found} If single records are what you protect, set data.group = "".'


def _other_task(arm: Arm) -> Iterator[str]:
    if found := arm.dataset.other_task:
        yield f"{found} If the model does predict classes, list them in data.classes."


def _shared_inputs(arm: Arm) -> Iterator[str]:
    # With an inputs file, the model that is deployed shares these inputs too.
    if not arm.spec.data.inputs and (share := arm.dataset.blurred_share) > _MOST_BLURRED:
        yield (
            f"For the sake of an ε, rare categories share inputs in {share:.0%} of the training "
            "data. A model with an input for each would leak more. List them in data.categories, "
            "or deploy these very inputs and name their file in data.inputs."
        )


CHECKS = (
    Check(
        "own-inputs",
        "weak-attacks",
        "Hardly any training record has a category without an input of its own.",
        "proof",
        before=_shared_inputs,
        about="records",
        not_for=unless_simulated("The inputs are those that the model was really given."),
    ),
    # No proof waives this: an ε for a record, or for a client with half a person, covers nobody.
    Check(
        "whole-people",
        "not-what-ran",
        "No person's id recurs outside a group, unless `data.group` is empty.",
        before=_parted_people,
        about="records",
        always_shown=True,
    ),
    Check(
        "labels-are-classes",
        "not-what-ran",
        "Classes that look like amounts, lists or masks are listed in `data.classes`.",
        before=_other_task,
        not_for=unless_simulated("The model's own outputs show its task."),
        always_shown=True,
    ),
    Check(
        "no-near-twins",
        "weak-attacks",
        "Few held-out records have a near twin among the training records.",
        "proof",
        before=_near_twins,
        about="records",
        always_shown=True,
    ),
    Check(
        "random-split",
        "weak-attacks",
        "Without the audited model, members look like held-out records.",
        "ledger",
        about="records",
        not_for={"simulation": "Coins decide who is a member."},
        always_shown=True,
    ),
)
