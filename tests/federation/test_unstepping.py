import pytest
import torch

from fedaudit.federation.unstepping import Unstepper
from tests.federation.support import simulator


@pytest.mark.parametrize("aggregator", ["fedopt", "fedavgm", "fedadam", "fedyogi"])
def test_the_global_models_give_away_the_mean_in_every_round(aggregator):
    federation = simulator(aggregator=aggregator, rounds=4, server_learning_rate=0.03)
    unstep = Unstepper(federation.settings, federation.network.layout.parameters)
    for played in federation:
        mean = torch.tensor(played.counts) / played.total_count @ played.sent
        found = unstep(played.number, played.before[0], played.after[0])
        assert torch.dist(found, mean) < 0.01 * torch.dist(played.before[0], mean)
