"""The description of the participation question."""

from fedaudit.questions.participation.settings import ParticipationSettings
from fedaudit.questions.question import EPSILON_BOUND, Question, auc_of

PARTICIPATION = Question(
    name="participation",
    wording="Did this site take part?",
    settings=ParticipationSettings,
    observers=("outsider", "participant"),
    metrics=(auc_of("trainings {target} took part in"), EPSILON_BOUND),
    game="fedaudit.questions.participation.game:ParticipationGame",
    known_to=("server",),
    states_coverage=True,
    secret="client",
    sources=("simulation",),
)
