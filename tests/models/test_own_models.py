import numpy as np
import pytest
import torch

from fedaudit.data.dataset import packed, separated
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.support.errors import InputError

BATCH = np.linspace(0, 1, 4 * 64, dtype=np.float32).reshape(4, 1, 8, 8)
ENDING_WITH = """
    class Net(nn.Sequential):
        def forward(self, x):
            z = super().forward(x.flatten(1))
            return {}
    return Net(nn.Linear(64, classes))
"""


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("z.argmax(1)", "returns a torch.int64"),
        ("{'logits': x, 'other': z}", "returns shape (4, 1, 8, 8), not (4, 3)"),
        ("z[:, :1]", "returns shape (4, 1), not (4, 3)"),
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


@pytest.mark.parametrize(
    "output",
    [
        "z.log_softmax(1)",
        "z, x",
        "[x, z]",
        "(z, 2 * z) if self.training else z",
        "{'aux': 2 * z, 'logits': z}",
        "{'features': x, 'scores': z}",
        "type('Output', (), {'logits': z})()",
    ],
)
def test_logits_are_found_in_whatever_the_model_returns(own, output):
    factory = own(ENDING_WITH.format(output), freeze="backbone")
    assert factory.check(BATCH) == []
    model, inputs = factory.build(0), torch.tensor(BATCH)
    expected = inputs.flatten(1) @ model[0].weight.T + model[0].bias
    torch.testing.assert_close(factory.forward(model, inputs).softmax(1), expected.softmax(1))


@pytest.mark.parametrize("output", ["z", "z.squeeze(1)"])
def test_one_logit_is_trained_by_the_binary_cross_entropy(own, output):
    body = ENDING_WITH.replace("64, classes", "64, 1")
    factory = own(body.format(output), classes=2, freeze="backbone")
    model, inputs, labels = factory.build(0), torch.tensor(BATCH), torch.tensor([0, 1, 1, 0])
    expected = torch.nn.BCEWithLogitsLoss()(model(inputs).flatten(), labels.float())
    torch.testing.assert_close(factory.task.loss(factory.forward(model, inputs), labels), expected)
    (fault,) = own(body.format(output.replace("z", "z.sigmoid()", 1)), classes=2).check(BATCH)
    assert "ends in a sigmoid" in fault.cause


@pytest.mark.parametrize(
    ("parameters", "layer"),
    [
        ("", "nn.Linear(4, 3)"),
        (", num_classes", "nn.Linear(4, num_classes)"),
        (", in_features, n_classes, bias=True", "nn.Linear(in_features, n_classes, bias)"),
        (", wide=False, num_classes=10", "nn.Linear(5 if wide else 4, num_classes)"),
        (", input_size, outputs", "nn.Linear(input_size[0], outputs)"),
        (", input_dim, output_dim", "nn.Linear(input_dim, output_dim)"),
        (
            ", input_shape, hidden=4, num_classes=2",
            "nn.Linear(hidden, num_classes)",
        ),
        (", size, k=4, num_classes=2", "nn.Linear(k, num_classes)"),
        (", size, hidden=4", "nn.Linear(hidden, 3)"),
        (", size, dropout=0.5", "nn.Linear(4, int(6 * dropout))"),
        (", hidden=(9, 4), num_classes=2", "nn.Linear(hidden[1], num_classes)"),
        (", shape, n, num_features=1, out_features=4", "nn.Linear(out_features, n * num_features)"),
        (", num_classes, out_channels=4", "nn.Linear(out_channels, num_classes)"),
        (", *sizes", "nn.Linear(sizes[0][0], sizes[1])"),
    ],
)
def test_a_class_is_given_the_sizes_that_it_asks_for(tmp_path, create, parameters, layer):
    (tmp_path / "net.py").write_text(
        "from torch import nn\nclass Net(nn.Sequential):\n"
        f"    def __init__(self{parameters}):\n        super().__init__({layer})\n"
    )
    assert create((4,), name="net.py:Net").build(0)[0].weight.shape == (3, 4)


