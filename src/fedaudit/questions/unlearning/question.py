"""The description of the unlearning question."""

from fedaudit.questions.question import Breakdown, Limit, Metric, Phrases, Question
from fedaudit.unlearning.settings import UnlearningSettings

ASR_OVER_PRIOR = Metric(
    "asr_over_prior",
    "ASR over prior",
    chance=0.0,
    limit=Limit(
        "max_asr_over_prior",
        "For unlearning: by how much an attack may beat the best guess that looks at no model.",
        default=0.1,
    ),
    margin=0.2,
    lead_of="asr",
    phrases=Phrases(
        statement=(
            "At naming the labels that were to be forgotten, {who} scores {count} out of 100; "
            "guessing without the model scores {chance_count}."
        ),
        result="scores {count}",
        allowed="beat guessing at forgotten labels by {limit_count} points",
        definition="ASR over prior is the lead over a guess that looks at no model.",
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
    game="fedaudit.questions.unlearning.game:unlearning_game",
    sources=("simulation", "recording"),
    breakdown=Breakdown(
        "What a deletion request gives away",
        ("method", "level"),
        "Each attack's ASR: the overlap between the labels that it names and those that were to "
        "be forgotten, from 0 to 1. Only a lead over the chance columns is a leak.",
    ),
)
