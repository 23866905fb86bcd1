import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from fedaudit.stats.ranking import Ranking
from fedaudit.support.seeding import stream
from tests.stats.simulation import (
    Binary,
    Exposed,
    Normal,
    coverage,
    delong_width,
    grouped,
    independent,
    repeated,
)

LAWS = [Normal(0.5), Normal(0.95), Normal(0.8, member_sd=4), Exposed(0.1), Binary(0.9, 0.05)]
DESIGNS = {
    "20 a side": lambda law: independent(law, 20, 20),
    "200 a side": lambda law: independent(law, 200, 200),
    "few members": lambda law: independent(law, 10, 300),
    "few non-members": lambda law: independent(law, 300, 10),
    "many groups": lambda law: grouped(law, [3] * 60, correlation=0.95),
    "few groups": lambda law: grouped(law, [30] * 4, correlation=0.8),
    "unequal groups": lambda law: grouped(law, [100, 30] + [2] * 30, correlation=0.8),
    "several models": lambda law: repeated(law, 50, models=4, correlation=0.8),
}


def width(estimate):
    return estimate.high - estimate.low


@pytest.mark.parametrize("side", [20, 1000])
@pytest.mark.parametrize("auc", [0.5, 0.7, 0.95])
def test_interval_covers_the_truth(auc, side):
    draw = independent(Normal(auc), side, side)
    assert coverage(lambda rng: Ranking(*draw(rng)).auc(), auc, samples=1000) >= 0.93


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("law", LAWS, ids=str)
def test_interval_covers_the_truth_in_awkward_samples(law, design):
    draw = DESIGNS[design](law)
    assert coverage(lambda rng: Ranking(*draw(rng)).auc(), law.auc, samples=400) >= 0.93


@pytest.mark.parametrize("law", [*LAWS, Normal(0.7)], ids=str)
def test_interval_is_about_as_wide_as_delongs(law):
    scores, members, _ = independent(law, 1000, 1000)(stream(0, "width"))
    ratio = width(Ranking(scores, members).auc()) / delong_width(scores.astype(float), members)
    assert 1 <= ratio <= 1.1


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans(), st.integers(0, 5)), max_size=40))
def test_value_matches_sklearn_and_lies_within_nested_intervals(rows):
    scores, members, groups = zip((0, True, 0), (1, False, 0), *rows, strict=True)
    for ranking in Ranking(scores, members), Ranking(scores, members, groups):
        usual, strict = ranking.auc(), ranking.auc(1 - 1e-7)
        assert usual.value == pytest.approx(roc_auc_score(members, scores))
        assert 0 <= strict.low <= usual.low <= usual.value <= usual.high <= strict.high <= 1


@given(st.permutations([(9, 1), (9, 0), (5, 1), (5, 0)]))
def test_order_of_tied_rows_does_not_matter(rows):
    assert Ranking(*zip(*rows, strict=True)).auc().value == 0.5


def test_equal_scores_give_a_usable_interval_around_chance():
    auc = Ranking(np.zeros(400), np.arange(400) < 200).auc()
    assert auc.value == 0.5
    assert 0.48 < auc.low < 0.5 < auc.high < 0.52


@pytest.mark.parametrize("confidence", [0.95, 1 - 1e-7])
def test_perfect_separation_leaves_room_for_an_unseen_member(confidence):
    auc = Ranking(np.arange(40), np.arange(40) >= 20).auc(confidence)
    assert (auc.value, auc.high) == (1, 1)
    assert auc.low**20 == pytest.approx((1 - confidence) / 2)


def test_members_that_score_lower_mirror_the_interval():
    scores, members, _ = independent(Normal(0.8), 100, 60)(stream(0, "mirror"))
    upright, turned = Ranking(scores, members).auc(), Ranking(-scores, members).auc()
    assert turned.high < 0.5
    assert (turned.low, turned.high) == pytest.approx((1 - upright.high, 1 - upright.low))


def test_infinite_scores_rank_and_tie_like_any_others():
    members = [1, 0, 1, 1, 0, 0]
    infinite = Ranking([np.inf, np.inf, np.inf, 0, -np.inf, -np.inf], members)
    assert infinite.auc() == Ranking([1, 1, 1, 0, -1, -1], members).auc()


def test_copies_in_one_group_add_nothing():
    scores, members, _ = independent(Normal(0.7), 50, 50)(stream(0, "copies"))
    rows = np.repeat(np.arange(100), 30)
    copies = Ranking(scores[rows], members[rows], rows)
    assert vars(copies.auc()) == pytest.approx(vars(Ranking(scores, members).auc()))
    assert (copies.member_units, copies.non_member_units) == (50, 50)


def test_more_models_do_not_make_more_samples():
    once = Ranking(*independent(Normal(0.5), 200, 200)(stream(0, "once")))
    often = Ranking(*repeated(Normal(0.5), 400, models=10, correlation=0)(stream(0, "often")))
    assert width(often.auc()) == pytest.approx(width(once.auc()), rel=0.02)
    assert max(often.member_units, often.non_member_units) <= 400


@pytest.mark.parametrize("has_groups", [False, True])
def test_parts_ranked_together_equal_each_ranked_alone(has_groups):
    rng = stream(0, "parts")
    parts = np.append(rng.choice([0, 2, 3, 7], 900, p=[0.7, 0.2, 0.09, 0.01]), [5, 5])
    members = np.append(rng.random(900) < 0.4, [True, True])
    scores = np.where(rng.random(902) < 0.02, np.inf, rng.integers(6, size=902) + members)
    groups = rng.integers(400, size=902) if has_groups else None
    rankings = Ranking.of_parts(scores, members, groups, parts)
    assert list(rankings) == [0, 2, 3, 7]
    for part, ranking in rankings.items():
        own = parts == part
        alone = Ranking(scores[own], members[own], groups[own] if has_groups else None)
        assert ranking.auc().value == pytest.approx(
            roc_auc_score(members[own], scores[own].clip(0, 9))
        )
        assert vars(ranking.auc(0.99)) == pytest.approx(vars(alone.auc(0.99)))
        assert vars(ranking.tpr_at(0.01)) == pytest.approx(vars(alone.tpr_at(0.01)))
        assert ranking.member_units == alone.member_units
