import os
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, settings

import gingham
from gingham import engine
from gingham.settings import CACHE_VARIABLE, read_settings

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="llvm:0", help="the engine device to test")
    parser.addoption("--gpu", default="", help="as GINGHAM_GPU: whose tile shapes to use")
    parser.addoption("--features", default="", help="as GINGHAM_FEATURES")
    parser.addoption("--programs", type=int, default=150, help="how many random programs to try")


@pytest.fixture(scope="session", autouse=True)
def private_environment(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("GINGHAM_")]:
            patch.delenv(name)
        patch.setenv(CACHE_VARIABLE, str(tmp_path_factory.mktemp("cache")))
        patch.setenv("GINGHAM_GPU", request.config.getoption("--gpu"))
        patch.setenv("GINGHAM_FEATURES", request.config.getoption("--features"))
        yield


@pytest.fixture(scope="session")
def registered(request, private_environment):
    return gingham.device(request.config.getoption("--device"))


@pytest.fixture
def restart(registered):
    """Gives the device a new engine with these settings, so that no earlier plan is reused."""

    def start(**changes):
        chosen = replace(read_settings(), **changes)
        torch.gingham.backend.engine = engine.make_engine(torch.gingham.device_id, chosen)
        return torch.gingham.backend.engine

    return start


@pytest.fixture
def device(registered, restart):
    restart()
    torch.manual_seed(0)
    return registered


@pytest.fixture
def threads():
    """Sets PyTorch's number of threads for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
