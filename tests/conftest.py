import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# On the tests' small tensors further threads gain nothing, and they crawl on a busy machine.
torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", "1").partition(",")[0]))
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data, with `sets/` and `formats/` in it."""
    folder = os.environ.get("MOLBATCH_DATA")
    if not folder:
        pytest.skip("set MOLBATCH_DATA to the folder of public data to run this test")
    return Path(folder)
