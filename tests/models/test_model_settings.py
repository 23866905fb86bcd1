import subprocess
import sys

import pytest
from pydantic import ValidationError

from fedaudit.models.settings import ModelSettings


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "resnet-18"}, "Use 'resnet18'"),
        ({"name": "timm"}, "there is no model 'timm'"),
        ({"name": "own"}, "there is no model 'own'"),
        ({"name": "net.py"}, "net.py:build"),
        ({"channels": [8], "pool_last": False}, "no use for 'channels' and 'pool_last'"),
        ({"name": "resnet18", "hidden": [8]}, "no use for 'hidden'"),
        ({"name": "resnet18", "pretrained": True}, "no use for 'pretrained'"),
        ({"name": "net.py:build", "dropout": 0.1}, "no use for 'dropout'"),
        ({"name": "timm:resnet18", "norm": "group"}, "no use for 'norm'"),
        ({"name": "timm:resnet18", "pretrained": True, "weights": "w.pt"}, "Keep one"),
        ({"new_output_layer": True}, "only with 'weights'"),
        ({"dropout": 1.0}, "less than 1"),
        ({"hidden": [0]}, "greater than or equal to 1"),
        ({"normalize": {"mean": 0.5, "std": 0}}, "greater than 0"),
        ({"normalize": {"mean": float("nan"), "std": 1}}, "finite"),
    ],
)
def test_bad_tables_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        ModelSettings(**keys)


@pytest.mark.parametrize(
    "keys",
    [{}, {"name": "net.py:build", "freeze": "backbone", "normalize": {"mean": 0, "std": 2}}],
)
def test_a_dumped_table_reads_back(keys):
    settings = ModelSettings(**keys)
    assert ModelSettings(**settings.model_dump()) == settings


@pytest.mark.parametrize(
    ("keys", "downloads"),
    [
        ({"name": "timm:resnet18"}, False),
        ({"name": "timm:resnet18", "pretrained": True}, True),
        ({"name": "timm:resnet18.a1_in1k"}, True),
        ({"name": "timm:resnet18.a1_in1k", "pretrained": False}, False),
        ({"name": "timm:resnet18.a1_in1k", "weights": "w.pt"}, False),
        ({"name": "net.py:build"}, False),
    ],
)
def test_weights_are_downloaded_only_when_the_spec_names_them(keys, downloads):
    assert ModelSettings(**keys).downloads_weights is downloads


def test_reading_the_table_does_not_import_torch():
    code = "import sys, fedaudit.models.settings; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
