"""`polyopt.testing` passes what is right, and names where the rest goes wrong."""

import dataclasses
import math

import numpy as np
import pytest

import polyopt
from polyopt.testing import assert_equivalent, check_rule
from problems import RowNormalized


def rule_that(update):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Wrong(polyopt.Rule):
        lr: float = 0.01

        def init(self, xp, param):
            return {"average": xp.zeros_like(param)}

        def update(self, xp, param, grad, state, step):
            average = update(xp, state["average"], grad, step)
            return param - self.lr * xp.astype(xp.asarray(average), param.dtype), {
                "average": average
            }

    return Wrong()


def in_place(xp, average, grad, step):
    average += grad
    return average


def strays_when_fused(xp, average, grad, step):
    late = step >= 3 and grad.ndim == 1 and not isinstance(grad, np.ndarray)
    return average + grad * (1.01 if late else 1.0)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (in_place, r"purity: at step 1, in tensor 0 .* changes state 'average' in place"),
        (lambda xp, a, g, t: a + np.tanh(g), r"purity: at step 1, in tensor 0 .*with xp alone"),
        (lambda xp, a, g, t: np.tanh(a + g), r"state 'average' comes back as a numpy\.ndarray"),
        (lambda xp, a, g, t: xp.astype(a + g, xp.float64), r"'average' comes back as .*float64"),
        (lambda xp, a, g, t: xp.sum(g), r"state 'average' comes back as .* of shape \(\)"),
        (lambda xp, a, g, t: a + g / float(xp.max(g)), "cannot be fused"),
        (
            strays_when_fused,
            r"first differ at step 3, in tensor 2 of shape \(19,\), state 'average'",
        ),
        (lambda xp, a, g, t: a + g / math.sqrt(t), r"graph mode: .*test_testing\.py, line"),
    ],
)
def test_a_rule_made_wrong_is_caught(update, message):
    with pytest.raises(AssertionError, match=message):
        check_rule(rule_that(update), frameworks=())


def test_a_rule_that_is_wrong_in_one_framework_is_caught():
    def update(xp, average, grad, step):
        return average + grad * (2.0 if type(grad).__module__ == "torch" else 1.0)

    with pytest.raises(AssertionError, match=r"torch's eager engine.*step 1, in tensor 0"):
        check_rule(rule_that(update), frameworks=["torch"])


@pytest.mark.slow
def test_a_right_rule_passes_everywhere():
    check_rule(RowNormalized(), steps=6, shapes=[(12, 7), (19,)])


@pytest.mark.parametrize("cls", polyopt.rules.BUILT_IN, ids=lambda cls: cls.name)
@pytest.mark.slow(keep=3)
def test_the_built_in_rules_pass(cls):
    check_rule(cls(), frameworks=())


@pytest.mark.parametrize(
    "rule",
    [
        polyopt.Muon(output_split=5),
        polyopt.Muon(output_split=(4, 1, 1), output_interleave=3, inputs_first=True),
        polyopt.NorMuon(output_split=3, input_split=3),
    ],
)
def test_the_default_shapes_suit_a_split_muon(rule):
    check_rule(rule, steps=3, frameworks=())


def test_the_default_shapes_suit_two_splits_and_tell_them_apart():
    with pytest.raises(AssertionError, match="first differ"):
        assert_equivalent(polyopt.Muon(output_split=5), polyopt.Muon(output_split=3), steps=3)


def test_equal_optimizers_of_two_frameworks_pass():
    def build(params):
        import torch

        return torch.optim.AdamW(params, lr=0.01, eps=1e-6)

    assert_equivalent(("torch", build), ("paddle.AdamW", {"learning_rate": 0.01, "epsilon": 1e-6}))


def test_a_difference_is_placed():
    with pytest.raises(AssertionError, match=r"step 1, in tensor 0 .*state 'square_average'"):
        assert_equivalent(
            polyopt.RMSprop(alpha=0.9), ("mindspore.RMSProp", {"learning_rate": 0.01})
        )
    with pytest.raises(
        AssertionError, match=r"step 1, in tensor 0 of shape \(12, 7\), the weights"
    ):
        assert_equivalent(polyopt.Adam(), polyopt.Adam(eps_before_correction=True))


def test_a_comparison_that_shows_nothing_fails():
    with pytest.raises(AssertionError, match="Neither optimizer moved"):
        assert_equivalent(polyopt.SGD(lr=0), polyopt.Adam(lr=0))
    with pytest.raises(TypeError, match="live optimizer"):
        assert_equivalent(polyopt.Optimizer([np.ones(2)], polyopt.SGD()), polyopt.SGD())
