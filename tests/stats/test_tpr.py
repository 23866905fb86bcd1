import numpy as np
import pytest
from sklearn.metrics import roc_curve

from fedaudit.stats.ranking import Ranking
from fedaudit.support.estimate import Estimate, corrected
from fedaudit.support.seeding import stream
from tests.stats.simulation import Exposed, Normal, coverage, grouped, independent

DESIGNS = {
    "100 a side": lambda law: independent(law, 100, 100),
    "1,000 a side": lambda law: independent(law, 1000, 1000),
    "threshold in doubt": lambda law: independent(law, 2000, 400),
    "groups": lambda law: grouped(law, [3] * 200, correlation=0.9),
}


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("law", [Normal(0.5), Normal(0.95), Exposed(0.1)], ids=str)
def test_interval_covers_the_truth(law, design):
    draw = DESIGNS[design](law)
    assert coverage(lambda rng: Ranking(*draw(rng)).tpr_at(0.01), law.tpr(0.01), 400) >= 0.93


@pytest.mark.parametrize("decimals", [0, 1, 9])
@pytest.mark.parametrize("fpr", [0.001, 0.01, 0.29])
def test_value_matches_sklearn(fpr, decimals):
    scores, members, _ = independent(Normal(0.8), 700, 1100)(stream(0, "value"))
    scores = scores.round(decimals)
    false, true, _ = roc_curve(members, scores, drop_intermediate=False)
    ranking = Ranking(scores, members)
    usual, strict = ranking.tpr_at(fpr), ranking.tpr_at(fpr, 1 - 1e-7)
    assert usual.value == pytest.approx(true[false <= fpr].max())
    assert 0 <= strict.low <= usual.low <= usual.value <= usual.high <= strict.high <= 1


def test_chance_lies_under_the_default_limit_with_2000_a_side():
    draw, rng = independent(Normal(0.5), 2000, 2000), stream(0, "chance")
    assert max(Ranking(*draw(rng)).tpr_at(0.01).high for _ in range(100)) < 0.05


def test_a_tenth_exposed_is_beyond_the_default_limit_though_the_auc_is_not():
    ranking = Ranking(*independent(Exposed(0.1), 2000, 2000)(stream(0, "exposed")))
    assert ranking.auc().high < 0.6
    assert ranking.tpr_at(0.01, corrected(0.95, 100)).low > 0.05


def test_equal_scores_give_no_true_positive():
    tpr = Ranking(np.zeros(4000), np.arange(4000) < 2000).tpr_at(0.01)
    assert (tpr.value, tpr.low) == (0, 0)
    assert 0.01 < tpr.high < 0.02


def test_a_tie_at_the_top_is_not_split_and_hides_no_victims():
    members = np.arange(4000) < 2000
    saturated = np.concatenate([np.arange(2000) < 400, np.arange(2000) < 40])
    tpr = Ranking(saturated, members).tpr_at(0.01)
    assert tpr.value == 0
    # Half of the tie, drawn by lot, holds 10% of the members and 1% of the others.
    assert tpr.high > 0.1


def test_perfect_separation_is_a_leak_with_few_non_members():
    tpr = Ranking(np.arange(400), np.arange(400) >= 200).tpr_at(0.01)
    top_fpr = 1 - 0.025 ** (1 / 200)
    assert tpr.value == 1
    assert tpr.low == pytest.approx(0.01 / top_fpr, abs=0.01)


@pytest.mark.parametrize(("fpr", "needs"), [(0.01, 100), (0.001, 1000)])
def test_too_few_non_members_give_the_number_needed(fpr, needs):
    def tpr(non_members):
        rows = np.arange(non_members + 50)
        return Ranking(rows, rows >= non_members).tpr_at(fpr)

    assert tpr(needs // 5) == tpr(needs - 1) == Estimate(None, None, None, needs)
    assert tpr(needs).value == 1


def test_copies_in_one_group_add_nothing():
    scores, members, _ = independent(Normal(0.8), 500, 500)(stream(0, "copies"))
    rows = np.repeat(np.arange(1000), 30)
    copies = Ranking(scores[rows], members[rows], rows)
    assert vars(copies.tpr_at(0.01)) == pytest.approx(vars(Ranking(scores, members).tpr_at(0.01)))
    assert copies.tpr_at(0.001).needs == 1000


@pytest.mark.parametrize("decimals", [-2, 0, 9])
def test_curve_is_made_of_true_corners_that_a_log_axis_can_show(decimals):
    scores, members, _ = independent(Normal(0.7), 900, 3000)(stream(0, "curve"))
    scores = scores.round(decimals)
    fpr, tpr = Ranking(scores, members).curve(points=32)
    false, true, _ = roc_curve(members, scores, drop_intermediate=False)
    assert set(zip(fpr, tpr, strict=True)) <= set(zip(false, true, strict=True))
    assert len(fpr) <= 32
    assert fpr[0] == false[false > 0].min()
    assert (fpr[-1], tpr[-1]) == (1, 1)
    assert np.all(np.diff(fpr) >= 0)
