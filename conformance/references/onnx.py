"""ONNX's training operators, as its reference evaluator computes them."""

import numpy as np

from conformance.problem import keyed, stacked
from onnx_cases import evaluator_for, make_node

_STATE = {
    "Adagrad": ["square_sum"],
    "Momentum": ["gradient_trace"],
    "Adam": ["first_moment", "second_moment"],
}


def run(op_type, attributes, rate, problem):
    # One tensor at a time, because the evaluator rounds several tensors' Adam to float32.
    evaluate, names = evaluator_for(make_node(op_type, attributes)), _STATE[op_type]

    def snapshots():
        rows = [[each, *(np.zeros_like(each) for _ in names)] for each in problem.weights()]
        for step, grads in enumerate(problem.gradients()):
            count = step + (op_type == "Adam")  # Adam corrects no bias at a count of 0.
            numbers = [np.array(rate * problem.factor(step)), np.array(count, np.int64)]
            weights = problem.weights() if problem.restarts else [row[0] for row in rows]
            rows = [
                evaluate([*numbers, weight, grad, *row[1:]])
                for weight, grad, row in zip(weights, grads, rows, strict=True)
            ]
            states = [dict(zip(names, row[1:], strict=True)) for row in rows]
            yield keyed([row[0] for row in rows], states)

    return stacked(snapshots())
