import copy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fedaudit
from fedaudit.support.randomness import seeded_globals


def unlearned(labels=(2,), classes=6):
    """Someone's own code: one step of ascent at one of four clients."""
    with seeded_globals(0):
        model = nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, classes))
        inputs = torch.randn(8 * len(labels), 5)
    before = copy.deepcopy(model.state_dict())
    nn.functional.cross_entropy(model(inputs), torch.tensor(labels * 8)).backward()
    steps = {name: 0.1 * parameter.grad for name, parameter in model.named_parameters()}
    local, shared = ({n: before[n] + share * steps[n] for n in before} for share in (1, 0.25))
    return before, local, before, shared


def test_it_ranks_the_labels_with_their_number_known_or_not():
    models = unlearned((1, 4))
    ranking = fedaudit.ulia(*models, class_names="abcdef", threshold=0.5)
    assert sorted(ranking.guess) == ["b", "e"]
    assert list(ranking) == sorted(ranking, key=lambda pair: -pair[1])
    assert fedaudit.ulia(*models, count=3).guess == fedaudit.ulia(*models).labels[:3]
    assert fedaudit.ulia(*models, threshold=3).guess == ()


def test_history_and_weight_scale_the_scores_as_the_formula_says():
    before, local, _, shared = models = unlearned()
    change = (local["2.weight"] - before["2.weight"]).abs().mean(1).sort(descending=True)
    ranking = fedaudit.ulia(*models, weight=0.25, history=[(before, local, shared)])
    assert ranking.labels == fedaudit.ulia(*models).labels == tuple(change.indices.tolist())
    assert ranking.scores == pytest.approx((change.values / 4).tolist(), rel=1e-3)


def test_it_takes_arrays_files_and_wrapped_names(tmp_path):
    before, local, _, shared = unlearned()
    save_file(shared, tmp_path / "after.safetensors")
    arrays = {name: tensor.numpy() for name, tensor in before.items()}
    wrapped = {f"_module.{name}": tensor for name, tensor in reversed(local.items())}
    assert fedaudit.ulia(arrays, wrapped, before, tmp_path / "after.safetensors").guess == (2,)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"answer": (3, 8), "body": (8, 5)}, "answer"),
        ({"fc10": (4, 4), "fc9": (4, 4)}, "fc10"),
        ({"head": (3, 8), "query": (24, 8), "tail": (8, 8)}, "head"),
    ],
)
def test_the_output_layer_is_found_whatever_the_order_of_the_keys(shapes, expected):
    state = {f"{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    assert fedaudit.ulia(state, state, state, state).layer == f"{expected}.weight"


def test_it_asks_which_of_two_heads_is_meant():
    state = {"age.weight": torch.ones(3, 8), "illness.weight": torch.ones(5, 8)}
    models = (state,) * 4
    with pytest.raises(fedaudit.InputError, match="could be any of age, illness"):
        fedaudit.ulia(*models)
    assert len(fedaudit.ulia(*models, layer="illness")) == 5
    assert fedaudit.ulia(*models, class_names="xyz").layer == "age.weight"


def test_degenerate_cases_are_named():
    before, local, _, shared = unlearned()
    replaced = fedaudit.ulia(before, local, before, local, count=1)
    assert replaced.guess == ()
    assert "G is 0" in replaced.notes[0]
    left = fedaudit.ulia(before, None, before, shared)
    assert left.guess == (2,)
    assert "global change alone" in left.notes[0]
    assert "two classes" in fedaudit.ulia(*unlearned((1,), classes=2)).notes[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"global_before": {"conv.weight": torch.ones(3, 1, 2, 2)}}, "no linear output layer"),
        ({"local_after": {"2.weight": np.full((6, 12), np.nan)}}, "local_after: .* diverged"),
        ({"global_after": {"2.weight": torch.ones(6, 3)}}, "global_after: .* same network"),
        ({"local_before": [1], "weight": 2}, "weight: it is 2.*\n.*it is a list"),
        ({"layer": "3"}, "no linear layer is named '3'"),
        ({"count": 7}, "from 1 to 6"),
        ({"class_names": "abc"}, "3 names"),
        ({"threshold": float("nan")}, "threshold"),
        ({"history": [({}, {})]}, r"history\[0\]"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    names = ("local_before", "local_after", "global_before", "global_after")
    with pytest.raises(fedaudit.InputError, match=message):
        fedaudit.ulia(**dict(zip(names, unlearned(), strict=True)) | change)
