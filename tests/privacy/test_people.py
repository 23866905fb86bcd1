"""A person's ε, where a mechanism protects a row at one site."""

from dataclasses import replace

import numpy as np
import pytest

from fedaudit.data.dataset import Dataset
from fedaudit.federation.guarantee import HONEST
from fedaudit.privacy.accounting import Releases, epsilon_of, guarantee_of
from fedaudit.privacy.accounting_people import People


@pytest.fixture
def dataset():
    features = np.random.default_rng(0).normal(size=(60, 5)).astype(np.float32)
    return Dataset(features, np.arange(60) % 2, ("a", "b"), np.arange(48), np.arange(48, 60), "")


def claim(unit, observers=HONEST):
    return guarantee_of([(Releases(4), 9.0)], 1e-5, unit, "add-or-remove", observers)


def test_a_patient_at_three_real_sites_is_seen_though_a_simulation_keeps_it_whole(dataset):
    groups = np.arange(len(dataset)) // 4
    people = People.of(replace(dataset, groups=groups, sites=np.arange(len(dataset)) % 3))
    assert people == People(has_groups=True, most_records=4, most_sites=3)


def test_equal_records_are_one_person_unless_there_are_groups(dataset):
    rows = np.r_[0, 0, 0, 3 : len(dataset)]
    copied = replace(dataset, features=dataset.features[rows], labels=dataset.labels[rows])
    clients = np.split(dataset.train, [1])
    assert People.of(copied, clients) == People(False, most_records=3, most_sites=2)
    assert People.of(replace(copied, groups=np.arange(len(rows))), clients) == People(True)


@pytest.mark.parametrize("has_groups", [True, False])
def test_only_the_claim_for_all_of_a_persons_rows_and_sites_protects_it(has_groups):
    people = People(has_groups, most_records=3, most_sites=2)
    claims = people.with_all_sites(people.with_whole_people([claim("record")]), shares_noise=False)
    (whole,) = filter(people.are_protected_by, claims)
    exact = epsilon_of(Releases(2 * 4, together=3), 9.0, 1e-5)
    assert exact <= whole.epsilon < 1.005 * exact


def test_under_shared_noise_the_sites_of_a_patient_meet_in_one_sum():
    claims = [claim("group"), claim("group", ("malicious-server",))]
    *_, in_sum, alone = People(True, 1, 4).with_all_sites(claims, shares_noise=True)
    assert in_sum.epsilon == epsilon_of(Releases(4, together=4), 9.0, 1e-5)
    assert alone.epsilon == pytest.approx(epsilon_of(Releases(16), 9.0, 1e-5), rel=0.005)
