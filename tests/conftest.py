import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _configure_cache_and_threads(tmp_path_factory):
    session_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share one cache, so that each program is compiled once
        session_directory = session_directory.parent
    os.environ.setdefault("TORCHMDP_CACHE", str(session_directory / "compiled"))
    torch.set_num_threads(1)
