import pytest

from tests.site.sites import site_records, train


@pytest.fixture(scope="session")
def records():
    return site_records()


@pytest.fixture(scope="session")
def overfitted(tmp_path_factory, records):
    return train(tmp_path_factory.mktemp("run") / "recording", records)
