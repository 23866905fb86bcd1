import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import norm

from fedaudit.attacks.attack import Evidence
from fedaudit.attacks.membership.lira import Lira
from fedaudit.attacks.membership.rmia import Rmia
from fedaudit.attacks.membership.shadow_classifier import ShadowClassifier
from fedaudit.attacks.membership.simple import Confidence, Entropy, Loss, ModifiedEntropy
from fedaudit.attacks.membership.trajectory import Trajectory
from fedaudit.stats.metrics import evaluate_scores
from fedaudit.tasks.classification import log_odds

ON_ANSWERS = [Loss(), Confidence(), Entropy(), ModifiedEntropy(), ShadowClassifier(), Lira()]


def paired_coins(rng, references, records):
    first = rng.random(((references + 1) // 2, records)) < 0.5
    return np.stack([first, ~first], axis=1).reshape(-1, records)[:references]


def auc(scores, members):
    return evaluate_scores(scores.ravel(), members.ravel()).auc.value


def likelihood_ratio(targets, references, coins):
    signals = ({"signal": each[..., None]} for each in (targets, references))
    return Lira().score(Evidence(*signals, coins, np.zeros(coins.shape[1], dtype=int)))


def answered(logits, labels):
    return {"answers": logits, "signal": log_odds(logits, labels)[..., None]}


def test_the_formulas_match_their_definitions():
    rng = np.random.default_rng(0)
    logits, labels = 3 * rng.normal(size=(2, 50, 4)), rng.integers(4, size=50)
    evidence = Evidence(answered(logits, labels), {}, np.zeros((0, 50), bool), labels)
    p = softmax(logits, axis=-1)
    true = p[:, np.arange(50), labels]
    others = (p * np.log(1 - p)).sum(-1) - true * np.log(1 - true)
    expected = {
        Loss: np.log(true),
        Confidence: np.log(true / (1 - true)),
        Entropy: (p * np.log(p)).sum(-1),
        ModifiedEntropy: (1 - true) * np.log(true) + others,
    }
    for attack, values in expected.items():
        np.testing.assert_allclose(attack().score(evidence), values, rtol=1e-8, atol=1e-12)


def saturated(first, second):
    """Two records with the same references, whose target logits are given."""
    coins = np.array([[True] * 2, [False] * 2] * 2)
    references = np.zeros((4, 2, 3))
    references[..., 0] = np.array([50, 30, 52, 28])[:, None]
    return np.array([[first, second]], float), references, coins, np.zeros(2, int)


@pytest.mark.parametrize("attack", [*ON_ANSWERS, Rmia()], ids=lambda attack: attack.name)
def test_answers_that_round_to_probability_one_stay_apart(attack):
    *answers, coins, labels = saturated([40, 0, 0], [60, 0, 0])
    signals = [
        {
            **answered(a, labels),
            "candidates": log_odds(a, labels),
            "population": np.ones((len(a), 5)),
        }
        for a in answers
    ]
    ((low, high),) = attack.score(Evidence(*signals, coins, labels))
    assert np.isfinite([low, high]).all()
    assert low < high


@pytest.mark.parametrize("attack", ON_ANSWERS, ids=lambda attack: attack.name)
def test_an_answer_of_probability_zero_has_a_finite_score(attack):
    targets, references, coins, labels = saturated([0, -np.inf, -np.inf], [-np.inf, 0, -np.inf])
    scores = attack.score(
        Evidence(answered(targets, labels), answered(references, labels), coins, labels)
    )
    assert np.isfinite(scores).all()


def test_with_many_references_lira_is_the_true_likelihood_ratio():
    rng = np.random.default_rng(0)
    level, gap, spread = rng.normal(size=30), rng.uniform(0, 3, 30), rng.uniform(0.5, 2, 30)
    coins = paired_coins(rng, 20_000, 30)
    references = level + gap * coins + spread * rng.normal(size=coins.shape)
    x = level + gap / 2 + spread * rng.uniform(-1, 1, size=(1, 30))
    expected = norm.logpdf(x, level + gap, spread) - norm.logpdf(x, level, spread)
    np.testing.assert_allclose(likelihood_ratio(x, references, coins), expected, atol=0.2)


@pytest.mark.parametrize(("references", "share"), [(1, 0.5), (2, 0.7), (4, 0.7), (16, 0.85)])
def test_with_few_references_lira_keeps_most_of_the_best_possible_advantage(references, share):
    rng = np.random.default_rng(references)
    coins = np.vstack([rng.random((4, 3000)) < 0.5, paired_coins(rng, references, 3000)])
    signals = 5 * rng.normal(size=3000) + 0.6 * coins + rng.normal(size=coins.shape)
    found = auc(likelihood_ratio(signals[:4], signals[4:], coins[4:]), coins[:4])
    assert found - 0.5 > share * (norm.cdf(0.6 / np.sqrt(2)) - 0.5)


def test_a_few_exposed_records_stand_out_although_the_rest_show_nothing():
    rng = np.random.default_rng(0)
    coins = np.vstack([rng.random((1, 4000)) < 0.5, paired_coins(rng, 8, 4000)])
    signals = 5 * rng.normal(size=4000) + rng.normal(size=coins.shape)
    signals[:, :200] += 8 * coins[:, :200]
    scores = likelihood_ratio(signals[:1], signals[1:], coins[1:])
    assert evaluate_scores(scores[0], coins[0]).tpr_at_1pct_fpr.value > 0.045


def test_a_record_in_every_reference_or_in_none_has_a_finite_score():
    rng = np.random.default_rng(0)
    coins = rng.random((4, 40)) < 0.5
    coins[:, 0], coins[:, 1] = True, False
    signals = rng.normal(size=(5, 40))
    for used in (coins, np.ones_like(coins), np.zeros_like(coins)):
        assert np.isfinite(likelihood_ratio(signals[:1], signals[1:], used)).all()
    assert np.isfinite(likelihood_ratio(np.ones((1, 40)), np.ones((4, 40)), coins)).all()


def test_rmia_is_the_share_of_the_population_that_a_record_beats():
    rng = np.random.default_rng(0)
    own, others = rng.uniform(0.05, 0.95, (3, 20)), rng.uniform(0.05, 0.95, (3, 200))
    odds = {"candidates": np.log(own / (1 - own)), "population": np.log(others / (1 - others))}
    parts = [{name: a[rows] for name, a in odds.items()} for rows in (slice(1), slice(1, 3))]
    scores = Rmia().score(Evidence(*parts, paired_coins(rng, 2, 20), np.zeros(20, int)))
    ratio, population = own[0] / own[1:].mean(0), others[0] / others[1:].mean(0)
    expected = (ratio[:, None] > population).mean(axis=1)
    np.testing.assert_allclose(scores[0], expected, atol=0.5 / 200)


def test_the_shadow_classifier_learns_a_mark_that_no_formula_reads():
    rng = np.random.default_rng(0)
    coins = rng.random((3, 600)) < 0.5
    answers = rng.normal(size=(3, 600, 3))
    answers[..., 1:] += np.where(coins[..., None], [2, -2], [-2, 2])
    labels = np.zeros(600, int)
    evidence = Evidence(
        answered(answers[:1], labels), answered(answers[1:], labels), coins[1:], labels
    )
    assert auc(ShadowClassifier().score(evidence), coins[0]) > 0.95
    assert abs(auc(Loss().score(evidence), coins[0]) - 0.5) < 0.07


def test_trajectory_finds_a_leak_in_one_early_period_despite_gaps():
    rng = np.random.default_rng(0)
    coins = np.vstack([rng.random((1, 800)) < 0.5, paired_coins(rng, 8, 800)])
    periods = {f"global {p}": 3 * rng.normal(size=coins.shape) for p in range(5)}
    periods["global 1"] = 3 * coins + rng.normal(size=coins.shape)
    periods["global 3"][::2, :400] = np.nan
    for signal in periods.values():
        signal[0, 0] = np.nan
    parts = [{name: a[rows] for name, a in periods.items()} for rows in (slice(1), slice(1, 9))]
    parts = [{name: signal[..., None] for name, signal in part.items()} for part in parts]
    (scores,) = Trajectory().score(Evidence(*parts, coins[1:], np.zeros(800, int)))
    assert np.isnan(scores[0])
    assert auc(scores[1:], coins[0, 1:]) > 0.95
