"""An accounted ε settles what a small sample leaves in doubt, and nothing else."""

import pytest

from fedaudit.audit.proofs import Proofs
from fedaudit.audit.verdict import decide
from fedaudit.federation.guarantee import BEYOND_SERVER, HONEST, Guarantee
from fedaudit.questions.game import CoverageGap, GatedMetric, Judgement
from fedaudit.questions.policy import policy_model
from fedaudit.support.estimate import Estimate
from tests.helpers import audit, tiny_spec

POLICY = policy_model()(max_auc=0.6, max_epsilon=2.0)


def claim(epsilon=1.0, unit="record", observers=HONEST):
    return Guarantee(epsilon, 1e-5, unit, "add-or-remove", observers)


def verdicts(proofs, auc=0.5, gaps=()):
    estimate = Estimate(auc, auc - 0.15, auc + 0.15)
    figure = GatedMetric("membership", "outsider", "loss", "auc", lambda _: estimate, 50, "records")
    judgement, cells = (
        Judgement(gated=[figure], gaps=list(gaps)),
        [("membership", o) for o in HONEST],
    )
    return [cell.verdict for cell in decide(judgement, POLICY, cells, 1, proofs).cells]


@pytest.mark.parametrize(
    ("proofs", "passing"),
    [
        (Proofs([claim()]), 3),
        (Proofs([claim(observers=BEYOND_SERVER)]), 2),
        (Proofs([claim(2.1)]), 0),
        (Proofs([claim()], has_groups=True), 0),
        (Proofs([claim(unit="group")], has_groups=True), 3),
        (Proofs([claim()], has_copies=True), 0),
    ],
)
def test_it_takes_a_small_epsilon_for_the_right_unit_and_observer(proofs, passing):
    assert verdicts(proofs) == ["pass"] * passing + ["inconclusive"] * (3 - passing)


def test_it_outweighs_neither_a_leak_nor_a_fault_in_the_audit():
    assert verdicts(Proofs([claim()]), auc=0.8) == ["fail"] * 3
    diverged = CoverageGap("membership", "outsider", "It diverged.")
    assert verdicts(Proofs([claim()]), gaps=[diverged]) == ["inconclusive"] * 3


@pytest.mark.slow
def test_a_hundred_records_have_a_way_to_a_pass():
    spec = tiny_spec(
        data={"limit": 125},
        federation={"clients": 1},
        defenses=[{"name": "dp-sgd", "epsilon": 1.0}],
        membership={"reference_models": 2},
        policy={"max_auc": 0.6},
    )
    assert audit(spec).verdict == "inconclusive"
    report = audit(spec | {"policy": {"max_auc": 0.6, "max_epsilon": 1.0}})
    assert report.verdict == "pass", report.reasons
    assert all(cell.rests_on_proof for cell in report.arms[1].cells)
    assert "by proof" in report.to_markdown()
