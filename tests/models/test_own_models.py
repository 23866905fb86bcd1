import numpy as np
import pytest
import torch

from fedaudit.support.errors import InputError

BATCH = np.linspace(0, 1, 4 * 64, dtype=np.float32).reshape(4, 1, 8, 8)
ENDING_WITH = """
    class Net(nn.Linear):
        def forward(self, x):
            z = super().forward(x.flatten(1))
            return {}
    return Net(64, classes)
"""


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("z, x", "returns a tuple"),
        ("(z, x) if self.training else z", "returns a tuple"),
        ("{'logits': z}", "returns a dict"),
        ("z[:, :2]", "returns shape (4, 2), not (4, 3)"),
        ("z.softmax(1)", "returns probabilities"),
        ("z.sigmoid()", "ends in a sigmoid"),
        ("z / 0", "not finite"),
        ("z.detach()", "nothing would be learnt"),
        ("nn.functional.dropout(z)", "different ways"),
        ("z.view(32, -1)", "net.py, line 9"),
        ("z.tanh().add_(1)", "inplace operation"),
    ],
)
def test_a_mismatch_is_explained(own, output, message):
    (fault,) = own(ENDING_WITH.format(output)).check(BATCH)
    assert message in str(fault)


@pytest.mark.parametrize("output", ["z", "z.log_softmax(1)", "z / 0.5"])
def test_logits_in_any_form_pass(own, output):
    assert own(ENDING_WITH.format(output)).check(BATCH) == []


def test_a_single_logit_for_two_classes_gets_its_own_remedy(own):
    (fault,) = own(ENDING_WITH.format("z[:, 0]"), classes=2).check(BATCH)
    assert "single logit" in fault.remedy


def test_a_wrong_input_size_names_the_shape_that_the_data_has(own):
    body = "return nn.Sequential(nn.Flatten(), nn.Linear(784, classes))"
    (fault,) = own(body).check(BATCH)
    assert "(1, 8, 8)" in fault.remedy
    with pytest.raises(InputError, match=r"data\.image_size"):
        own(body, freeze="backbone")


@pytest.mark.parametrize(
    "model",
    [
        "nn.Sequential(nn.Flatten(), nn.LazyLinear(classes))",
        "nn.DataParallel(nn.Sequential(nn.Flatten(), nn.Linear(64, classes)))",
    ],
)
def test_lazy_and_wrapped_models_become_ordinary_ones(own, model):
    factory = own(f"return {model}")
    assert factory.check(BATCH) == []
    assert factory.build(1).state_dict()["1.weight"].shape == (3, 64)
    torch.testing.assert_close(factory.build(1).state_dict(), factory.build(1).state_dict())


def test_a_model_made_on_import_is_copied_for_each_build(tmp_path, create):
    code = "from torch import nn\nNET = nn.Linear(4, 3)\nbuild = lambda shape, classes: NET\n"
    (tmp_path / "net.py").write_text(code)
    factory = create((4,), name="net.py:build")
    factory.build(0).bias.data.zero_()
    assert factory.build(0).bias.all()
    with pytest.raises(InputError, match="'NET' is not a function"):
        create((4,), name="net.py:NET")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return None", "returned NoneType"),
        ("raise KeyError('depth')", "net.py, line 5: KeyError"),
        ("net = nn.Linear(1, 1); net.rows = (x for x in []); return net", "copying the model"),
        ("net = nn.Flatten(); net.spare = nn.LazyLinear(2); return net", "never run"),
    ],
)
def test_a_function_that_gives_no_usable_model_is_explained(own, body, message):
    with pytest.raises(InputError, match=message):
        own(body)
