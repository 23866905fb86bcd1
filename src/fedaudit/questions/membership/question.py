"""The description of the membership question."""

from collections.abc import Mapping

from fedaudit.federation.guarantee import HONEST
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.question import EPSILON_BOUND, Limit, Metric, Phrases, Question, auc_of

TPR = Metric(
    "tpr_at_1pct_fpr",
    "TPR at 1% FPR",
    chance=0.01,
    limit=Limit(
        "max_tpr_at_1pct_fpr",
        "For membership. Guessing reaches 0.01, and 1 switches the limit off.",
        default=0.05,
    ),
    decimals=1,
    is_percentage=True,
    phrases=Phrases(
        statement=(
            "Of 100 {units} {which} were trained on, {who} identifies {count}, while wrongly "
            "naming 1 of 100 {which} were not."
        ),
        result="identifies {count}",
        full_result="identifies {count} of 100 {units}",
        allowed="identify {limit_count} members in 100",
        definition=(
            "TPR at 1% FPR is the share of members identified while 1% of the others are wrongly "
            "named."
        ),
        if_unresolved="It cannot show whether a few are fully exposed",
        needed="not trained on",
    ),
)

MOST_EXPOSED = Metric(
    "auc_most_exposed",
    "AUC of the most exposed",
    chance=0.5,
    limit=Limit("max_auc_most_exposed", "For membership of the 2% that are most exposed."),
    is_two_sided=True,
    decimals=3,
    is_of_the_worst_off=True,
    phrases=Phrases(
        statement=(
            "Among the most exposed {units}, {who} tells which of two was trained on {count} times "
            "in 100, where guessing gives 50."
        ),
        result="picks right {count} times among the most exposed",
        full_result="picks right {count} times in 100 among the most exposed",
        allowed="pick right {limit_count} times in 100 among the most exposed",
        definition=(
            "The most exposed are the 2%, and at least 100, whom the attacker's own models show "
            "to be most at risk."
        ),
    ),
)


def _most_site_gain(limits: Mapping[str, float]) -> float | None:
    """Return the gain that the AUC's limit allows, since naming a site is a membership test."""
    return round(2 * limits["auc"] - 1, 10) if "auc" in limits else None


SITE_GAIN = Metric(
    "site_gain",
    "site gain",
    chance=0.0,
    limit=Limit(
        "max_site_gain",
        "For naming the site that holds a record. By default, 2 × max_auc − 1.",
        implied=_most_site_gain,
    ),
    phrases=Phrases(
        statement=(
            "Of 100 records that were trained on, {who} names the right site for {count} more than "
            "of 100 that were not."
        ),
        result="names the right site for {count} more",
        full_result="names the right site for {count} more of 100 records",
        allowed="name the right site for {limit_count} more in 100",
        definition=(
            "The site gain is the share of members whose site is named, less that share of the "
            "records that were not trained on."
        ),
    ),
)

MEMBERSHIP = Question(
    name="membership",
    wording="Was this {unit} trained on?",
    settings=MembershipSettings,
    observers=HONEST,
    metrics=(
        auc_of("{units} was trained on"),
        TPR,
        MOST_EXPOSED,
        SITE_GAIN,
        Metric(
            "tpr_at_0.1pct_fpr", "TPR at 0.1% FPR", chance=0.001, decimals=1, is_percentage=True
        ),
        Metric("f1", "F1"),
        Metric("f1_unaware", "F1, unaware of the defence"),
        EPSILON_BOUND,
    ),
    game="fedaudit.questions.membership.game:MembershipGame",
    secret="record",
)
