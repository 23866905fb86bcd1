from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.stats import norm

from fedaudit.attacks.membership.simple import Loss
from fedaudit.audit.reasons import reasons_of
from fedaudit.audit.verdict import decide
from fedaudit.federation.guarantee import HONEST
from fedaudit.questions.game import Flag, GatedMetric, Judgement
from fedaudit.questions.membership.findings import Truth, judge_attack
from fedaudit.questions.policy import policy_model
from fedaudit.questions.results import Control
from fedaudit.sources.positions import AttackAssignment, AttackerPosition
from fedaudit.support.estimate import Estimate
from tests.helpers import plan, tiny_spec

CELLS = [("membership", observer) for observer in HONEST]
POLICY = policy_model()(max_auc=0.6)
RECORDS = 20_000
RNG = np.random.default_rng(0)
COINS, HOLDERS = RNG.random(RECORDS) < 0.5, np.arange(RECORDS) % 10
CHANCE = RNG.normal(size=RECORDS)


def judged(scores):
    names = [f"site {index}" for index in range(10)]
    units, labels = np.arange(RECORDS), np.zeros(RECORDS, int)
    truth = Truth(
        COINS[None], np.ones((1, RECORDS), bool), labels, HOLDERS, units, False, names, "a"
    )
    watch = AttackAssignment(Loss(), "outsider", (AttackerPosition(None, tuple(range(10))),))
    return judge_attack(watch, {"0/scores": scores[None]}, truth)


def normal_interval(value, error, confidence):
    margin = error * norm.ppf((1 + confidence) / 2)
    return Estimate(value, value - margin, value + margin)


def gauge(value, error=0.01, observer="outsider"):
    interval = partial(normal_interval, value, error)
    return GatedMetric("membership", observer, "x", "auc", interval, 1000, "records")


def first_reason(decision):
    return reasons_of(decision, Judgement())[0]


def test_scores_at_chance_pass():
    assert decide(judged(CHANCE), POLICY, CELLS).verdict == "pass"


def test_a_tenth_of_the_members_exposed_fails_although_the_auc_is_within_its_limit():
    judgement = judged(CHANCE + 100 * (COINS & (np.arange(RECORDS) < RECORDS / 10)))
    assert judgement.findings[0].metrics["auc"].value == pytest.approx(0.55, abs=0.01)
    decision = decide(judgement, POLICY, CELLS)
    assert decision.verdict == "fail"
    assert "TPR at 1% FPR" in first_reason(decision)


def test_one_leaking_client_in_ten_fails_and_is_named():
    judgement = judged(np.where(HOLDERS == 7, COINS - 0.5, CHANCE))
    assert judgement.findings[0].metrics["auc"].high < 0.56
    assert judgement.findings[0].clients[0].name == "site 7"
    decision = decide(judgement, POLICY, CELLS)
    assert decision.verdict == "fail"
    assert "(site 7)" in first_reason(decision)


def test_members_who_score_lower_are_a_leak():
    decision = decide(judged(CHANCE - COINS), POLICY, CELLS)
    assert decision.verdict == "fail"
    assert "sign turned" in first_reason(decision)


def test_a_score_that_is_no_number_skips_the_attack_and_cannot_pass():
    judgement = judged(np.where(np.arange(RECORDS) == 5, np.nan, CHANCE))
    assert judgement.findings[0].skipped
    assert decide(judgement, POLICY, CELLS).verdict == "inconclusive"


def test_a_failure_is_corrected_for_the_comparisons():
    near = gauge(0.625)
    assert decide(Judgement(gated=[near]), POLICY, CELLS).verdict == "fail"
    assert (
        decide(Judgement(gated=[near, *[gauge(0.5)] * 20]), POLICY, CELLS).verdict == "inconclusive"
    )
    assert decide(Judgement(gated=[near]), POLICY, CELLS, siblings=20).verdict == "inconclusive"


def test_an_open_interval_says_how_many_more_records_would_settle_it():
    decision = decide(Judgement(gated=[gauge(0.58, 0.04 / 1.96)]), POLICY, CELLS)
    assert decision.verdict == "inconclusive"
    assert first_reason(decision).endswith("About 3,000 more records would settle it.")


