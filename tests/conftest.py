import random
import sys
from collections import defaultdict

import haste  # before torch
import pytest
import support
import torch
import torch._functorch.config
from hypothesis import HealthCheck, settings
from shim import Shim, queues

from spotweld.driver import regions
from spotweld.driver.backend import Backend
from spotweld.fusion import programs
from spotweld.tools import commands

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--store-plans", action="store_true", help="use the cache of graphs throughout"
    )
    parser.addoption("--gemms-on-host", action="store_true", help="eager's, for racecheck")
    parser.addoption("--sample", action="store_true", help="run a third of each sampled test")


def pytest_configure(config):
    if config.getoption("--gemms-on-host"):
        support.around_eager = support.GemmsOnHost


def pytest_collection_modifyitems(config, items):
    groups = defaultdict(list)
    for item in items:
        if config.getoption("--sample") and item.get_closest_marker("sampled"):
            places = [x for name, x in item.callspec.params.items() if name.endswith("platform")]
            groups[f"{item.originalname} {places}"].append(item)
    left_out = [
        item
        for name, cases in groups.items()
        for item in random.Random(name).sample(cases, len(cases) * 2 // 3)
    ]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    haste.hurry()


@pytest.fixture(autouse=True)
def fresh_state(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    # Tests that patch the compiler must neither find nor leave plans.
    stores_plans = request.config.getoption("--store-plans")
    with torch._functorch.config.patch(enable_autograd_cache=stores_plans):
        yield


@pytest.fixture
def narrow_moments():
    with support.narrow_moments():
        yield


def _platform(name):
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return support.PLATFORMS[name]()


@pytest.fixture(params=["cpu", "shim", "cuda"])
def platform(request):
    """Each place where kernels run."""
    return _platform(request.param)


@pytest.fixture(params=["shim", "cuda"])
def gpu_platform(request):
    """The CUDA target, on the host shim and on hardware."""
    return _platform(request.param)


@pytest.fixture
def cpu():
    return _platform("cpu")


@pytest.fixture(params=["cpu", "cuda"])
def queued(request, monkeypatch):
    """A platform with CUDA graphs and streams: stand-ins, and the real ones."""
    if request.param == "cpu":
        queues.install(monkeypatch)
    return _platform(request.param)


@pytest.fixture
def cuda():
    return _platform("cuda")


@pytest.fixture(params=["cpu", "cuda"])
def device_platform(request):
    """Each device, for what depends on its libraries and not on our kernels."""
    return _platform(request.param)


@pytest.fixture
def graphs(monkeypatch):
    """Gets each compiled graph."""
    found = []
    monkeypatch.setattr(regions, "backend", Backend(observe=lambda graph, _: found.append(graph)))
    return found


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs a command, and returns its status and all that it said."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["spotweld", *arguments])
        with pytest.raises(SystemExit) as end:
            commands.main()
        said, status = "".join(capsys.readouterr()), end.value.code
        return (1, said + status) if isinstance(status, str) else (int(status or 0), said)

    return run


@pytest.fixture(params=["cpu", "shim", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "shim":
        monkeypatch.setattr(programs, "target_for", Shim().choose_target)
    return "cuda" if request.param == "cuda" else "cpu"
