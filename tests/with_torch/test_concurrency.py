"""Threads, and processes forked from one that has stepped."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch_runs import assert_same, assert_same_runs, parameters, parameters_of, train

import polyopt
from polyopt_torch import Optimizer

LARGE = [(600, 500)]  # enough for a kernel to use two threads


def run(rule, steps=4):
    return train(Optimizer(parameters(LARGE), rule, threads=2), steps)


def test_two_optimizers_step_on_two_threads():
    rules = [polyopt.Lamb(always_adapt=True, weight_decay=0), polyopt.Adafactor(maximize=True)]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run, rules, [12, 12]))
    for found, rule in zip(together, rules, strict=True):
        assert_same_runs(found, run(rule, 12))


class SteppingDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return parameters_of(run(polyopt.AdamW(), index + 1))[0].detach()


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_workers_can_step_and_do_not_disturb_the_parent():
    dataset = SteppingDataset()
    expected = [dataset[0], dataset[1]]
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    for index, found in enumerate(loader):
        assert_same([found, dataset[index]], [expected[index]] * 2)
    assert index == 1
