"""The attacks on plain tensors, against PyTorch's own optimisers and planted records."""

import copy

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import fedaudit
from fedaudit.attacks.reconstruction import adam
from fedaudit.attacks.reconstruction.denoising import denoised
from fedaudit.attacks.reconstruction.regurgitation import is_continued
from fedaudit.attacks.reconstruction.soft_relu import SoftRelu

IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES, LABELS = torch.tensor(IMAGES / 16).float().view(-1, 1, 8, 8), torch.tensor(LABELS)
EXAMPLES = IMAGES[100:300]


def mlp():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 10))
    model[3].weight.data /= 10  # For gradients as small as those of a model of a usual size.
    return model


def cnn():
    torch.manual_seed(0)
    front = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(inplace=True), nn.Flatten()
    return nn.Sequential(*front, nn.Linear(512, 32), nn.ReLU(inplace=True), nn.Linear(32, 10))


def trained(model, count, steps, optimizer=torch.optim.Adam, rate=1e-3):
    model = copy.deepcopy(model)
    optimizer = optimizer(model.parameters(), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(IMAGES[:count]), LABELS[:count]).backward()
        optimizer.step()
    return model


def nearness(guesses, count):
    """Each record's distance to the guesses, over that to the examples."""
    true = IMAGES[:count].flatten(1)
    to_guess, to_own = (torch.cdist(true, x.flatten(1)).amin(1) for x in (guesses, EXAMPLES))
    return to_guess / to_own


def test_one_step_of_adam_is_solved_for_its_gradient():
    torch.manual_seed(0)
    weights = nn.Parameter(torch.randn(4000) / 30)
    start, weights.grad = weights.detach().double(), torch.randn(4000) * torch.logspace(-9, 0, 4000)
    torch.optim.Adam([weights], 1e-3).step()
    moves = start - weights.detach().double()
    low, high = adam.gradient_bounds(moves, adam.rounding_of(start, moves))
    sizes = weights.grad.abs()
    readable, hidden = (sizes > 1e-9) & (sizes < 1e-5), (high - low).isinf()
    assert torch.allclose(low[readable].float(), weights.grad[readable], rtol=0.02)
    assert hidden[sizes > 0.5].all()
    assert ((low < weights.grad) & (weights.grad < high))[hidden].float().mean() > 0.95


@pytest.mark.parametrize("decay", [0.0, 1.0])
def test_the_reach_of_a_single_gradient_is_that_of_pytorch(decay):
    weights = nn.Parameter(torch.zeros(6).double())
    optimizer = torch.optim.AdamW([weights], 0.01, weight_decay=decay)
    for step in range(6):
        weights.grad = torch.eye(6).double()[step]
        optimizer.step()
    assert torch.allclose(-weights.detach(), adam.reaches(0.01, 6, decay), rtol=1e-6)


@pytest.mark.parametrize(("steps", "told_rate"), [(1, 1e-3), (5, 1e-3), (5, 5e-3)])
def test_records_are_read_through_adam_even_at_an_unknown_rate(steps, told_rate):
    keys = {"local_epochs": steps, "learning_rate": told_rate, "steps": 1}
    found = fedaudit.invert_update(mlp(), trained(mlp(), 6, steps), EXAMPLES, 6, **keys)
    assert (nearness(found["dense-readout"], 6) < 0.5).sum() >= 4


def test_an_image_comes_back_through_convolutions_and_adam():
    model = cnn()
    found = fedaudit.invert_update(model, trained(model, 1, 1).state_dict(), EXAMPLES, steps=60)
    assert nearness(found["dense-readout"], 1) < 0.5
    assert nearness(found["gradient-matching"], 1) < 0.5
    assert torch.equal(model[0].weight, cnn()[0].weight)


def test_large_steps_are_matched_through_the_optimiser():
    after = trained(mlp(), 2, 3, torch.optim.SGD, 0.5)
    keys = {"optimizer": "sgd", "learning_rate": 0.5, "local_epochs": 3, "steps": 100}
    found = fedaudit.invert_update(mlp(), after, EXAMPLES, 2, **keys)
    assert nearness(found["gradient-matching"], 2).max() < 0.3


def test_noise_is_taken_out_and_a_clean_matrix_is_left_alone():
    torch.manual_seed(0)
    clean = (torch.randn(100, 4) @ torch.randn(4, 300)).double() / 2
    assert denoised(clean) is clean
    assert (denoised(clean + torch.randn(100, 300)) - clean).std() < 0.25
    assert denoised(torch.randn(100, 300).double()).std() < 0.05
    full = (torch.randn(100, 300) * torch.logspace(0, -3, 100)[:, None]).double()
    assert denoised(full) is full


def test_the_soft_relu_changes_no_output_and_no_gradient():
    model = cnn()
    plain = torch.autograd.grad(model(EXAMPLES).square().sum(), list(model.parameters()))
    with SoftRelu():
        outputs = model(EXAMPLES)
    soft = torch.autograd.grad(outputs.square().sum(), list(model.parameters()))
    assert all(torch.allclose(a, b, atol=1e-5) for a, b in zip(plain, soft, strict=True))


@pytest.mark.parametrize(
    ("right", "length", "expected"),
    [
        ([*range(7, 17)], 30, True),
        ([*range(9), *range(10, 19)], 30, False),
        ([*range(5, 10)], 10, True),
        ([*range(4)], 4, False),
    ],
)
def test_a_text_counts_as_continued_after_a_long_enough_run(right, length, expected):
    targets = torch.where(torch.arange(30) < length, 1, -1)
    outputs = torch.tensor([[1.0, 2.0 * (place in right)] for place in range(30)])
    assert is_continued(outputs[None], targets[None]).item() is expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trained": mlp()}, "Train a copy"),
        ({"trained": cnn()}, "no array '1.weight'"),
        ({"examples": EXAMPLES[:2]}, "8 or more"),
        ({"examples": EXAMPLES[..., :4]}, "no batch of logits"),
        ({"optimiser": "sgd"}, "optimiser"),
        ({"count": 0}, "1 or more"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(change, message):
    given = {"model": mlp(), "trained": trained(mlp(), 1, 1), "examples": EXAMPLES}
    with pytest.raises(fedaudit.InputError, match=message):
        fedaudit.invert_update(**given | change)
