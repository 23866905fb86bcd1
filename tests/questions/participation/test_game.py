"""The participation game from spec to report."""

import numpy as np
import pytest

from fedaudit.questions.participation.trials import ParticipationTrials
from fedaudit.stats.ranking import Ranking
from tests.helpers import auc, audit, faults_of, finding, plan, tiny_spec

ATTACKS = ["shadow-loss", "loss-gap", "trajectory", "update-norm", "noise-scale"]
SKEWED = {
    "partition": "table",
    "counts": [[3] * 10, [3] * 10, [15, 15] + [0] * 8],
    "optimizer": "sgd",
    "learning_rate": 0.3,
}
FEW = {"trials": 10, "calibration_trials": 5}


def spec_of(federation=SKEWED, **tables):
    participation = {"target": 2, **FEW, **tables.pop("participation", {})}
    return tiny_spec(
        data={"limit": 600}, federation=federation, participation=participation, **tables
    )


def exhibit(arm, name):
    return next(exhibit for exhibit in arm.exhibits if exhibit.id == name)


@pytest.fixture(scope="module")
def report():
    noise = {"clip_norm": 1.0, "noise_multiplier": 20.0}
    return audit(
        spec_of(
            defenses=[
                {"name": "metric-privacy", **noise, "noise_multiplier": 0.3},
                {"name": "central-dp", **noise},
            ],
            participation={"trials": 30, "calibration_trials": 10},
            epsilon_audit={"trials": 20},
            policy={"max_auc": 0.75, "arm": "central-dp"},
        )
    )


def test_an_unusual_client_is_found_and_fails_the_policy(report):
    arm = report.arms[0]
    assert [f.attack for f in arm.findings] == ATTACKS
    assert {(f.target, f.unit, f.members, f.non_members) for f in arm.findings} == {
        ("client 2", "trial", 30, 30)
    }
    assert min(auc(arm, "shadow-loss", "outsider").low, auc(arm, "trajectory").low) > 0.8
    assert finding(arm, "trajectory").metrics["epsilon_lower_bound"].value > 1
    assert arm.verdict == "fail"
    assert "client 2 against a stand-in" in arm.reasons[0]


def test_the_size_of_the_noise_betrays_metric_privacy_and_not_central_dp(report):
    _, metric, central = report.arms
    assert metric.guarantee is None
    assert auc(metric, "noise-scale").value > 0.85
    assert auc(central, "noise-scale").low < 0.5 < auc(central, "noise-scale").high
    assert report.verdict == "pass"
    assert [control.held for control in central.controls] == [True, True]


def test_the_report_shows_the_gap_on_both_sides_the_rounds_and_the_claim(report):
    none, metric, central = report.arms
    ((_, present, absent, difference),) = exhibit(none, "loss-gap").rows
    assert present.high < absent.low
    assert difference.value == pytest.approx(present.value - absent.value)
    assert [s for _, _, d, s in exhibit(metric, "rounds").rows] == pytest.approx(
        [0.3 / (3 * d) for _, _, d, s in exhibit(metric, "rounds").rows]
    )
    assert {row[1] for row in exhibit(central, "epsilon-participation").rows} == {
        str(central.guarantee)
    }


def test_where_nothing_is_learnt_the_two_sides_cannot_be_told_apart():
    (arm,) = audit(spec_of(SKEWED | {"learning_rate": 0.0})).arms
    assert {f.metrics["auc"].value for f in arm.findings} == {0.5}


def test_each_client_is_audited_in_turn_and_removed_if_no_record_is_spare():
    defenses = [{"name": "central-dp", "noise_multiplier": 5.0}]
    spec = tiny_spec(
        federation={"rounds": 1, "local_epochs": 1, "client_fraction": 0.7},
        participation={"trials": 3, "calibration_trials": 3},
        defenses=defenses,
        epsilon_audit={"trials": 0},
    )
    none, central = audit(spec).arms
    assert [(f.target, f.attack) for f in none.findings] == [
        (f"client {client}", attack) for client in range(3) for attack in ATTACKS
    ]
    assert "against its removal" in none.findings[0].covers
    assert any("played by removing" in warning for warning in none.warnings)
    assert "for zeroing one client" in exhibit(central, "epsilon-participation").rows[0][1]


