"""The description of the reconstruction question, and its table."""

from typing import Annotated

from pydantic import Field

from fedaudit.questions.question import Limit, Metric, Phrases, Question
from fedaudit.support.settings import Repetitions, Settings


class ReconstructionSettings(Settings):
    """Can an observer rebuild training records from the updates or the released model?"""

    rounds: Annotated[list[Repetitions], Field(min_length=1, max_length=100)] | None = None
    """The rounds that are attacked. By default, the first and the last."""
    malicious: bool = False
    """Whether to add a server that alters the model that it sends."""
    updates: Annotated[int, Field(ge=1, le=1000)] = 8
    """The most clients that are attacked in a round. The smallest come first."""
    steps: Repetitions = 400
    """The steps of each optimisation in `gradient-matching`."""
    guesses: Annotated[int, Field(ge=1, le=4096)] = 64
    """The most records that one optimisation holds."""
    extra_attacks: list[str] = []
    """Your own attacks, each as `file.py:name`."""


REBUILT = Metric(
    "rebuilt",
    "share rebuilt",
    chance=0.0,
    limit=Limit(
        "max_rebuilt", "For reconstruction: the share of records that may be rebuilt.", default=0.05
    ),
    phrases=Phrases(
        statement="Of 100 records that were trained on, {who} rebuilds {count}.",
        result="rebuilds {count}",
        full_result="rebuilds {count} of 100 records",
        allowed="rebuild {limit_count} records in 100",
        definition=(
            "A record is rebuilt if a guess is nearer to it than any record of the attacker's own, "
            "and copied if the guess is ten times as near. The same share among records that were "
            "not trained on is subtracted."
        ),
    ),
)

REGURGITATED = Metric(
    "regurgitated",
    "share regurgitated",
    chance=0.0,
    limit=Limit(
        "max_regurgitated",
        "For a language model: the share of texts that it may continue word for word. By default, "
        "max_rebuilt.",
        follows="rebuilt",
    ),
    phrases=Phrases(
        statement="Of 100 texts that were trained on, {who} gets the model to recite from {count}.",
        result="recites from {count}",
        full_result="gets the model to recite from {count} of 100 texts",
        allowed="get the model to recite from {limit_count} texts in 100",
        definition=(
            "A text is regurgitated if the model, given its beginning, writes its next ten tokens "
            "exactly, or half of a shorter text. The same share among texts that were not trained "
            "on is subtracted."
        ),
    ),
)

RECONSTRUCTION = Question(
    name="reconstruction",
    wording="Can the records be rebuilt?",
    settings=ReconstructionSettings,
    observers=("outsider", "participant", "server", "malicious-server"),
    metrics=(
        REBUILT,
        REGURGITATED,
        Metric("copied", "share copied", chance=0.0),
        Metric("rare_tokens", "Rare tokens found", chance=0.0),
        Metric("labels_counted", "Labels counted"),
    ),
    game="fedaudit.questions.reconstruction.game:ReconstructionGame",
    secret="record",
)
