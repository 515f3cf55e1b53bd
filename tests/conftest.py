import os

from pipeline.console import quiet_libraries

quiet_libraries()
# The models are tiny and the test processes run side by side, so more threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """Tiny models, adapters, checkpoints and engines, each made once. Treat them as read-only."""
    from tests.zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))
