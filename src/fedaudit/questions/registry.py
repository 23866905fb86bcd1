"""The questions, in the order of a report, and the games that are played beside theirs."""

from fedaudit.questions.attribute.question import ATTRIBUTE
from fedaudit.questions.membership.question import MEMBERSHIP
from fedaudit.questions.mix.question import MIX
from fedaudit.questions.participation.question import PARTICIPATION
from fedaudit.questions.question import Question
from fedaudit.questions.reconstruction.question import RECONSTRUCTION
from fedaudit.questions.unlearning.question import UNLEARNING

QUESTIONS: dict[str, Question] = {
    question.name: question
    for question in (MEMBERSHIP, PARTICIPATION, UNLEARNING, RECONSTRUCTION, ATTRIBUTE, MIX)
}

DEFENSE_GAMES = {"augmixcloak": "fedaudit.questions.cloak.game:CloakGame"}
"""For a defence with checks of its own, the game that is made from its arm and the defence."""

NEVER_TESTED = (
    "A participant that alters its models, or a server that alters them to learn who is a member.",
    "What a site's own code could hide within a model, or send by another way than the framework.",
    "The security of machines, networks and logs, and attacks that have yet to be invented.",
)
"""The risks that none of these questions covers. Every report lists them."""


def register_question(question: Question) -> None:
    """Add a question. Specs that are loaded afterwards take its table and its policy keys.

    Args:
        question: Its description, under a name that no other question has.
    """
    if QUESTIONS.setdefault(question.name, question) is not question:
        raise ValueError(f"There is a question named '{question.name}' already")
