import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord
from flwr.serverapp import strategy as strategies
from flwr.serverapp.exception import PrivacyBudgetExhausted
from scipy import optimize, stats
from torch import nn

from fedaudit.flower import CentralDP, MetricPrivacy, Recorder
from fedaudit.flower.array_roles import guessed_names
from fedaudit.flower.defenses import SystemNoise
from fedaudit.support.errors import InputError
from tests.flower.support import LocalGrid, initial, plain, read, record, wander

TRAIN_ONLY = {"fraction_evaluate": 0.0}
LARGE = 20_000


def fedavg():
    return strategies.FedAvg(**TRAIN_ONLY)


def stand_still(node, number, arrays):
    return arrays


def step_of(strategy, grid, start=None):
    start = start or initial()
    result = strategy.start(grid, start, num_rounds=1)
    after = plain(result.arrays)
    step = np.concatenate([(after[name] - a).ravel() for name, a in plain(start).items()])
    return step, result.train_metrics_clientapp[1]


def gaussian_epsilon(shift, delta=1e-5):
    """Balle and Wang's exact curve."""

    def excess(epsilon):
        high, low = shift / 2 - epsilon / shift, -shift / 2 - epsilon / shift
        return stats.norm.cdf(high) - np.exp(epsilon) * stats.norm.cdf(low) - delta

    return optimize.brentq(excess, 0, 100)


@pytest.mark.parametrize(
    "make",
    [
        fedavg,
        lambda: strategies.FedProx(**TRAIN_ONLY, proximal_mu=0.1),
        lambda: strategies.FedAvgM(**TRAIN_ONLY, server_momentum=0.7, server_learning_rate=0.4),
        lambda: strategies.FedAdam(**TRAIN_ONLY, eta=0.3, beta_1=0.5),
        lambda: strategies.FedYogi(**TRAIN_ONLY, tau=0.1),
        lambda: strategies.FedMedian(**TRAIN_ONLY),
    ],
)
def test_without_noise_it_is_flowers_own_clipping_wrapper(make):
    theirs = strategies.DifferentialPrivacyServerSideFixedClipping(make(), 0.0, 0.5, 3)
    ours = MetricPrivacy(make(), clip_norm=0.5, noise_multiplier=0)
    expected, found = (plain(s.start(LocalGrid(), initial(), 3).arrays) for s in (theirs, ours))
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5)


def test_metric_privacy_divides_its_noise_by_the_distance():
    def shift_bias(node, number, arrays):
        return arrays | {"bias": arrays["bias"] + np.float32([node / 4, 0])}

    strategy = MetricPrivacy(fedavg(), noise_multiplier=0.3)
    step, metrics = step_of(strategy, LocalGrid(shift_bias), initial(LARGE))
    assert metrics["distance"] == pytest.approx(0.25)
    assert step[:-2].std() == pytest.approx(0.3 / (3 * 0.25), rel=0.03)
    assert "epsilon" not in metrics


def test_a_silent_client_does_not_change_the_noise():
    grid = LocalGrid(lambda node, number, arrays: arrays if node else None, names="abcd")
    strategy = CentralDP(fedavg(), clients=4, clip_norm=2.0, noise_multiplier=1.0)
    assert step_of(strategy, grid, initial(LARGE))[0].std() == pytest.approx(0.5, rel=0.03)


def test_a_client_moves_the_mean_by_c_over_n_whatever_count_it_claims():
    def only_the_largest(node, number, arrays):
        return wander(node, number, arrays) if node == 2 else arrays

    strategy = CentralDP(fedavg(), clients=3, clip_norm=0.6, noise_multiplier=0)
    step, metrics = step_of(strategy, LocalGrid(only_the_largest))
    assert np.linalg.norm(step) == pytest.approx(0.2, rel=1e-5)
    assert "epsilon" not in metrics
    assert strategy.spent is None


def test_planned_sizes_weigh_sites_by_name():
    def only_south(node, number, arrays):
        return arrays if node == 0 else wander(node, number, arrays)

    plan = {"weight_cap": 300, "planned_sizes": {"south": 100, "north": 900}}
    strategy = CentralDP(fedavg(), clients=2, noise_multiplier=0, **plan)
    step, metrics = step_of(strategy, LocalGrid(only_south))
    assert np.linalg.norm(step) == pytest.approx(100 / 400, rel=1e-5)
    assert (metrics["left-out"], strategy.claim.largest_weight) == pytest.approx((1, 0.75))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda arrays: arrays | {"bias": np.float32([np.nan, 0])},
        lambda arrays: arrays | {"bias": np.ones(3, np.float32)},
        lambda arrays: arrays | {"bias": np.array(["a", "b"])},
    ],
)
def test_a_bad_reply_is_left_out_and_reported(spoil, caplog):
    grid = LocalGrid(lambda node, number, arrays: arrays if node else spoil(arrays))
    step, metrics = step_of(CentralDP(fedavg(), clients=3, noise_multiplier=0), grid)
    assert np.abs(step).max() < 1e-6
    assert metrics["left-out"] == 1
    assert "Node 0 is left out" in caplog.text


