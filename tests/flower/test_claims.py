"""Flower's own DP wrappers: their claims as recorded, checked against what they really did."""

import numpy as np
import pytest
from flwr.client import mod as legacy_mods
from flwr.clientapp import mod as mods
from flwr.server import strategy as legacy_strategies
from flwr.serverapp import (
    NeighboringRelation,
    PrivacyConfig,
    RdpAccountant,
    SamplingMethod,
)
from flwr.serverapp import strategy as strategies

from fedaudit.federation.guarantee import Guarantee
from fedaudit.federation.recording.share import export_share
from fedaudit.flower import Recorder, site_name_mod
from fedaudit.sources.recorded.claims import ClaimCheck
from tests.flower.support import LegacyGrid, LocalGrid, initial, legacy, plain, read, record, wander

SIZE = 5000
FIXED = {"clipping_norm": 1.0}
ADAPTIVE = {"initial_clipping_norm": 1.0, "clipped_count_stddev": 0.5, "clip_norm_lr": 1.0}
WRAPPERS = {
    "ServerSideFixed": (FIXED, None),
    "ServerSideAdaptive": (ADAPTIVE, None),
    "ClientSideFixed": (FIXED, "fixedclipping_mod"),
    "ClientSideAdaptive": (ADAPTIVE, "adaptiveclipping_mod"),
}


@pytest.fixture(autouse=True)
def _seeded_noise(monkeypatch):
    monkeypatch.setattr(np.random, "normal", np.random.default_rng(0).normal)


def train(folder, name, *, is_legacy=False, with_mod=True, start=None, local=wander, **options):
    keys, mod = WRAPPERS[name]
    module, start = legacy_strategies if is_legacy else strategies, start or initial(SIZE)
    inner = legacy(start=start) if is_legacy else strategies.FedAvg(fraction_evaluate=0.0)
    wrapper = getattr(module, f"DifferentialPrivacy{name}Clipping")(
        inner, noise_multiplier=0.5, num_sampled_clients=3, **keys, **options
    )
    clipping = [getattr(legacy_mods if is_legacy else mods, mod)] if mod and with_mod else []
    clients = {"counts": (10, 10, 10), "mods": [site_name_mod, *clipping]}
    if is_legacy:
        LegacyGrid(local, **clients).serve(Recorder(wrapper, folder))
    else:
        Recorder(wrapper, folder).start(LocalGrid(local, **clients), start, num_rounds=3)
    return wrapper


def checked(folder):
    recording, layout, rounds = read(folder)
    check = ClaimCheck(recording, layout, sees_all=recording.manifest.share_of is None)
    for played in rounds:
        check.observe(played)
    return check


@pytest.mark.parametrize("is_legacy", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_each_wrappers_claim_is_recorded_and_borne_out(tmp_path, name, is_legacy):
    train(tmp_path / "run", name, is_legacy=is_legacy)
    check = checked(tmp_path / "run")
    assert (check.noise, check.clipping) == ("agrees", "agrees")
    assert "states no ε" in check.guarantee().reason
    export_share(read(tmp_path / "run")[0], "north", tmp_path / "share")
    assert checked(tmp_path / "share").noise == "agrees"


@pytest.mark.parametrize("name", WRAPPERS)
def test_half_the_noise_contradicts_it(tmp_path, monkeypatch, name):
    normal = np.random.default_rng(0).normal
    monkeypatch.setattr(np.random, "normal", lambda mean, sd, *size: normal(mean, sd / 2, *size))
    train(tmp_path, name)
    assert checked(tmp_path).noise == "contradicted"


def test_clients_that_lack_the_clipping_mod_contradict_it_in_a_share_too(tmp_path):
    train(tmp_path / "run", "ClientSideFixed", with_mod=False)
    export_share(read(tmp_path / "run")[0], "north", tmp_path / "share")
    assert {checked(tmp_path / name).clipping for name in ("run", "share")} == {"contradicted"}


def accountant():
    relation, sampling = NeighboringRelation.ADD_OR_REMOVE_ONE, SamplingMethod.NO_AMPLIFICATION
    return RdpAccountant(PrivacyConfig(1e-5, 3, relation, sampling))


@pytest.mark.parametrize("name", ["ServerSideFixed", "ClientSideFixed"])
def test_the_accountants_epsilon_is_repeated_though_a_round_was_given_up(tmp_path, name):
    def local(node, number, arrays):
        return None if (node, number) == (0, 2) else wander(node, number, arrays)

    spent = train(tmp_path, name, local=local, accountant=accountant()).privacy_spent()
    found = checked(tmp_path).guarantee()
    assert isinstance(found, Guarantee)
    assert (found.epsilon, found.delta, spent.num_releases) == (spent.epsilon, 1e-5, 2)


@pytest.mark.parametrize("kind", [np.int64, np.float32])
def test_the_accountants_epsilon_is_withheld_where_a_number_escapes_the_clipping(tmp_path, kind):
    def local(node, number, arrays):
        return wander(node, number, arrays) | {"batches": np.array(arrays["batches"] + 12, kind)}

    start = record(plain(initial(SIZE)) | {"batches": np.array(0, kind)})
    train(tmp_path, "ServerSideFixed", start=start, local=local, accountant=accountant())
    assert "batches, which no clipping covers" in checked(tmp_path).guarantee().reason
