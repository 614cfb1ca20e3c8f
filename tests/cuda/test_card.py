"""Both engines on a real GPU, against the CPU engine. Run `pytest -m cuda tests/cuda`.

The Triton cases also run on AMD's GPUs.
"""

import importlib.util
import os
import subprocess
import sys

import card_sides
import pytest

pytestmark = pytest.mark.cuda
FRAMEWORKS = ["cupy", "torch", "paddle", "mindspore"]
CHECKS = ["rules", "types", "streams", "subnormals"]
TORCH_CHECKS = ["scaler", "layouts", "auto", "drop_ins", "graphs", "clipping", "compact"]
NVIDIA, AMD = ("/dev/nvidiactl", "/dev/dxg"), ("/dev/kfd",)  # their drivers, and that of WSL


@pytest.mark.parametrize(
    ("framework", "check", "engine"),
    [
        *((name, check, "fused") for name in FRAMEWORKS for check in CHECKS),
        *(("torch", check, "fused") for check in TORCH_CHECKS),
        *(("torch", check, "triton") for check in CHECKS + TORCH_CHECKS),
    ],
)
def test_the_gpu_follows_the_cpu_engine(framework, check, engine):
    if not any(map(os.path.exists, NVIDIA + AMD if engine == "triton" else NVIDIA)):
        pytest.skip("needs a GPU")
    for package in (framework, "triton" if engine == "triton" else "cupy"):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    command = [sys.executable, card_sides.__file__, framework, check, engine]
    status = subprocess.run(command).returncode
    if status == card_sides.UNAVAILABLE:
        pytest.skip(f"this build of {framework} cannot use the GPU")
    assert status == 0
