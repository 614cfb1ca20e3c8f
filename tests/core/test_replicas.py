"""Replicas share out the matrices. Threads stand for the processes."""

import dataclasses

import numpy as np
import pytest
from thread_ranks import on_every_rank

import polyopt
import problems
from polyopt.adapter import ArrayBackend, ParamGroup, ParamState, Partition, Ranks, Stepper
from polyopt.runtime import replicas

SHAPES = [(12, 7), (9, 9), (5, 16), (9, 9), (3, 4)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Turning(problems.GloballyNormalized):
    """A user's rule with a product, shared state and scalar state."""

    def init(self, xp, param):
        return {"average": xp.zeros_like(param), "weight": 1.0}

    def update(self, xp, param, grad, state, step):
        average = 0.5 * state["average"] + grad @ (xp.matrix_transpose(grad) @ grad)
        lr = self.lr * state["weight"] / polyopt.scalar.sqrt(state["squares"])
        return param - lr * average, {"average": average, "weight": 0.9 * state["weight"]}


def arrays(shapes, seed):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


class Run:
    def __init__(self, rule, peers=None, shapes=SHAPES, engine="auto"):
        self.rule, self.shapes = rule, shapes
        self.stepper = Stepper(ArrayBackend(np.zeros(1)), engine, 1, max_grad_norm=5.0)
        self.stepper.replicas = peers
        self.states = [ParamState(x, str(at), at == 2) for at, x in enumerate(arrays(shapes, 0))]

    def step(self, grads, listings=1):
        self.stepper.step([(ParamGroup(self.rule, self.states), grads)] * listings)

    def train(self, steps=4, listings=1):
        for step in range(1, steps + 1):
            grads = arrays(self.shapes, step)
            grads[step] = None  # That moves other matrices to new owners too.
            self.step(grads, listings)
        return self.values()

    def values(self):
        return [
            (x.param.copy(), x.step, x.scalars, {key: a.copy() for key, a in x.arrays.items()})
            for x in self.states
        ]


@pytest.mark.parametrize(
    ("rule", "engine", "listings"),
    [
        (polyopt.Muon(lr=0.02), "auto", 1),
        (polyopt.Muon(lr=0.02), "auto", 2),
        (polyopt.SOAP(precondition_frequency=2), "eager", 1),
        (problems.Whitened(), "eager", 1),
        (Turning(), "auto", 1),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_every_replica_has_the_weights_and_the_state_of_one_process(rule, engine, listings):
    def train(grid):
        return Run(rule, *grid, engine=engine).train(listings=listings)

    np.testing.assert_equal(on_every_rank((3,), train), [train(())] * 3)


def test_replicas_have_equal_work_and_more_matrices_take_no_more_collectives(monkeypatch):
    stepped, draft = [], replicas.ReplicaStep.draft

    def counting(self, work, draft_own):
        def noting(own):
            stepped.append(sorted(grad.shape for grad in own[0][1] if grad is not None))
            return draft_own(own)

        return draft(self, work, noting)

    def collectives(shapes):
        def work(grid):
            Run(polyopt.Muon(), *grid, shapes, "eager").step(arrays(shapes, 1))
            return grid[0].calls

        return on_every_rank((2,), work)

    monkeypatch.setattr(replicas.ReplicaStep, "draft", counting)
    assert collectives([(8, 8)] * 8 + [(16, 16)]) == [3, 3]
    assert sorted(stepped) == [[(8, 8)] * 8, [(16, 16)]]
    assert collectives([(8, 8)] * 2) == [3, 3]


def test_messages_that_fill_several_buckets(monkeypatch):
    def train(grid):
        return Run(polyopt.Muon(), *grid, engine="eager").train(steps=2)

    monkeypatch.setattr(replicas, "BUCKET_BYTES", 330)
    np.testing.assert_equal(on_every_rank((2,), train), [train(())] * 2)


def other_gradient(run, grads):
    grads[3] *= 1.1


def missing_gradient(run, grads):
    grads[4] = None


def state_not_loaded(run, grads):
    run.states[0].reset()
    run.stepper.invalidate_plan()


def flat_pieces(run, grads):
    state = run.states[0]
    state.partition = Partition.in_flat_buffer(SHAPES[0], run.stepper.replicas, 84, 84)
    run.stepper.ranks = Ranks(state.param)


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        (other_gradient, ["must have equal gradients"] * 2),
        (missing_gradient, ["with gradients for the same ones"] * 2),
        (state_not_loaded, ["load the state on every rank"] * 2),
        (flat_pieces, ["Rank 1 of replica_group cannot", "'0' is divided in another way"]),
    ],
)
def test_a_fault_on_one_rank_stops_all_before_anything_is_written(fault, messages):
    def work(grid):
        run, grads = Run(polyopt.Muon(), *grid, engine="eager"), arrays(SHAPES, 9)
        run.train(steps=1)
        if grid[0].rank:
            fault(run, grads)
        before = run.values()
        with pytest.raises((ValueError, RuntimeError), match=messages[grid[0].rank]):
            run.step(grads)
        np.testing.assert_equal(run.values(), before)
        return True

    assert on_every_rank((2,), work) == [True, True]