def test_arrays_are_paired_by_name():
    def backwards(node, number, arrays):
        return dict(reversed(wander(node, number, arrays).items()))

    steps = [
        step_of(CentralDP(fedavg(), clients=3, noise_multiplier=0), LocalGrid(train))[0]
        for train in (wander, backwards)
    ]
    np.testing.assert_array_equal(*steps)


def test_batch_norm_survives_noise_and_a_server_optimiser():
    state = {name: a.numpy() for name, a in torch.nn.BatchNorm1d(50).state_dict().items()}

    def train(node, number, arrays):
        return wander(node, number, arrays) | {"num_batches_tracked": np.array(40 + node)}

    strategy = CentralDP(strategies.FedAdam(**TRAIN_ONLY), clients=3, noise_multiplier=9.0)
    after = plain(strategy.start(LocalGrid(train), record(state), num_rounds=3).arrays)
    assert {name: a.dtype for name, a in after.items()} == {n: a.dtype for n, a in state.items()}
    assert after["running_var"].min() >= 0
    assert after["num_batches_tracked"] == 0


def test_it_reports_epsilon_each_round_and_stops_at_the_budget(tmp_path, caplog):
    expected = [gaussian_epsilon(2 * np.sqrt(rounds) / 4) for rounds in (1, 2, 3, 4)]
    strategy = CentralDP(fedavg(), clients=3, noise_multiplier=4.0, budget=expected[3] - 0.01)
    result = Recorder(strategy, tmp_path).start(LocalGrid(), initial(), num_rounds=10)
    reported = [metrics["epsilon"] for metrics in result.train_metrics_clientapp.values()]
    assert reported == pytest.approx(expected[:3], rel=1e-4)
    assert "Stopped after 3 of 10 rounds" in caplog.text

    manifest = read(tmp_path)[0].manifest
    assert (manifest.finished, manifest.rounds_run) == (True, 3)
    assert (manifest.claim.guarantee, manifest.claim.sigma) == (strategy.spent, 4 / 3)
    with pytest.raises(PrivacyBudgetExhausted):
        strategy.configure_train(4, result.arrays, ConfigRecord(), LocalGrid())
    assert strategy.start(LocalGrid(), result.arrays, num_rounds=1).arrays == result.arrays


def test_a_target_epsilon_is_met_and_never_passed():
    strategy = CentralDP(fedavg(), clients=3, epsilon=5.0, rounds=2)
    result = strategy.start(LocalGrid(), initial(), num_rounds=4)
    assert len(result.train_metrics_clientapp) == 2
    assert 4.98 < strategy.spent.epsilon <= 5


def test_no_seed_decides_the_noise():
    def noise():
        np.random.seed(0)  # noqa: NPY002
        torch.manual_seed(0)
        strategy = CentralDP(fedavg(), clients=3, noise_multiplier=1.0)
        return step_of(strategy, LocalGrid(stand_still))[0]

    assert not np.isclose(noise(), noise()).all()


def test_system_noise_is_gaussian(monkeypatch):
    monkeypatch.setattr("os.urandom", np.random.default_rng(0).bytes)
    assert stats.kstest(SystemNoise().normal(1, 2, 50_000), "norm", (1, 2)).pvalue > 0.01
    for byte in (b"\x00", b"\xff"):
        monkeypatch.setattr("os.urandom", byte.__mul__)
        assert 8 < abs(SystemNoise().normal()) < 9


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"noise_multiplier": float("nan")}, "noise_multiplier"),
        ({"noise_multiplier": 1, "clip_norm": -1}, "clip_norm"),
        ({"noise_multiplier": 1, "delta": float("inf")}, "delta"),
        ({"noise_multiplier": 1, "clip_nrom": 1}, "clip_nrom"),
        ({"noise_multiplier": 1, "secret_sampling": True}, "secret_sampling"),
        ({"noise_multiplier": 1, "budget": 1}, "does not cover one round"),
        ({"noise_multiplier": 0, "budget": 100}, "does not cover one round"),
        ({"epsilon": 1}, "rounds"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, named):
    with pytest.raises(InputError, match=named):
        CentralDP(fedavg(), clients=3, **settings)


def test_a_rule_that_the_noise_does_not_cover_is_refused(tmp_path):
    for inner in (strategies.FedMedian(), strategies.Krum(), Recorder(fedavg(), tmp_path)):
        with pytest.raises(InputError, match=type(inner).__name__):
            CentralDP(inner, clients=3, noise_multiplier=1.0)


