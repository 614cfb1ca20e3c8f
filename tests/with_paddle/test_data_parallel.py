"""Two processes on the loopback interface, which replicate a model."""

import data_parallel_rank
import numpy as np
import pytest
from paddle_ranks import run_ranks
from paddle_runs import Net, assert_follows, assert_identical


@pytest.mark.slow
def test_two_ranks_agree_with_one_process_on_the_whole_batch(tmp_path):
    files = [tmp_path / f"rank{rank}.npz" for rank in range(2)]
    run_ranks(data_parallel_rank, files, tmp_path)
    first, second = (list(np.load(file).values()) for file in files)
    assert_identical(first, second)
    assert_follows(first, data_parallel_rank.trained(), Net().first_weights(), 5e-5)
