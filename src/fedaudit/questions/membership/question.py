"""The description of the membership question."""

from fedaudit.federation.guarantee import OBSERVERS
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.question import AUC, EPSILON_BOUND, Limit, Metric, Question

TPR = Metric(
    "tpr_at_1pct_fpr",
    "TPR at 1% FPR",
    chance=0.01,
    limit=Limit(
        "max_tpr_at_1pct_fpr",
        "For membership. Guessing reaches 0.01, and 1 switches the limit off.",
        default=0.05,
    ),
)

MEMBERSHIP = Question(
    name="membership",
    wording="Was this {unit} trained on?",
    settings=MembershipSettings,
    observers=OBSERVERS,
    metrics=(
        AUC,
        TPR,
        Metric("tpr_at_0.1pct_fpr", "TPR at 0.1% FPR", chance=0.001),
        Metric("f1", "F1"),
        Metric("f1_unaware", "F1, unaware of the defence"),
        EPSILON_BOUND,
    ),
    game="fedaudit.questions.membership.simulated:SimulatedMembershipGame",
)
