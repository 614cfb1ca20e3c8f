"""The CUDA source and the launch tables, run on the host and compared with the CPU engine."""

import itertools

import numpy as np

import polyopt
from kernel_cases import *  # noqa: F403
from kernel_runs import Run, assert_close
from problems import gradients, weights


def test_short_axes_in_any_order_share_one_launch_a_sweep(gpu):
    shapes = [(40, 3, 7, 7), (9, 70, 3, 3), (3, 2, 17, 11), (2, 2, 2, 700), (2, 2, 900, 2)]
    orders = list(itertools.permutations(range(4)))[::9]
    results = []
    for place in (gpu, None):

        def lay(arrays):
            return [
                array.transpose(order).copy().transpose(np.argsort(order))
                for array in arrays
                for order in orders
            ]

        run = Run(polyopt.Adafactor(), lay(weights(shapes)), place)
        for grads in gradients(2, shapes):
            run.step(lay(grads))
        results.append(run.arrays())
    assert_close(*results, lay(weights(shapes)))
    assert gpu.log.count("launch") == 2 * 10
