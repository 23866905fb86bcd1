import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch

from fedaudit.stats.metrics import evaluate_scores
from fedaudit.stats.ranking import Ranking
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import Estimate, corrected, growth_to_settle

SCORES, MEMBERS, GROUPS = [4.0, 1.0, 3.0, 2.0, 0.5], [1, 1, 1, 0, 0], [7, 7, 2, 5, 9]


@pytest.mark.parametrize(
    "column",
    [
        tuple,
        np.array,
        torch.tensor,
        lambda values: np.array(values)[:, None],
        lambda values: torch.tensor(values, dtype=torch.bfloat16, requires_grad=True),
        lambda values: pd.Series(values, index=[9, 3, 5, 1, 0]),
        lambda values: pd.Series(values).convert_dtypes(),
    ],
)
def test_any_kind_of_column_gives_the_same_figures(column):
    figures = evaluate_scores(column(SCORES), column(MEMBERS), column(GROUPS))
    assert figures == evaluate_scores(SCORES, MEMBERS, GROUPS)
    assert figures.auc.value == pytest.approx(5 / 6)


@pytest.mark.parametrize(
    "groups",
    [
        list("aabcd"),
        np.array(list("aabcd")),
        pd.Series(list("aabcd"), dtype="category"),
        [(1, 2), (1, 2), (1, 3), (2, 2), (2, 3)],
        [1, 1, "1", -2, 10**30],
        list(torch.tensor(GROUPS)),
    ],
)
def test_any_labels_make_groups(groups):
    figures = evaluate_scores(SCORES, MEMBERS, groups)
    assert figures.auc.low == pytest.approx(evaluate_scores(SCORES, MEMBERS, GROUPS).auc.low)
    assert figures.auc.low < evaluate_scores(SCORES, MEMBERS).auc.low


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, np.nan], [1, 0, 1]), r"scores, row 2 \(counting from 0\).*NaN"),
        (([1, None, "high"], [1, 0, 1]), "scores, rows 1, 2 "),
        (([np.nan] * 8, [1, 0] * 4), "rows 0, 1, 2, 3, 4 and 3 more"),
        (([1, 2], [1, 1]), "only members"),
        (([1, 2], [False, False]), "only non-members"),
        (([], []), "no records"),
        (([1, 2], [1, -1]), "members, row 1 .*neither 0 nor 1"),
        (([1, 2], pd.Series([True, None], dtype="boolean")), "members, row 1"),
        (([1, 2, 3], [1, 0]), "length is 2, but there are 3"),
        ((np.zeros((2, 3)), [1, 0]), r"shape is \(2, 3\)"),
        (([[1], [2, 3]], [1, 0]), "cannot be read as a column"),
        (([1, 2], [1, 0], [1]), "groups: its length is 1"),
        (([1, 2], [1, 0], ["a", None]), "groups, row 1"),
        (([1, 2], [1, 0], np.array([np.nan, 1])), "groups, row 0"),
        (([1, 2], [1, 0], pd.Series(["a", None], dtype="string")), "groups, row 1"),
        (([np.nan, 2], [1, 1]), "(?s)row 0.*only members"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate_scores(*arguments)


def test_percentages_are_not_taken_for_rates():
    ranking = Ranking(SCORES, MEMBERS)
    with pytest.raises(InputError, match="confidence"):
        ranking.auc(95)
    with pytest.raises(InputError, match="fpr"):
        ranking.tpr_at(1)


def test_figures_are_strict_json_under_their_ids():
    members = np.arange(400) < 200
    figures = evaluate_scores(np.where(members, np.inf, -np.inf), members).by_id()
    plain = {name: asdict(estimate) for name, estimate in figures.items()}
    assert json.loads(json.dumps(plain, allow_nan=False)) == plain
    assert [row["value"] for row in plain.values()] == [1, 1, None]
    assert list(plain) == ["auc", "tpr_at_1pct_fpr", "tpr_at_0.1pct_fpr"]
    kinds = {type(number) for row in plain.values() for number in row.values()}
    assert kinds == {float, int, type(None)}


def test_correction_shares_out_the_risk():
    assert corrected(0.95, 1) == 0.95
    assert corrected(0.95, 10) == pytest.approx(0.995)


@pytest.mark.parametrize(
    ("estimate", "growth"),
    [
        (Estimate(0.55, 0.5, 0.65), 4),
        (Estimate(0.65, 0.5, 0.7), 9),
        (Estimate(0.5, 0.45, 0.55), 1),
        (Estimate(0.6, 0.5, 0.7), None),
        (Estimate(None, None, None, 100), None),
    ],
)
def test_growth_follows_the_square_root_law(estimate, growth):
    assert growth_to_settle(estimate, 0.6) == pytest.approx(growth)
