"""A way of dividing the model that polyopt cannot follow is refused before anything is written."""

import dataclasses

import pytest
from torch_runs import assert_same, parameters, train

import polyopt
import polyopt_torch


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecayingMatrices(polyopt.Rule):
    def update(self, xp, param, grad, state, step):
        return (0.9 * param if param.ndim > 1 else param) - self.lr * grad, {}


@pytest.mark.parametrize(
    "rule", [polyopt.SOAP(), polyopt.MARS(), polyopt.Muon(), DecayingMatrices()], ids=repr
)
def test_a_flat_buffer_in_place_of_matrices_is_refused_by_a_rule_that_would_notice(rule):
    optimizer = polyopt_torch.Optimizer(parameters([(4, 4), (3, 5)]), rule)
    flat = optimizer.param_groups[0]["params"] = parameters([(31,)])
    with pytest.raises(RuntimeError, match=f"{rule.name} needs the whole .* a flat buffer"):
        train(optimizer, 1)
    assert_same(flat, parameters([(31,)]))
    assert not optimizer.state


def test_other_replacements_of_parameters_go_on():
    shapes = [(4, 6), (4,)]
    optimizer = polyopt_torch.Optimizer(parameters([(3, 6), (3,)]), polyopt.Lamb())
    grown = optimizer.param_groups[0]["params"] = parameters(shapes)
    train(optimizer, 2)
    expected = parameters(shapes)
    train(polyopt_torch.Optimizer(expected, polyopt.Lamb()), 2)
    assert_same(grown, expected)
