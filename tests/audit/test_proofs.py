"""An accounted ε settles what a small sample leaves in doubt, and nothing else."""

import pytest

from fedaudit.audit.proofs import Proofs
from fedaudit.audit.verdict import decide
from fedaudit.federation.guarantee import BEYOND_SERVER, HONEST, Guarantee
from fedaudit.questions.game import CoverageGap, GatedMetric, Judgement
from fedaudit.questions.guarantees import arm_guarantees
from fedaudit.questions.participation.bounds import relations
from fedaudit.questions.participation.game import ParticipationGame
from fedaudit.questions.policy import policy_model
from fedaudit.support.estimate import Estimate
from tests.helpers import audit, plan, tiny_spec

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
        (Proofs([claim(unit="group")], has_groups=True, has_travellers=True), 0),
    ],
)
def test_it_takes_a_small_epsilon_for_the_right_unit_and_observer(proofs, passing):
    assert verdicts(proofs) == ["pass"] * passing + ["inconclusive"] * (3 - passing)


@pytest.mark.parametrize(
    ("defense", "stand_in", "is_proved"),
    [
        ({"name": "local-dp", "epsilon": 0.9}, False, False),
        ({"name": "local-dp", "epsilon": 0.9}, True, True),
        ({"name": "central-dp", "epsilon": 1.8}, True, False),
        ({"name": "central-dp", "epsilon": 1.8}, False, True),
    ],
)
def test_participation_takes_the_epsilon_of_the_game_that_was_played(defense, stand_in, is_proved):
    spec = tiny_spec(
        federation={"records_per_client": 20, "rounds": 1},
        defenses=[defense],
        participation={"stand_in": stand_in},
    )
    arm = plan(spec).arms[-1]
    (game,) = (game for game in arm.games if isinstance(game, ParticipationGame))
    games = [relations(arm.arm, pair) for pair in game._pairs]
    proofs = Proofs.on(arm.arm.dataset, arm_guarantees(arm.arm))
    policy = policy_model()(max_epsilon=1.0)
    assert bool(proofs.of("participation", "outsider", policy, games)) == is_proved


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
