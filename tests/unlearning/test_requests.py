from dataclasses import replace

import numpy as np
import pytest

from fedaudit.support.errors import InputError
from fedaudit.unlearning.requests import Requests
from fedaudit.unlearning.settings import RequestSettings
from tests.unlearning.federations import make_clients

CLASS_NAMES = ("a", "b", "c", "d")


def requests(clients, **settings):
    names = [f"site {number}" for number in range(len(clients))]
    return Requests(RequestSettings(**settings), clients, CLASS_NAMES, names)


def forgotten(clients, seed=0, **settings):
    return requests(clients, **settings).draw(np.random.default_rng(seed)).forgotten(clients)


def without(records, label):
    return records.take(records.labels != label)


@pytest.mark.parametrize(
    ("fraction", "labels", "counts"),
    [(0.01, 1, [1]), (0.01, 3, [1, 1, 1]), (0.2, 1, [8]), (0.2, 3, [2, 3, 3])],
)
def test_a_sample_is_never_empty_and_has_its_labels_in_equal_parts(fraction, labels, counts):
    records = forgotten(make_clients(), fraction=fraction, labels=labels)
    assert sorted(np.unique(records.labels, return_counts=True)[1]) == counts


def test_a_class_goes_from_every_holder_and_a_client_goes_whole():
    clients, rng = make_clients(), np.random.default_rng(0)
    clients[2] = without(clients[2], 1)
    request = requests(clients, level="class", classes=["b"]).draw(rng)
    assert set(request.forgets) == {0, 1}
    assert [1 in own.labels for own in request.remaining(clients)] == [False] * 3
    request = requests(clients, level="client", client="site 1").draw(rng)
    assert list(map(len, request.remaining(clients))) == [40, 0, 30]


def test_a_patient_is_forgotten_whole():
    clients = [replace(own, groups=own.rows // 20 * 4 + own.labels) for own in make_clients()]
    records = forgotten(clients, fraction=0.05)
    assert len(records) == 5
    assert len(set(records.labels)) == 1


def test_the_odds_are_how_often_each_label_is_drawn():
    clients = make_clients()
    clients[0] = without(without(clients[0], 0), 1)
    clients[1] = without(clients[1], 1)
    possible, rng = requests(clients, labels=2), np.random.default_rng(0)
    drawn = [np.unique(possible.draw(rng).forgotten(clients).labels) for _ in range(600)]
    assert np.bincount(np.concatenate(drawn)) / 600 == pytest.approx(possible.odds(), abs=0.06)
    assert possible.odds(0).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"client": 0, "classes": ["b"]}, "classes: site 0 does not have .* among 'b'"),
        ({"fraction": 0.9}, "unlearning.fraction: .* 90% .* no client has"),
        ({"labels": 5}, "unlearning.labels: it is 5, and the clients hold 4 classes"),
        ({"level": "class", "labels": 4}, "one class has to remain"),
        ({"client": 7, "classes": ["e"]}, "no class 'e'.*\n.*no client 7"),
        ({"client": "site"}, "Use 'site"),
    ],
)
def test_an_impossible_request_is_refused_with_its_cause(settings, message):
    clients = make_clients()
    clients[0] = without(clients[0], 1)
    with pytest.raises(InputError, match=message):
        requests(clients, **settings)


def test_the_only_client_cannot_leave():
    with pytest.raises(InputError, match="nothing would remain"):
        requests(make_clients([40]), level="client")
