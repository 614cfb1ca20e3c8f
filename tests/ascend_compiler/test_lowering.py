"""triton-ascend compiles our kernels for a 910B, up to the last stage, which only CANN has.

Run it with `make test-triton-ascend`, on a machine without CANN.
"""

import platform

import pytest
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import MLIRCompilationError

from polyopt.runtime.arrays import ArrayBackend
from polyopt.runtime.executors.triton import device
from triton_sources import STEPS, sources


@pytest.fixture(scope="module", autouse=True)
def _version_of_cann(tmp_path_factory):
    """The compiler reads this file for the key of its cache."""
    home = tmp_path_factory.mktemp("cann")
    (folder := home / f"{platform.machine()}-linux").mkdir()
    (folder / "ascend_toolkit_install.info").write_text("version=9.0.0\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASCEND_HOME_PATH", str(home))
        yield


@pytest.mark.parametrize("step", STEPS)
def test_each_form_lacks_only_the_last_stage_and_has_no_float64(monkeypatch, tmp_path, step):
    monkeypatch.setattr(ArrayBackend, "widest_float", lambda *_: "float32")
    for at, source in enumerate(sources(monkeypatch, **STEPS[step])):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(cache := tmp_path / str(at)))
        with pytest.raises(MLIRCompilationError, match="Cannot find bisheng"):
            device.compiled(source, GPUTarget("npu", "Ascend910B4", 0))
        (lowered,) = cache.glob("*/*.ttadapter")
        assert "f64" not in lowered.read_text()
