"""What a script asks for is followed or refused."""

import dataclasses

import pytest
import torch
from torch_runs import assert_same, copies, parameters, through_a_file, train

import polyopt
import polyopt_torch
from polyopt_torch import Optimizer

OF_THE_OPTIMIZER = [{"max_grad_norm": 0.5}, {"master_weights": True}]
NOT_IN_DROP_INS = [{"rule": polyopt.Lion()}, {"rounding": "stochastic"}, {"sparse": "lazy"}]
NOT_IN_DROP_INS += [{"rule": "lion"}, {"state_dtype": torch.bfloat16}, {"cautious": True}]
CASES = [(lambda x: Optimizer(x, polyopt.SGD()), each) for each in OF_THE_OPTIMIZER]
CASES += [(polyopt_torch.SGD, each) for each in OF_THE_OPTIMIZER + NOT_IN_DROP_INS]


@pytest.mark.parametrize(("make", "setting"), CASES)
def test_a_groups_setting_that_has_no_effect_is_refused_whenever_it_comes(make, setting):
    (key,), params = setting, parameters()
    with pytest.raises(ValueError, match=key):
        make([{"params": params, **setting}])
    optimizer = make(params[:1])
    with pytest.raises(ValueError, match=key):
        optimizer.add_param_group({"params": params[1:], **setting})
    assert len(optimizer.param_groups) == 1
    optimizer.param_groups[0] |= setting
    with pytest.raises(ValueError, match=key):
        train(optimizer, 1)
    assert_same(params, parameters())


@pytest.mark.parametrize("make", [polyopt_torch.AdamW, lambda x: Optimizer(x, polyopt.AdamW())])
def test_a_saved_run_that_ignored_such_a_key_goes_on_without_it(make):
    native = train(torch.optim.AdamW([{"params": parameters(), "max_grad_norm": 0.5}]), 2)
    optimizer = make(copies(native.param_groups[0]["params"]))
    optimizer.load_state_dict(through_a_file(native.state_dict()))
    found, expected = (train(each, 4, 2).param_groups[0]["params"] for each in (optimizer, native))
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-7)


def test_a_group_may_repeat_what_the_optimizer_does():
    group = {"params": parameters(dtype=torch.bfloat16), "master_weights": True}
    optimizer = train(
        Optimizer([group | {"max_grad_norm": None}], polyopt.SGD(), master_weights=True), 1
    )
    assert all("master_param" in each for each in optimizer.state.values())


@pytest.mark.parametrize(("given", "missing"), [("to_eval", "to_train"), ("to_train", "to_eval")])
def test_weights_are_not_swapped_one_way(given, missing):
    class OneWay(polyopt.SGD):
        pass

    setattr(OneWay, given, lambda self, xp, param, state: 2 * param)
    params = parameters()
    optimizer = train(Optimizer(params, OneWay()), 2)
    before = copies(params)
    with pytest.raises(TypeError, match=f"defines {given} but not {missing}"):
        optimizer.eval()
    optimizer.train()
    assert_same(params, before)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BySize(polyopt.Rule):
    def init(self, xp, param):
        return {"share": xp.full_like(param, 1 / param.size)}

    def update(self, xp, param, grad, state, step):
        factor = 3.0 if xp.sum(grad, axis=0).size == 5 else 1.0
        return param - factor * state["share"] * grad / grad.size, state


@pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
def test_size_is_the_number_of_elements_on_every_engine(engine):
    param = torch.nn.Parameter(torch.zeros(2, 5))
    param.grad = torch.ones(2, 5)
    optimizer = Optimizer([param], BySize(), engine=engine)
    optimizer.step()
    torch.testing.assert_close(param, torch.full((2, 5), -0.03))
    assert type(param) is torch.nn.Parameter
    assert type(optimizer.state[param]["share"]) is type(param.grad) is torch.Tensor


def test_size_is_the_number_of_elements_where_state_starts_on_a_device():
    param = torch.nn.Parameter(torch.zeros(2, 5, device="meta"))
    param.grad = torch.ones_like(param)
    optimizer = Optimizer([param], BySize(), engine="eager")
    optimizer.step()
    assert optimizer.state[param]["share"].shape == (2, 5)


def test_size_is_the_number_of_elements_for_the_optimizer_of_plain_arrays():
    param = torch.zeros(2, 5)
    polyopt.Optimizer([param], BySize(), engine="eager").step([torch.ones(2, 5)])
    torch.testing.assert_close(param, torch.full((2, 5), -0.03))
