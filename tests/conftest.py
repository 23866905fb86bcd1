import os

import pytest
import torch
from hypothesis import settings

# Left alone, Flower sends telemetry and checks for updates, and Ray reports usage.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
)

torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests share finished jobs with each other, and never with the user."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDAUDIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
