"""A federation that is killed goes on from its last saved round, and gives the same figures."""

import io

import numpy as np
import pytest

from fedaudit.federation.simulator import Simulator
from fedaudit.jobs import checkpoint
from fedaudit.jobs.cache import OutputStore
from fedaudit.jobs.execute import execute_and_store
from fedaudit.jobs.runner import Runner
from fedaudit.jobs.schedule import unfinished
from fedaudit.jobs.state import ObjectState, UnsavableError
from fedaudit.site.opening import plan_site
from fedaudit.site.spec import load_site_spec
from fedaudit.sources.jobs import SimulatedJob
from fedaudit.sources.recorded.rounds import ReplayJob
from tests.helpers import plan, tiny_spec
from tests.jobs.jobs import assert_same
from tests.site import sites

ROUNDS, KILLED_IN = 4, 3
NOISE = {"clip_norm": 1.0, "noise_multiplier": 0.5}
SETTINGS = {
    "plain": ({"client_fraction": 0.7, "aggregator": "fedadam"}, None),
    "sgd": ({"optimizer": "sgd", "topology": "ring"}, None),
    "local layers": ({"local_layers": ["*.bias"]}, None),
    "summed": ({"secure_aggregation": True}, {"name": "central-dp", "adaptive": True, **NOISE}),
    "dp-sgd": ({}, {"name": "dp-sgd", **NOISE}),
}


@pytest.fixture
def rounds(monkeypatch):
    """The rounds that train. Once, the run is killed in one of them."""
    trained, train = [], Simulator.train

    def counted(self, number, clients):
        trained.append(number)
        if trained == list(range(1, KILLED_IN + 1)):
            raise KeyboardInterrupt
        return train(self, number, clients)

    monkeypatch.setattr(Simulator, "train", counted)
    monkeypatch.setattr(checkpoint, "LEAST_SECONDS_APART", 0)
    monkeypatch.setattr(checkpoint, "WORK_TO_SAVING", 0)
    return trained


def killed(cache, rounds, federation, defense):
    spec = tiny_spec(
        federation={"rounds": ROUNDS, "local_epochs": 1, **federation},
        membership={"reference_models": 2},
        defenses=[defense] if defense else [],
    )
    jobs, _ = unfinished(plan(spec).arms[-1].jobs(), lambda key: False)
    job = next(job for job in jobs if isinstance(job, SimulatedJob) and job.assignments)
    store = OutputStore(cache.jobs_folder)
    rounds.clear()
    with pytest.raises(KeyboardInterrupt):
        execute_and_store(job, store, "cpu")
    return job, store


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "plain" else pytest.mark.slow) for name in SETTINGS],
)
def test_it_trains_only_the_rounds_that_are_left(cache, rounds, name):
    job, store = killed(cache, rounds, *SETTINGS[name])
    execute_and_store(job, store, "cpu")
    assert rounds[KILLED_IN:] == list(range(KILLED_IN, ROUNDS + 1))
    assert_same(store.read(job.key), job.run((), "cpu"))
    assert cache.usage()["jobs"].files == 1


def test_a_damaged_checkpoint_only_costs_time(cache, rounds):
    job, store = killed(cache, rounds, {}, None)
    (path,) = cache.jobs_folder.glob("*.progress.npz")
    path.write_bytes(path.read_bytes()[:-30])
    execute_and_store(job, store, "cpu")
    assert rounds[KILLED_IN:] == list(range(1, ROUNDS + 1))


class Holder:
    def __init__(self):
        self.parts = {}


def test_what_two_parts_share_stays_shared():
    first, second = Holder(), Holder()
    state, other = ObjectState([first], (), ()), ObjectState([second], (), ())
    rng = np.random.default_rng(0)
    first.parts = {(1, "a"): rng, 2: [rng, np.float32(0.1), float("inf")]}
    other.restore(state.saved())
    assert second.parts[1, "a"] is second.parts[2][0]
    assert second.parts[2][1:] == first.parts[2][1:]
    assert second.parts[2][0].random() == rng.random()


@pytest.mark.parametrize("part", [io.BytesIO(), iter([1]), Holder(), np.array([None])])
def test_a_state_is_never_saved_in_part(part):
    holder = Holder()
    state = ObjectState([holder], (), ())
    holder.parts["new"] = part
    with pytest.raises(UnsavableError):
        state.saved()


@pytest.mark.slow
def test_a_sites_audit_goes_on_with_the_same_figures(tmp_path, cache, rounds):
    records = sites.site_records()
    recording = sites.train(tmp_path / "recording", records, steps=2)
    tables = {"membership": {"reference_models": 2}}
    spec = sites.site_spec(tmp_path / "north", records["north"], **tables)
    rounds.append(0)  # Planning trains too, and is not to be killed.
    with Runner(cache, 1) as runner:
        planned = plan_site(sites.open_site(recording, spec), load_site_spec(spec), runner, "cpu")
    jobs, _ = unfinished(planned.jobs(), lambda key: False)
    job = next(job for job in jobs if isinstance(job, ReplayJob))
    store = OutputStore(cache.jobs_folder)
    rounds.clear()
    with pytest.raises(KeyboardInterrupt):
        execute_and_store(job, store, "cpu")
    execute_and_store(job, store, "cpu")
    assert rounds[KILLED_IN:] == [3, 4]
    assert_same(store.read(job.key), job.run((), "cpu"))
