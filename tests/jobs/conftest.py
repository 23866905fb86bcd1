import pytest

from fedaudit.jobs.cache import Cache
from tests.jobs.jobs import recipe_in


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    return recipe_in(tmp_path_factory.mktemp("recipe"))


@pytest.fixture(autouse=True)
def _jobs_of_tests_are_reused(monkeypatch):
    monkeypatch.setenv("FEDAUDIT_RESUME", "tests")


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")