def test_an_attack_counts_for_its_observer_and_the_stronger_ones():
    judgement = Judgement(gated=[gauge(0.5), gauge(0.9, observer="participant")])
    assert [cell.verdict for cell in decide(judgement, POLICY, CELLS).cells] == [
        "pass",
        "fail",
        "fail",
    ]
    outsider = decide(judgement, policy_model()(max_auc=0.6, observers=["outsider"]), CELLS)
    assert (outsider.verdict, [c.verdict for c in outsider.cells]) == ("pass", ["pass", None, None])
    assert (
        decide(judgement, policy_model()(max_auc=0.6, observers=["server"]), CELLS).verdict
        == "fail"
    )


@pytest.mark.parametrize(
    "obstacle",
    [
        {"flags": [Flag("attacks-finished", "It was skipped.", "membership", "server")]},
        {"controls": [Control(question="membership", kind="positive", held=False, detail="No.")]},
    ],
)
def test_a_failed_check_or_control_stops_a_pass_and_excuses_no_leak(obstacle):
    assert (
        decide(Judgement(gated=[gauge(0.5)], **obstacle), POLICY, CELLS).verdict == "inconclusive"
    )
    assert decide(Judgement(gated=[gauge(0.9)], **obstacle), POLICY, CELLS).verdict == "fail"


def test_an_observer_with_no_finished_attack_cannot_pass():
    decision = decide(Judgement(gated=[gauge(0.5, observer="server")]), POLICY, CELLS)
    assert decision.verdict == "inconclusive"


def test_without_a_policy_only_a_refuted_guarantee_gives_a_verdict():
    assert decide(Judgement(gated=[gauge(0.9)]), None, CELLS).verdict is None
    assert decide(Judgement(refutations=["ε is wrong."]), None, CELLS).verdict == "fail"


@pytest.mark.parametrize(
    ("value", "margin", "verdict"),
    [(0.7, 0.3, "pass"), (0.58, 0.05, "pass"), (0.7, 0.12, "inconclusive"), (0.8, 0.05, "fail")],
)
def test_a_small_class_that_surely_leaks_and_seems_beyond_the_limit_does_not_pass(
    value, margin, verdict
):
    estimate = Estimate(value, value - margin, value + margin)
    rare = replace(gauge(0.5), interval=lambda _: estimate, scope="class 1", only_fails=True)
    assert decide(Judgement(gated=[gauge(0.5), rare]), POLICY, CELLS).verdict == verdict


def test_a_small_site_that_is_mostly_rebuilt_does_not_pass():
    def at(confidence):
        return Estimate(0.67, 0.19 if confidence <= 0.95 else -0.1, 0.93)

    whole = replace(gauge(0.5), question="reconstruction", metric="rebuilt")
    whole = replace(whole, interval=lambda _: Estimate(0.02, 0.0, 0.05))
    sites = [replace(whole, scope="north", only_fails=True)]
    sites.append(replace(whole, interval=at, scope="south", only_fails=True))
    cells = [("reconstruction", "server")]
    policy = policy_model()(max_rebuilt=0.2)
    decision = decide(Judgement(gated=[whole, *sites]), policy, cells)
    assert decision.verdict == "inconclusive"
    assert "south" in first_reason(decision)


@pytest.mark.parametrize(
    ("question", "metric", "limit"),
    [
        ("membership", "tpr_at_1pct_fpr", 0.05),
        ("reconstruction", "rebuilt", 0.05),
        ("unlearning", "asr_over_prior", 0.1),
        ("participation", "auc", 0.6),
    ],
)
def test_each_question_has_a_limit_under_an_empty_policy(question, metric, limit):
    assert policy_model()().limits(question)[metric] == limit


def test_a_report_states_only_the_limits_in_force():
    policy = plan(tiny_spec(participation={}, policy={})).spec.policy
    assert (policy.max_auc, policy.max_rebuilt) == (0.6, None)
