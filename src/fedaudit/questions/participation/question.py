"""The description of the participation question."""

from fedaudit.questions.participation.settings import ParticipationSettings
from fedaudit.questions.question import AUC, EPSILON_BOUND, Question

PARTICIPATION = Question(
    name="participation",
    wording="Did this site take part?",
    settings=ParticipationSettings,
    observers=("outsider", "participant"),
    metrics=(AUC, EPSILON_BOUND),
    game="fedaudit.questions.participation.game:ParticipationGame",
)
