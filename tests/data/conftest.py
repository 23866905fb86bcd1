import pytest

from fedaudit.data.load import load_dataset
from fedaudit.data.settings import DataSettings
from fedaudit.support.errors import InputError


@pytest.fixture
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture
def load(tmp_path, store):
    """A data set from the keys of a `[data]` table, in a spec that lies in `tmp_path`."""

    def load(source, seed=0, reads="class", **keys):
        settings = DataSettings(source=source, **keys)
        return load_dataset(settings, tmp_path, seed, store, reads)

    return load


@pytest.fixture
def refusal(load):
    """The message with which such a table is refused, a line for each fault."""

    def refusal(source, **keys):
        with pytest.raises(InputError) as caught:
            load(source, **keys)
        return str(caught.value)

    return refusal
