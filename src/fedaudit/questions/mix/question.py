"""The description of the question about a site's mix, and its table."""

from typing import Annotated

from pydantic import Field

from fedaudit.questions.question import Limit, Metric, Phrases, Question
from fedaudit.support.settings import MAX_REPETITIONS, Positive, Settings


class MixSettings(Settings):
    """Can an observer read a site's mix of classes, such as its rate of an outcome?"""

    trials: Annotated[int, Field(ge=4, le=MAX_REPETITIONS)] = 20
    """The federations that are judged. The attacker trains as many again to calibrate itself."""
    concentration: Positive = 10.0
    """How alike the sites' mixes are drawn: a rate of 0.5 varies by 0.5 / √(concentration + 1)."""


MIX_GAIN = Metric(
    "mix_gain",
    "gain on a site's mix",
    chance=0.0,
    limit=Limit(
        "max_mix_gain",
        "For a site's mix: the share of guessing's error that an observer may remove.",
        default=0.3,
    ),
    margin=0.3,
    phrases=Phrases(
        statement="Asked for a site's mix of classes, {who} is {count}% nearer than guessing is.",
        result="is {count}% nearer than guessing",
        full_result="is {count}% nearer to a site's mix than guessing",
        allowed="be {limit_count}% nearer to a site's mix than guessing",
        definition=(
            "The gain is the share of guessing's error that the attack removes, so 0 is guessing "
            "and 1 is the exact mix. An ε for records or patients does not bound it, since the mix "
            "belongs to the site as a whole."
        ),
    ),
)

MIX = Question(
    name="mix",
    wording="What is this site's mix of classes?",
    settings=MixSettings,
    observers=("outsider", "participant", "server"),
    metrics=(MIX_GAIN,),
    game="fedaudit.questions.mix.game:MixGame",
    secret="client",
    sources=("simulation",),
)