@pytest.mark.parametrize("narrow", ["half", "bfloat16"])
def test_a_model_in_half_precision_is_audited_in_float32(own, narrow):
    body = ENDING_WITH.replace("x.flatten(1)", f"x.flatten(1).{narrow}()").format("z")
    factory = own(body.replace("classes))", f"classes)).{narrow}()"))
    assert factory.check(BATCH) == []
    assert factory.build(0)[0].weight.dtype == torch.float32


CODES = np.arange(24).reshape(4, 6)
IMAGE_AND_COLUMNS = packed([np.full((4, 1, 2, 3), 51, np.uint8), np.ones((4, 2), np.float32)])
WITH_COLUMNS = "float32 of shape 1 × 2 × 3, scaled to [0, 1] and float32 of shape 2"


@pytest.mark.parametrize(
    ("features", "parameters", "joined", "given"),
    [
        (CODES, "x", "self.codes(x).mean(1)", "int64 of shape 6"),
        (CODES, "x", "x", "float32 of shape 6"),
        (IMAGE_AND_COLUMNS, "x, columns", "torch.cat([x.flatten(1), columns], 1)", WITH_COLUMNS),
        (IMAGE_AND_COLUMNS, "x", "torch.cat([x[0].flatten(1), x[1]], 1)", WITH_COLUMNS),
        (IMAGE_AND_COLUMNS, "x, raw=False", "x.flatten(1 + raw)", WITH_COLUMNS.split(" and")[0]),
    ],
)
def test_a_model_gets_the_inputs_that_it_takes(tmp_path, features, parameters, joined, given):
    (tmp_path / "net.py").write_text(
        "import torch\nfrom torch import nn\nclass Net(nn.Module):\n"
        "    def __init__(self):\n        super().__init__()\n"
        "        self.codes, self.head = nn.Embedding(24, 2), nn.LazyLinear(3)\n"
        f"    def forward(self, {parameters}):\n        return self.head({joined})\n"
    )
    blanks, shape = (np.zeros_like(features[:1]), np.zeros(1, int)), separated(features)[0].shape
    factory = ModelFactory.create(ModelSettings(name="net.py:Net"), tmp_path, shape[1:], 3, blanks)
    assert factory.check(features) == []
    assert factory.describe_inputs() == given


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
    assert create((4,), name="net.py:NET").build(0).weight.shape == (3, 4)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return None", "returned NoneType"),
        ("raise KeyError('depth')", "net.py, line 5: KeyError"),
        ("net = nn.Linear(1, 1); net.rows = (x for x in []); return net", "copying the model"),
        (
            "n = nn.Flatten(); n.x = nn.LazyLinear(2); return nn.Sequential(n, nn.Linear(64, 3))",
            "never run",
        ),
    ],
)
def test_a_function_that_gives_no_usable_model_is_explained(own, body, message):
    with pytest.raises(InputError, match=message):
        own(body)


def test_a_functions_options_keep_their_defaults(tmp_path, create):
    code = "from torch import nn\nbuild = lambda bias=False, hidden=4: nn.Linear(hidden, 3, bias)\n"
    (tmp_path / "net.py").write_text(code)
    layer = create((4,), name="net.py:build").build(0)
    assert (layer.weight.shape, layer.bias) == ((3, 4), None)


@pytest.mark.parametrize(
    ("returned", "is_doubtful"),
    [
        ("self.head(x), self.other(x)", True),
        ("{'aux_logits': self.other(x), 'pred': self.head(x)}", False),
        ("x, self.head(x)", False),
    ],
)
def test_the_head_is_trained_and_a_rival_output_is_named(tmp_path, create, returned, is_doubtful):
    (tmp_path / "net.py").write_text(
        "from torch import nn\nclass Net(nn.Module):\n"
        "    def __init__(self):\n        super().__init__()\n"
        "        self.head, self.other = nn.Linear(4, 1), nn.Linear(4, 2)\n"
        f"    def forward(self, x):\n        return {returned}\n"
    )
    factory = create((4,), 2, name="net.py:Net")
    model = factory.build(0)
    factory.forward(model, torch.ones(3, 4)).sum().backward()
    assert (model.head.weight.grad is not None, model.other.weight.grad) == (True, None)
    assert (factory.rival_outputs == 2) == is_doubtful
