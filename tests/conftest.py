"""Fixtures for both packages.

GDSBATCH_REQUIRE_GPU and GDSBATCH_REQUIRE_DATA turn the matching skips into failures.
"""

import gc
import multiprocessing
import multiprocessing.forkserver
import os
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from gdsbatch.read import delivery, kept
from gdsbatch.read.cache.recent import Recent
from gdsbatch.runtime.device import choose_device
from gdsbatch.runtime.driver import gpu_count
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.mounts import is_in_memory
from gdsbatch.transport import queue
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines import ENGINES, INTERNAL_ENGINES
from gdsbatch.transport.engines.cufile import CufileEngine, PlainCufileEngine
from tests import commands, emulation
from tests.doubles import CufileDouble, GatedEngine

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def _lacking(what, reason):
    if os.environ.get(f"GDSBATCH_REQUIRE_{what}"):
        pytest.fail(reason)
    pytest.skip(reason)


def pytest_collection_modifyitems(items):
    # The longest tests go first, so that no worker is left to finish them alone.
    items.sort(key=lambda item: item.path.name != "test_notebooks.py")


def pytest_collection_finish():
    # Without this, every full collection walks all the objects that the imports made.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            choose_device("cuda")
        except InputError as error:
            _lacking("GPU", str(error))


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test begins with an empty cache of its own, in this folder."""
    folder = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
    monkeypatch.setenv("GDSBATCH_CACHE_DIR", str(folder))
    for name in ("GDSBATCH_CACHE_SIZE", "GDSBATCH_CACHE_MEMORY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("gdsbatch.read.array.recent", Recent())
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("running a kernel on the CPU needs g++")
    return emulation.build(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def decoder(request, monkeypatch):
    """The device, with the kernels emulated on the CPU or not."""
    monkeypatch.setenv("GDSBATCH_CACHE_MEMORY", "0")
    if request.param == "emulated":
        emulation.install(request.getfixturevalue("emulator"), monkeypatch)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def whole_decodes(monkeypatch):
    """The sizes of the chunks that the host decodes whole."""
    sizes, decode = [], delivery.decode
    monkeypatch.setattr(
        "gdsbatch.read.delivery.decode", lambda *a: sizes.append(a[-1]) or decode(*a)
    )
    return sizes


@pytest.fixture(scope="session")
def children():
    """Processes that start with the imports done. A process has only one fork server."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preload"])
    multiprocessing.forkserver.ensure_running()
    return context


@pytest.fixture
def command():
    """`command("recon", "info", path)` runs in this process, and gives a `CompletedProcess`."""
    return commands.run_here


@pytest.fixture
def install_engine(monkeypatch):
    """Put an engine behind a name, with a lane of its own."""
    monkeypatch.setattr(queue, "_lanes", dict(queue._lanes))

    def install(name, engine):
        monkeypatch.setitem(ENGINES if name in ENGINES else INTERNAL_ENGINES, name, lambda: engine)
        queue._lanes.pop(name, None)
        kept.fetchers.clear()
        return engine

    yield install
    kept.fetchers.clear()


@pytest.fixture
def cufile_double(install_engine):
    library = CufileDouble()
    install_engine("cufile", CufileEngine(library))
    install_engine("cufile-plain", PlainCufileEngine(library))
    yield library
    assert not library.misuse


@pytest.fixture
def gated(install_engine):
    engine = install_engine("posix", GatedEngine())
    yield engine
    engine.open_gate()


@pytest.fixture(
    params=[
        "cpu-posix",
        "cpu-cufile",
        *(pytest.param(f"cuda-{name}", marks=pytest.mark.gpu) for name in ENGINES),
    ]
)
def route(request, tmp_path):
    """The `device` and `engine` keywords. On the CPU, cuFile is the double."""
    device, engine = request.param.split("-")
    if request.param == "cpu-cufile":
        request.getfixturevalue("cufile_double")
    elif gpu_count():
        (tmp_path / "probe").write_bytes(b"x")
        try:
            client = Client(engine, write=False)
            client.check(tmp_path / "probe")
            client.close()
        except InputError as error:
            _lacking("GPU", str(error))
        (tmp_path / "probe").unlink()
    return {"device": device, "engine": engine}


@pytest.fixture
def in_memory():
    """A folder on tmpfs."""
    if not is_in_memory(Path("/dev/shm")):
        pytest.skip("there is no tmpfs at /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def data():
    default = Path(__file__).parent.parent.parent / "shared" / "data"
    folder = Path(os.environ.get("GDSBATCH_TEST_DATA", default))
    if not (folder / "tooth").is_dir():
        _lacking("DATA", f"no real scans in {folder}; set GDSBATCH_TEST_DATA")
    return folder
