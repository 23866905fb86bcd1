import textwrap

import pytest

from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings


@pytest.fixture
def create(tmp_path):
    """A factory from the keys of a `[model]` table, for three classes."""

    def create(shape=(1, 8, 8), classes=3, **keys):
        return ModelFactory.create(ModelSettings(**keys), tmp_path, shape, classes)

    return create


@pytest.fixture
def own(tmp_path, create):
    """A factory from the body of a user's function."""

    def own(body, **keys):
        header = "import torch\nfrom torch import nn\n\ndef build(shape, classes):\n"
        (tmp_path / "net.py").write_text(header + textwrap.indent(textwrap.dedent(body), "    "))
        return create(name="net.py:build", **keys)

    return own
