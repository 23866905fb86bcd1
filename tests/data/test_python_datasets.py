import numpy as np
import pytest

from tests.data.samples import write

PREAMBLE = """\
import random
import numpy as np, torch
from PIL import Image
from torch.utils.data import *
x, y = torch.arange(12.0).repeat_interleave(25).view(12, 1, 5, 5), torch.arange(12) % 2
both = TensorDataset(x, y)
class Stream(IterableDataset):
    def __iter__(self): return zip(x, y)
def records():
"""


@pytest.fixture
def returning(tmp_path):
    def returning(expression):
        write(tmp_path, {"mine.py": f"{PREAMBLE}    return {expression}\n"})
        return "mine.py:records"

    return returning


@pytest.mark.parametrize(
    "expression",
    [
        "both",
        "Stream()",
        "DataLoader(both, batch_size=5, shuffle=True)",
        "[(image.numpy(), int(label)) for image, label in both]",
        "[{'image': image, 'label': label} for image, label in both]",
    ],
)
def test_the_model_is_given_what_the_dataset_gives(returning, load, expression):
    data = load(returning(expression))
    assert data.input_shape == (1, 5, 5)
    assert data.inputs(slice(None))[:, 0, 0, 0].tolist() == list(range(12))
    assert data.labels.tolist() == [0, 1] * 6


@pytest.mark.parametrize(
    "expression", ["both, Subset(both, [0, 1])", "random_split(both, [10, 2])"]
)
def test_the_second_of_two_datasets_is_the_test_set(returning, load, expression):
    data = load(returning(expression))
    assert data.test.tolist() == [len(data) - 2, len(data) - 1]


def test_pillow_images_of_mixed_sizes_with_groups_and_sites(returning, load):
    item = "Image.new('L', (4 + n, 4), 51), n % 2, {'who': y[n] + n // 2 * 2, 'at': 'NS'[n // 6]}"
    data = load(returning(f"[({item}) for n in range(12)]"), group="who", site="at", image_size=6)
    np.testing.assert_allclose(data.inputs(slice(None)), np.full((12, 1, 6, 6), 0.2))
    assert (len(set(data.groups)), data.site_names) == (12, ("N", "S"))


def test_random_transforms_come_out_alike_in_every_run(returning, load):
    source = returning("TensorDataset(x + torch.rand(1) + np.random.rand() + random.random(), y)")
    assert load(source).fingerprint == load(source).fingerprint


@pytest.mark.parametrize(
    ("expression", "keys", "message"),
    [
        ("1 / 0", {}, "mine.py, line 10: ZeroDivisionError"),
        ("[]", {}, "the dataset is empty"),
        ("x", {}, "item 0 is a Tensor with no input and label"),
        ("[(x[0], 0), (x[0], 1), (x[0, 0], 0)]", {}, "item 2 has an input of float32 (5, 5)"),
        ("[(object(), 0)]", {}, "item 0 holds a object"),
        ("both", {"group": "patient"}, "item 0 has no 'patient'"),
    ],
)
def test_what_is_no_dataset_is_explained(returning, refusal, expression, keys, message):
    assert message in refusal(returning(expression), **keys)


@pytest.mark.parametrize(
    ("item", "keys"),
    [
        ("(image, label.repeat(3)), label", {}),
        ("{'image': image, 'codes': label.repeat(3), 'label': label}", {"features": ["codes"]}),
    ],
)
def test_an_item_may_have_several_inputs(returning, load, item, keys):
    data = load(returning(f"[({item}) for image, label in both]"), **keys)
    forms = [(one.shape[1:], one.dtype.kind) for one in (data.features, *data.extra_features)]
    assert forms == [((1, 5, 5), "f"), ((3,), "i")]
    assert data.extra_features[0].tolist() == [[0] * 3, [1] * 3] * 6


def test_a_dataset_gives_several_targets(returning, load):
    data = load(returning("TensorDataset(x, torch.stack([y, y / 4], 1))"), reads="numbers")
    assert data.targets.tolist() == [[0, 0], [1, 0.25]] * 6