def test_without_a_server_a_neighbour_reads_the_targets_own_model():
    (arm,) = audit(spec_of(SKEWED | {"topology": "star", "rounds": 1})).arms
    assert exhibit(arm, "participation-game").rows == [
        ["client 2", "against a stand-in", "client 0"]
    ]
    assert auc(arm, "trajectory").value == 1
    (arm,) = audit(
        spec_of(SKEWED | {"topology": "star", "rounds": 1}, participation={"stand_in": False})
    ).arms
    assert any("see at once" in gap for gap in arm.gaps)


def test_a_query_time_defence_stands_before_the_outsider_alone():
    defenses = [{"name": "confidence-clipping", "max_confidence": 0.11}]
    bare, clipped = (
        next(job for job in arm.jobs() if isinstance(job, ParticipationTrials)).run((), "cpu")
        for arm in plan(spec_of(defenses=defenses, participation={"trials": 2})).arms
    )
    assert [name for name in bare if not np.array_equal(bare[name], clipped[name])] == [
        "shadow-loss/2/signals"
    ]


def test_divergence_is_never_a_pass():
    federation = SKEWED | {"learning_rate": 1e30, "rounds": 1, "local_epochs": 4}
    report = audit(spec_of(federation, policy={"max_auc": 0.99}))
    assert report.verdict == "inconclusive"
    assert "diverged" in report.reasons[0]


def test_more_trials_reuse_the_earlier_ones():
    fewer, more = (set(plan(spec_of(participation={"trials": n})).jobs()) for n in (20, 40))
    assert fewer < more


@pytest.mark.parametrize(("trials", "warns"), [(40, True), (100, False)])
def test_check_warns_of_too_few_trials(trials, warns):
    (arm,) = plan(spec_of(participation={"trials": trials}, policy={"max_auc": 0.6})).arms
    assert any("participation cannot pass" in flag.message for flag in arm.flags) == warns


@pytest.mark.parametrize(
    ("federation", "keys", "said"),
    [
        ({}, {"target": 3}, "from 0 to 2"),
        ({}, {"target": -1}, "from 0 to 2"),
        ({}, {"target": "clinet 1"}, "Use 'client 1'"),
        ({}, {"target": 1.5}, "names no client"),
        ({}, {"attacker": "Client 2"}, "it is the target"),
        ({}, {"stand_in": True}, "too few records are spare"),
        ({"clients": 1}, {}, "one client"),
    ],
)
def test_a_game_that_cannot_be_played_is_refused(federation, keys, said):
    (fault,) = faults_of(spec_of(federation, participation=keys))
    assert fault.startswith("participation")
    assert said in fault


@pytest.mark.parametrize("shared", [0.0, 0.9])
def test_the_interval_holds_although_a_trials_two_sides_are_alike(shared):
    rng, truth, held = np.random.default_rng(0), np.arange(80) < 40, 0
    for _ in range(300):
        noise = shared**0.5 * np.tile(rng.normal(size=40), 2) + rng.normal(
            0, (1 - shared) ** 0.5, 80
        )
        interval = Ranking(noise + 0.7416 * truth, truth).auc()
        held += interval.low <= 0.7 <= interval.high
    assert held >= 0.94 * 300


def test_an_attacker_far_from_the_target_gives_no_pass():
    ring = {"topology": "ring", "clients": 5, "records_per_client": 20, "rounds": 1}
    spec = spec_of(ring, participation={"attacker": 0}, policy={"max_auc": 0.99})
    (arm,) = audit(spec).arms
    assert [cell.verdict for cell in arm.cells] == ["inconclusive"] * 2
    assert "Remove participation.attacker" in arm.reasons[0]
