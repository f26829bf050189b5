import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tests run side by side, and idle threads that spin would starve their neighbours.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# A shell's background job ignores Ctrl-C, and so would the commands that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Most tests name no device and expect a CPU. With "real" or "simulated", only those that are meant for a GPU run.
GPU = os.environ.get("LONGZOO_TEST_GPU")
if GPU != "real":
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
if GPU == "simulated":
    import simulated_cuda  # noqa: F401


def pytest_ignore_collect(collection_path):
    folder = collection_path.parent.name
    unsuited = folder not in ("gpu", "on_gpu") if GPU else folder == "on_gpu"
    return (collection_path.is_file() and unsuited) or None


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Token stores and compiled kernels go to a folder of this test run's own, which its workers share."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        if "LONGZOO_CACHE" not in os.environ:
            patch.setenv("LONGZOO_CACHE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"))
        yield


@pytest.fixture(autouse=True)
def _signals_restored():
    """A command that was stopped ignores signals until it exits, and later tests' processes would inherit that."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session")
def shared():
    """The folder beside the checkout that holds the originals' outputs and the books."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "reference").is_dir():
        pytest.skip("../shared, which holds the originals' outputs and the books, is absent")
    return folder


@pytest.fixture(scope="session")
def smollm2_instruct():
    """The hub id of a small chat model, once it has been fetched."""
    from longzoo.models.errors import ModelError
    from longzoo.models.loading import plan_model

    try:
        plan_model(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    except ModelError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    return name
