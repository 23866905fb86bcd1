"""A guarantee settles what the attacks leave in doubt, and nothing else."""

from dataclasses import replace
from functools import partial

import pytest

from fedaudit.audit.proofs import Proofs
from fedaudit.audit.verdict import decide
from fedaudit.federation.guarantee import BEYOND_SERVER, HONEST, Guarantee
from fedaudit.privacy.accounting_people import People
from fedaudit.questions.game import Flag, GatedMetric, Judgement
from fedaudit.questions.participation.bounds import relations
from fedaudit.questions.participation.game import ParticipationGame
from fedaudit.questions.policy import policy_model
from fedaudit.support.estimate import Estimate
from tests.audit.test_verdict import normal_interval
from tests.helpers import audit, plan, tiny_spec

POLICY = policy_model()(max_auc=0.6, max_epsilon=2.0)


def claim(epsilon=1.0, unit="record", observers=HONEST):
    return Guarantee(epsilon, 1e-5, unit, "add-or-remove", observers)


def verdicts(proofs, auc=0.5, flags=()):
    estimate = Estimate(auc, auc - 0.15, auc + 0.15)
    figure = GatedMetric("membership", "outsider", "loss", "auc", lambda _: estimate, 50, "records")
    judgement, cells = (
        Judgement(gated=[figure], flags=list(flags)),
        [("membership", o) for o in HONEST],
    )
    return [cell.verdict for cell in decide(judgement, POLICY, cells, 1, proofs).cells]


@pytest.mark.parametrize(
    ("proofs", "passing"),
    [
        (Proofs([claim()]), 3),
        (Proofs([claim(observers=BEYOND_SERVER)]), 2),
        (Proofs([claim(2.1)]), 0),
        (Proofs([claim()], People(has_groups=True)), 0),
        (Proofs([claim(unit="group")], People(has_groups=True)), 3),
        (Proofs([claim(unit="group")], People(has_groups=True, most_sites=2)), 0),
        (Proofs([replace(claim(), sites=2)], People(most_sites=2)), 3),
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
    games = [("participation", relations(arm.arm, pair)) for pair in game._pairs]
    proofs = Proofs.of_arm(arm.arm)
    policy = policy_model()(max_epsilon=1.0)
    assert bool(proofs.of("participation", "outsider", policy, games)) == is_proved


def test_it_outweighs_neither_a_leak_nor_a_fault_in_the_audit():
    assert verdicts(Proofs([claim()]), auc=0.8) == ["fail"] * 3
    diverged = Flag("training-converged", "It diverged.")
    assert verdicts(Proofs([claim()]), flags=[diverged]) == ["inconclusive"] * 3


def test_a_bound_within_the_limits_needs_no_max_epsilon_and_no_figure():
    # For ε = 0.3, no AUC exceeds e^ε / (1 + e^ε) = 0.574, and for ε = 0.5 it is 0.622.
    policy, cells = policy_model()(max_auc=0.6), [("membership", "server")]
    skipped = Judgement.skipped("membership", "outsider", "lira", "it needs references")
    (proven,) = decide(skipped, policy, cells, 1, Proofs([claim(0.3)])).cells
    assert (proven.verdict, proven.rests_on_proof, proven.is_bounded) == ("pass", True, True)
    assert decide(skipped, policy, cells, 1, Proofs([claim(0.5)])).verdict == "inconclusive"
    stricter = policy_model()(max_auc=0.6, max_epsilon=0.2)
    assert decide(skipped, stricter, cells, 1, Proofs([claim(0.3)])).verdict == "inconclusive"


def test_the_luckiest_of_many_figures_overturns_an_accepted_epsilon_but_not_a_bound():
    def figure(value):
        interval = partial(normal_interval, value, 0.05)
        return GatedMetric("membership", "outsider", "loss", "auc", interval, 50, "records")

    # Its 95% interval begins at 0.61, and at 0.54 once it is corrected for the fifty figures.
    judgement = Judgement(gated=[figure(0.71), *[figure(0.5)] * 49])
    cells = [("membership", "outsider")]
    assert decide(judgement, POLICY, cells, 1, Proofs([claim(0.3)])).verdict == "pass"
    assert decide(judgement, POLICY, cells, 1, Proofs([claim(2.0)])).verdict == "inconclusive"


def test_only_the_sites_own_ledger_waives_a_spec_that_does_not_fit():
    misfit = [Flag("spec-fits", "It does not.")]
    assert verdicts(Proofs([claim()]), flags=misfit) == ["inconclusive"] * 3
    assert verdicts(Proofs([claim()], verified=[claim()]), flags=misfit) == ["pass"] * 3


def test_a_leak_beyond_the_bound_refutes_the_claim_whatever_the_policy():
    estimate = Estimate(0.7, 0.68, 0.72)
    figure = GatedMetric("membership", "server", "loss", "auc", lambda _: estimate, 50, "records")

    def verdict(held):
        return decide(Judgement(gated=[figure]), None, [], 1, Proofs([held])).verdict

    assert verdict(claim(0.3)) == "fail"
    assert verdict(claim(0.3, observers=BEYOND_SERVER)) is None
    assert verdict(claim(1.0)) is None


@pytest.mark.slow
def test_a_hundred_records_have_a_way_to_a_pass():
    spec = tiny_spec(
        data={"limit": 125},
        federation={"clients": 1},
        defenses=[{"name": "dp-sgd", "epsilon": 1.0}],
        membership={"reference_models": 2},
        policy={"max_auc": 0.6},
    )
    report = audit(spec)
    assert report.verdict == "pass", report.reasons
    assert all(cell.rests_on_proof for cell in report.arms[1].cells)
    assert "by proof" in report.to_markdown()
