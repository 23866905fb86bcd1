"""The description of the unlearning question."""

from fedaudit.questions.question import Limit, Metric, Question
from fedaudit.unlearning.settings import UnlearningSettings

ASR_OVER_PRIOR = Metric(
    "asr_over_prior",
    "ASR over prior",
    chance=0.0,
    limit=Limit(
        "max_asr_over_prior",
        "For unlearning: by how much an attack may beat the best guess that looks at no model.",
    ),
)

UNLEARNING = Question(
    name="unlearning",
    wording="What was asked to be forgotten?",
    settings=UnlearningSettings,
    observers=("participant", "server"),
    metrics=(
        ASR_OVER_PRIOR,
        Metric("asr", "ASR"),
        Metric("asr_unknown_count", "ASR, count unknown"),
    ),
    game="fedaudit.questions.unlearning.game:UnlearningGame",
)
