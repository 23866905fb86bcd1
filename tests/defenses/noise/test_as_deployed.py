"""What a client sends under a defence, against the framework's own code and exact arithmetic."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.supercore import differential_privacy as flower
from nvflare.apis.dxo import DXO, DataKind, MetaKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.filters.percentile_privacy import PercentilePrivacy as Filter

from fedaudit.defenses.central_dp import CentralDP
from fedaudit.defenses.global_dp import GlobalDP
from fedaudit.defenses.local_dp import LocalDP
from fedaudit.defenses.percentile_privacy import PercentilePrivacy
from fedaudit.federation.layout import Layout
from fedaudit.federation.training import ClientFit
from tests.defenses.noise.support import along_first, server, setup_of


def setup_with(**arrays):
    module = torch.nn.ParameterDict(arrays)
    model = SimpleNamespace(build=lambda seed: module)
    return setup_of(model=model, batch_size=10, local_epochs=2), Layout.of_module(module)


def sent(defense, setup, layout, change, records=25):
    start = torch.ones(layout.size)
    fit = ClientFit(0, start, range(records), 0)
    return setup.training([defense]).as_sent(layout, [fit], (start + change)[None])[0] - start


def test_local_dp_mod_sends_a_single_number_bare_and_so_has_no_epsilon():
    setup, layout = setup_with(a=torch.zeros(50), temperature=torch.tensor(1.0))
    change = torch.cat([torch.ones(50), torch.tensor([12.0])])
    theirs = [array.numpy().copy() for array in layout.views(change).values()]
    flower.compute_clip_model_update(theirs, [np.zeros_like(array) for array in theirs], 1.0)
    flower.add_gaussian_noise_inplace(theirs, 5.0)
    assert sent(LocalDP(round_epsilon=1.0), setup, layout, change)[-1] == theirs[-1] == 12
    assert "temperature" in LocalDP(round_epsilon=1.0).guarantees(setup).reason
    assert LocalDP(noise_multiplier=5.0).guarantees(setup)[0].epsilon > 0
    assert sent(LocalDP(noise_multiplier=0.0), setup, layout, change).norm() == pytest.approx(1)


def test_central_dp_keeps_one_clients_bound_among_many_and_at_large_weights():
    """A weight near 1e5 moves in steps of 1/128, and one client may move it by 1/1,000."""
    setup, start = setup_of([100] * 1000), torch.full([8], 1e5)
    others = torch.randn(999, 8, generator=torch.Generator().manual_seed(0))

    def means(own):
        step = server(CentralDP(noise_multiplier=2.0), setup)
        deltas = torch.cat([along_first(own), others])
        return torch.stack([step(deltas, start=start)[0] for _ in range(200)]).double().mean(dim=0)

    clipped = (others / others.norm(dim=1, keepdim=True).clamp(min=1)).sum(dim=0) / 1000
    assert (means(0.0) - clipped).abs().max() < 1e-3
    assert (means(9.0) - means(0.0)).norm() == pytest.approx(1e-3, abs=5e-4)


def test_global_dp_states_no_epsilon_where_flowers_sum_rounds_too_much():
    setup, _ = setup_with(a=torch.full([100], 1e5))
    assert "float32" in GlobalDP(noise_multiplier=1.0).guarantees(setup).reason


@pytest.mark.parametrize(("given", "reported"), [(None, 6), (1, 1)])
def test_percentile_privacy_is_nvflares_filter(given, reported):
    frozen = torch.nn.Parameter(torch.zeros(20), requires_grad=False)
    setup, layout = setup_with(a=torch.zeros(80), b=torch.tensor(0.0), frozen=frozen)
    change = torch.randn(81, generator=torch.Generator().manual_seed(0)) / 8
    arrays = {name: array.numpy().copy() for name, array in layout.views(change).items()}
    meta = {MetaKey.NUM_STEPS_CURRENT_ROUND: reported}
    dxo = DXO(DataKind.WEIGHT_DIFF, arrays | {"frozen": np.zeros(20)}, meta)
    theirs = Filter(55.5, 0.03).process_dxo(dxo, None, FLContext()).data
    defense = PercentilePrivacy(percentile=55.5, gamma=0.03, steps=given)
    ours = sent(defense, setup, layout, change)
    np.testing.assert_allclose(ours, np.append(theirs["a"], theirs["b"]), atol=1e-6)
    assert 0 < (ours == 0).sum() < 50
    assert "no noise" in defense.guarantees(setup).reason
