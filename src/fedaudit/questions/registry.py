"""The questions, in the order of a report, and the games that are played beside theirs."""

from fedaudit.questions.membership.question import MEMBERSHIP
from fedaudit.questions.participation.question import PARTICIPATION
from fedaudit.questions.question import Question
from fedaudit.questions.unlearning.question import UNLEARNING

QUESTIONS: dict[str, Question] = {
    question.name: question for question in (MEMBERSHIP, PARTICIPATION, UNLEARNING)
}

DEFENSE_GAMES = {"augmixcloak": "fedaudit.questions.cloak.game:CloakGame"}
"""For a defence with checks of its own, the game that is made from its arm and the defence."""


def register(question: Question) -> None:
    """Add a question. Specs that are loaded afterwards take its table and its policy keys."""
    if QUESTIONS.setdefault(question.name, question) is not question:
        raise ValueError(f"There is a question named '{question.name}' already")
