import pytest
import torch
from torch import nn

from fedaudit.models.outputs import find_output_layer
from fedaudit.support.errors import InputError

INPUTS = torch.linspace(-1, 1, 8).view(2, 4)


class TwoHeads(nn.Module):
    """The output layer is neither the last to be defined nor the last to be called."""

    def __init__(self):
        super().__init__()
        self.head, self.body, self.auxiliary = nn.Linear(3, 3), nn.Linear(4, 3), nn.Linear(3, 3)
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        features = self.norm(self.body(x))
        logits = self.head(features)
        self.auxiliary(features)
        return logits.log_softmax(1)


def test_the_layer_is_found_by_what_it_computes_and_the_model_is_left_alone():
    model = TwoHeads()
    model.body.eval()
    assert find_output_layer(model, INPUTS.numpy()) == "head"
    assert (model.training, model.body.training) == (True, False)
    assert model.norm.num_batches_tracked == 0
    assert not model.head._forward_hooks


def test_a_rescaled_output_still_counts():
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3), nn.Tanh())
    assert find_output_layer(model, INPUTS) == "1"


def test_a_model_that_ends_in_a_convolution_is_refused():
    model = nn.Sequential(
        nn.Linear(4, 3), nn.Unflatten(1, (3, 1)), nn.Conv1d(3, 3, 1), nn.Flatten()
    )
    with pytest.raises(InputError, match=r"no torch\.nn\.Linear"):
        find_output_layer(model, INPUTS)
