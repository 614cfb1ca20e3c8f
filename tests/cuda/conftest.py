import shutil

import pytest

pytest.register_assert_rewrite("kernel_cases", "kernel_runs", "emulator")


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def gpu(libraries, monkeypatch):
    """The emulated GPU."""
    from emulator import Gpu

    pytest.importorskip("cupy")
    if not shutil.which("g++"):
        pytest.skip("emulating a GPU needs g++")
    emulated = Gpu(libraries)
    emulated.install(monkeypatch)
    return emulated
