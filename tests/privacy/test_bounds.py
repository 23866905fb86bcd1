"""The bounds that a guarantee puts on attacks, against the Gaussian mechanism's closed forms."""

import math
from dataclasses import replace

import pytest
from pydantic import TypeAdapter
from scipy.stats import norm

from fedaudit.federation.guarantee import HONEST, Guarantee
from fedaudit.privacy.accounting import Releases, guarantee_of
from fedaudit.privacy.bounds import bound_on, proves

STORED = TypeAdapter(Guarantee)


def gaussian(shift):
    return guarantee_of([(Releases(1), 1 / shift)], 1e-5, "group", "add-or-remove", HONEST)


@pytest.mark.parametrize("shift", [0.05, 0.36, 1.7, 5])
def test_each_bound_is_just_above_the_best_attack(shift):
    best = {
        "auc": norm.cdf(shift / math.sqrt(2)),
        "tpr_at_1pct_fpr": norm.cdf(norm.ppf(0.01) + shift),
        "tpr_at_0.1pct_fpr": norm.cdf(norm.ppf(0.001) + shift),
        "attribute_gain": 2 * norm.cdf(shift / 2) - 1,
    }
    claim = gaussian(shift)
    for metric, score in best.items():
        assert score - 1e-12 <= bound_on(claim, metric) < score + 5e-4
    assert all(tpr >= norm.cdf(norm.ppf(fpr) + shift) - 1e-12 for fpr, tpr in claim.roc_at_most)


def test_a_metric_that_no_guarantee_speaks_of_is_never_proven():
    claim = gaussian(0.01)
    assert proves(claim, {"auc": 0.6})
    assert not proves(claim, {"auc": 0.6, "asr_over_prior": 0.5})
    assert not proves(claim, {})


def test_a_file_keeps_the_bounds_and_an_older_one_gets_those_of_its_epsilon():
    claim = gaussian(0.3)
    stored = STORED.dump_python(claim, mode="json")
    assert STORED.validate_python(stored).auc_at_most == claim.auc_at_most
    older = {key: stored[key] for key in ("epsilon", "delta", "unit", "relation", "observers")}
    by_epsilon = 1 / (1 + math.exp(-claim.epsilon))
    assert STORED.validate_python(older).auc_at_most == pytest.approx(by_epsilon, abs=1e-4)


def test_a_copy_with_another_epsilon_loses_the_old_bounds():
    claim = gaussian(0.3)
    for original in (claim, STORED.validate_json(STORED.dump_json(claim))):
        assert replace(original, epsilon=8.0).auc_at_most > 0.99
        assert replace(original, assumptions=("One.",)).auc_at_most == claim.auc_at_most
