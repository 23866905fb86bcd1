"""The tests that the European Data Protection Board's Opinion 28/2024 names in paragraph 55."""

from dataclasses import dataclass

from fedaudit.federation.guarantee import OBSERVERS, Observer

OPINION = "Opinion 28/2024 of the European Data Protection Board, paragraph 55"


@dataclass(frozen=True)
class OpinionTest:
    """One of those tests, and the part of an audit that answers it."""

    name: str
    meaning: str
    question: str
    metric: str
    observers: tuple[Observer, ...] = OBSERVERS
    if_unmeasured: str = "No attack gave a figure."
    """Why it was not run, where the question was asked and no check says why."""


OPINION_TESTS = (
    OpinionTest(
        "Attribute inference",
        "Reading a hidden value of a {unit} who is otherwise known.",
        "attribute",
        "attribute_gain",
    ),
    OpinionTest(
        "Membership inference", "Telling whether a {unit} was trained on.", "membership", "auc"
    ),
    OpinionTest(
        "Regurgitation",
        "Getting the released model to repeat its training text.",
        "reconstruction",
        "regurgitated",
        if_unmeasured="It does not apply, since this model writes no text.",
    ),
    OpinionTest(
        "Model inversion",
        "Rebuilding records from the released model alone.",
        "reconstruction",
        "rebuilt",
        ("outsider",),
        "No attack of this kind applies to this model.",
    ),
    OpinionTest(
        "Reconstruction",
        "Rebuilding records from the models and updates that travel in training.",
        "reconstruction",
        "rebuilt",
        OBSERVERS[1:],
        "It takes the rounds of the training, and only the finished model was audited.",
    ),
)

EXFILTRATION = "Exfiltration", "Data leaving a site beside its model."
EXFILTRATION_CHECKS = ("nothing-else-sent", "every-message-recorded")
"""The first fails if more than a few numbers left, and the second if that is not known."""
