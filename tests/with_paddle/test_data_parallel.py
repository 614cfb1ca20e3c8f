"""Two processes on the loopback interface, which replicate a model."""

import data_parallel_rank
import numpy as np
import pytest
from paddle_ranks import run_ranks
from paddle_runs import Net, assert_follows, assert_identical

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(data_parallel_rank, [folder / f"rank{rank}.npz" for rank in range(2)], folder)
    return {file.stem: list(np.load(file).values()) for file in folder.glob("*.npz")}


@pytest.mark.slow
def test_replicas_that_share_out_the_matrices_have_the_same_weights_and_state(saved):
    assert_identical(saved["shared0"], saved["shared1"])
    first = Net().first_weights()
    assert_follows(saved["shared1"][: len(first)], saved["alone1"][: len(first)], first, 2e-5)


@pytest.mark.slow
def test_two_ranks_agree_with_one_process_on_the_whole_batch(saved):
    first, second = saved["rank0"], saved["rank1"]
    assert_identical(first, second)
    assert_follows(first, data_parallel_rank.trained(), Net().first_weights(), 5e-5)
