"""What MindFormers saves in mixed precision and under accumulation, in files made by hand."""

import ml_dtypes
import numpy as np
import pytest

import polyopt
from polyopt.frameworks.files import write

MASTER = np.linspace(0.1, 0.9, 6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("pending", [0.0, 0.5])
def test_master_weights_are_kept_and_pending_gradients_are_reported(tmp_path, pending):
    tree = {
        "fc.weight": MASTER.astype(ml_dtypes.bfloat16),
        "main_param.fc.weight": MASTER,
        "adam_m.fc.weight": MASTER / 10,
        "adam_v.fc.weight": MASTER / 100,
        "accu_grads.fc.weight": np.full((2, 3), pending, np.float32),
        "global_step": np.array([3], np.int32),
        "learning_rate": np.array(0.01, np.float32),
    }
    write("mindspore", file := tmp_path / "run.ckpt", tree)
    found = polyopt.load(file, optimizer="mindformers.AdamW")
    state = found.state["fc.weight"]
    assert (list(found.weights), state.step) == (["fc.weight"], 3)
    np.testing.assert_array_equal(state.master, MASTER)
    np.testing.assert_array_equal(state.arrays["second_moment"], MASTER / 100)
    assert ("accumulated" in str(found.origin.findings.dropped)) == bool(pending)