def test_two_nodes_of_one_site_count_once():
    def only_north(node, number, arrays):
        return arrays if node == 1 else wander(0, number, arrays)

    plan = {"weight_cap": 100, "planned_sizes": {"north": 100, "south": 100}}
    strategy = CentralDP(fedavg(), clients=2, noise_multiplier=0, **plan)
    step, metrics = step_of(strategy, LocalGrid(only_north, ("north", "south", "north")))
    assert (np.linalg.norm(step), metrics["left-out"]) == pytest.approx((1 / 2, 1), rel=1e-5)


def network():
    """A frozen layer, then one with BatchNorm that trains."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 30), nn.Linear(30, 30), nn.BatchNorm1d(30), nn.Linear(30, 2))
    model[0].requires_grad_(False)
    return model


def state_of(model, *, named):
    state = model.state_dict()
    return {n if named else str(at): a.numpy().copy() for at, (n, a) in enumerate(state.items())}


def really_train(node, number, arrays):
    model = network()
    model.load_state_dict(
        dict(zip(model.state_dict(), map(torch.tensor, arrays.values()), strict=True))
    )
    torch.manual_seed(node)
    model(torch.randn(8, 4)).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1).step()
    return state_of(model, named="0" not in arrays)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("told", [True, False])
def test_only_the_network_says_what_is_frozen_and_variances_stay_valid(named, told, caplog):
    start = state_of(network(), named=named)
    strategy = CentralDP(
        fedavg(), clients=3, noise_multiplier=9.0, model=network() if told else None
    )
    after = plain(strategy.start(LocalGrid(really_train), record(start), num_rounds=1).arrays)
    assert list(after) == list(start)
    found = dict(zip(network().state_dict(), after.values(), strict=True))
    same = {n for n, a in network().state_dict().items() if np.array_equal(found[n], a)}
    assert same == {"2.num_batches_tracked", *(["0.weight", "0.bias"] if told else [])}
    assert found["2.running_var"].min() == 0
    assert found["1.weight"].std() == pytest.approx(3, rel=0.15)
    assert ("Give model=" in caplog.text) != told


@pytest.mark.parametrize(
    ("module", "dropped"),
    [
        (network(), None),
        (network(), "num_batches_tracked"),
        (nn.BatchNorm1d(5, affine=False), None),
        (nn.TransformerEncoderLayer(8, 2, 8), None),
    ],
)
def test_running_variances_are_found_in_a_list_and_nothing_else_is(module, dropped):
    state = {n: a for n, a in module.state_dict().items() if not n.endswith(dropped or "?")}
    guessed = guessed_names({str(at): array for at, array in enumerate(state.values())})
    assert [name.endswith("running_var") for name in guessed.values()] == [
        name.endswith("running_var") for name in state
    ]


def only(name):
    def train(node, number, arrays):
        return arrays | {name: wander(node, number, arrays)[name]}

    return train


@pytest.mark.parametrize(
    "odd_one",
    [only("bias"), wander, stand_still, lambda node, number, arrays: {"bias": arrays["bias"] + 1}],
)
def test_no_clients_decide_which_arrays_get_noise(odd_one):
    grid = LocalGrid(lambda node, *rest: (only("bias") if node else odd_one)(node, *rest))
    step, metrics = step_of(CentralDP(fedavg(), clients=3, noise_multiplier=1.0), grid)
    assert step.all()
    assert metrics["left-out"] == 0


def test_another_network_is_refused():
    strategy = MetricPrivacy(fedavg(), noise_multiplier=1.0, model=network())
    with pytest.raises(InputError, match="network that the clients train"):
        strategy.start(LocalGrid(), initial(), num_rounds=1)


@pytest.mark.parametrize(("first_bad", "rounds", "asked"), [(1, 1, 1), (1, 9, 2), (3, 9, 5)])
def test_it_stops_with_the_cause_when_no_reply_can_be_used(first_bad, rounds, asked):
    def train(node, number, arrays):
        return {f"module.{n}": a for n, a in arrays.items()} if number >= first_bad else arrays

    grid, strategy = LocalGrid(train), CentralDP(fedavg(), clients=3, noise_multiplier=1.0)
    with pytest.raises(InputError, match=r"no reply could be used.*'module\.weight'"):
        strategy.start(grid, initial(), num_rounds=rounds)
    assert max(grid.sent)[0] == asked


def test_a_round_that_nobody_answers_does_not_stop_it():
    grid = LocalGrid(lambda node, number, arrays: arrays if number % 2 == 0 else None)
    result = CentralDP(fedavg(), clients=3, noise_multiplier=1.0).start(grid, initial(), 6)
    assert len(result.train_metrics_clientapp) == 6
