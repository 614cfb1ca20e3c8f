"""Data-parallel processes on the loopback interface share out the matrices."""

import pytest
import replica_ranks
import torch
from torch_runs import assert_same
from two_ranks import HAS_FSDP2, launch

pytestmark = pytest.mark.integration


def outcomes(count, folder):
    launch(replica_ranks, count, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(count)]


@pytest.mark.slow(keep=1)
def test_ddp_ranks_have_the_bits_of_each_doing_all_and_resume_from_one_rank(tmp_path):
    first, second = outcomes(2, tmp_path)
    assert_same(first, second)
    assert_same(first, {name: dict.fromkeys(x, x["alone"]) for name, x in first.items()})


@pytest.mark.slow
@pytest.mark.skipif(not HAS_FSDP2, reason="FSDP2 needs a GPU in this torch")
def test_replicas_of_shards(tmp_path):
    first, *others = outcomes(4, tmp_path)
    assert_same(others, [first] * 3)
    assert_same(first, {name: dict.fromkeys(x, x["alone"]) for name, x in first.items()})
