"""The description of the attribute question, and its table."""

from typing import Annotated

from pydantic import Field

from fedaudit.federation.guarantee import HONEST
from fedaudit.questions.question import Limit, Metric, Phrases, Question
from fedaudit.support.settings import MAX_RECORDS, Settings


class AttributeSettings(Settings):
    """Can an observer read a hidden column of a record that it otherwise knows?"""

    columns: Annotated[
        list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=50)
    ]
    """The columns to hide, one at a time: inputs of a table, or the label."""
    records: Annotated[int, Field(ge=10, le=MAX_RECORDS)] | None = None
    """The most records that are asked about. By default, 24,000 over the number of values."""


ATTRIBUTE_GAIN = Metric(
    "attribute_gain",
    "attribute gain",
    chance=0.0,
    limit=Limit(
        "max_attribute_gain",
        "For attribute inference: how much more often a member's hidden value may be read.",
        default=0.05,
    ),
    phrases=Phrases(
        statement=(
            "Of 100 records that were trained on, {who} reads the hidden {target} of {count} more "
            "than of 100 that were not."
        ),
        result="reads {count} more",
        full_result="reads the hidden value of {count} more in 100",
        allowed="read the hidden value of {limit_count} more records in 100",
        definition=(
            "The attribute gain is the share of members whose hidden value is guessed, less that "
            "share of the records that were not trained on. What can be guessed of anybody is no "
            "leak."
        ),
    ),
)

ATTRIBUTE = Question(
    name="attribute",
    wording="Can a hidden column be read?",
    settings=AttributeSettings,
    observers=HONEST,
    metrics=(
        ATTRIBUTE_GAIN,
        Metric("right_for_members", "right for members", decimals=1, is_percentage=True),
        Metric("right_for_non_members", "right for non-members", decimals=1, is_percentage=True),
        Metric("imputation", "right by imputation", decimals=1, is_percentage=True),
    ),
    game="fedaudit.questions.attribute.game:AttributeGame",
    secret="record",
)
