"""Any rule as a torch optimizer: engines, groups and odd tensors."""

import weakref

import numpy as np
import pytest
import torch
from torch_runs import (
    assert_close_runs,
    assert_same,
    assert_same_runs,
    copies,
    drift,
    give_gradients,
    parameters,
    parameters_of,
    rule_id,
    train,
)

import onnx_cases
import polyopt
import problems
from polyopt_torch import AdamW, Optimizer

every_engine = pytest.mark.parametrize("engine", ["fused", "eager"])


@pytest.mark.parametrize("rule", [polyopt.AdamW(), problems.RowNormalized()], ids=rule_id)
def test_the_bits_are_those_of_numpy(rule):
    ours = Optimizer(parameters(), rule)
    plain = problems.numpy_run(rule, problems.weights(), problems.gradients(10))
    assert_same(parameters_of(train(ours, 10, schedule=False)), list(map(torch.tensor, plain)))


def test_onnx_nodes_run_on_tensors():
    onnx_cases.check_all(torch.from_numpy, torch.Tensor.numpy)


def test_groups_override_options_as_native_groups_do():
    def groups():
        first, *rest = parameters()
        return [{"params": first, "lr": 0.1, "betas": (0.5, 0.6)}, {"params": rest, "name": "b"}]

    ours = train(Optimizer(groups(), polyopt.AdamW(lr=0.02, weight_decay=0.3)), 20)
    native = train(torch.optim.AdamW(groups(), lr=0.02, weight_decay=0.3), 20)
    assert_close_runs(ours, native, parameters())
    assert ours.param_groups[1]["name"] == "b"
    with pytest.raises(ValueError, match="different rules"):
        ours.rule  # noqa: B018


def test_a_groups_own_rule_inherits_nothing():
    matrix, _, vector, _ = parameters()
    groups = [{"params": [matrix], "rule": polyopt.Muon()}, {"params": [vector]}]
    optimizer = train(Optimizer(groups, polyopt.AdamW(lr=0.5, eps=0.1)), 2, schedule=False)
    assert [group.rule for group in optimizer.groups] == [
        polyopt.Muon(),
        polyopt.AdamW(lr=0.5, eps=0.1),
    ]
    assert optimizer.state[matrix].keys() == {"step", "gradient_average"}


@pytest.mark.parametrize(
    ("group", "error", "message"),
    [
        ({"weight_dacay": 0.1}, TypeError, "Did you mean 'weight_decay'"),
        ({"momentum": 0.9}, TypeError, "no option 'momentum'"),
        ({"lr": -1.0}, ValueError, "lr must be"),
        ({"sparse": True}, ValueError, "'dense' or 'lazy'"),
        ({"rule": polyopt.Adam}, TypeError, "Expected a rule"),
    ],
)
def test_a_bad_group_is_refused(group, error, message):
    first, second, *_ = parameters()
    optimizer = Optimizer([first], polyopt.Adam())
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": [second], **group})
    assert len(optimizer.param_groups) == 1


def test_set_changes_one_group_or_all():
    optimizer = Optimizer([{"params": each} for each in parameters()[:2]], polyopt.Adafactor())
    optimizer.set(global_norm=3.0)
    optimizer.set(group=1, lr=0.5)
    found = [(group.rule.global_norm, group.rule.lr) for group in optimizer.groups]
    assert found == [(3.0, 0.01), (3.0, 0.5)]


def _transposed(tensor):
    return tensor.mT.contiguous().mT


def _channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def _every_other(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def _broadcast(tensor):
    return tensor[:1].expand(tensor.shape)


@every_engine
@pytest.mark.parametrize("rule", [polyopt.Adam(), polyopt.Adafactor(beta1=0.5)], ids=rule_id)
@pytest.mark.parametrize(
    ("param_layout", "grad_layout"),
    [
        (_channels_last, torch.clone),
        (torch.clone, _channels_last),
        (_transposed, _every_other),
        (_every_other, _transposed),
        (_channels_last, _broadcast),
    ],
    ids=lambda each: each.__name__,
)
def test_strides_do_not_change_the_result(engine, rule, param_layout, grad_layout):
    shapes = [(4, 3, 5, 5)]
    (start,), (plain,) = parameters(shapes, torch.float64), parameters(shapes, torch.float64)
    odd = torch.nn.Parameter(param_layout(start.detach().clone()))
    optimizers = [Optimizer([param], rule, engine=engine) for param in (odd, plain)]
    for step, (grad,) in enumerate(problems.gradients(6, shapes, "float64")):
        odd.grad = (grad_layout if step % 3 else torch.clone)(torch.tensor(grad))
        plain.grad = odd.grad.contiguous()
        for optimizer in optimizers:
            optimizer.step()
    assert_close_runs(*optimizers, [start], 1e-12)


@every_engine
@pytest.mark.parametrize("name", ["AdamW", "NAdam", "ASGD"])
def test_empty_and_zero_dimensional_tensors(engine, name):
    shapes = [(0, 3), (), (1,), (33,)]
    native = train(getattr(torch.optim, name)(parameters(shapes), lr=0.05), 10)
    ours = train(Optimizer(parameters(shapes), getattr(polyopt, name)(lr=0.05), engine=engine), 10)
    assert_close_runs(ours, native, parameters(shapes))


def test_a_gradient_that_no_longer_fits_changes_nothing():
    ours, untouched = (train(AdamW(parameters()), 2) for _ in range(2))
    parameters_of(ours)[-1].grad.data = torch.ones(3)
    with pytest.raises(ValueError, match="gradient of parameter '3' must have shape"):
        ours.step()
    assert_same_runs(ours, untouched)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
def test_a_gradient_may_have_another_type_than_its_parameter():
    (param,), (plain,) = parameters([(9, 4)]), parameters([(9, 4)])
    param.grad_dtype = torch.bfloat16
    param.grad = torch.linspace(-1, 1, 36).reshape(9, 4).bfloat16()
    plain.grad = param.grad.float()
    for each in (param, plain):
        Optimizer([each], polyopt.SGD(lr=0.1)).step()
    assert_same(param, plain)


def test_a_zero_gradient_without_memory():
    ours, native = AdamW(parameters(), lr=0.1), torch.optim.AdamW(parameters(), lr=0.1)
    for optimizer in (ours, native):
        train(optimizer, 2).zero_grad()
        for param in parameters_of(optimizer):
            param.sgn().backward(torch.ones_like(param))
            assert param.grad.data_ptr() == 0
        optimizer.step()
    assert_close_runs(ours, native, parameters())


@pytest.mark.parametrize("engine", ["auto", "foreach", "eager"])
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_zeros_without_memory_step_like_other_zeros(engine, max_grad_norm, steps_before):
    settings = {"engine": engine, "max_grad_norm": max_grad_norm}
    ours, plain = (Optimizer(parameters(), polyopt.AdamW(lr=0.1), **settings) for _ in range(2))
    for optimizer in (ours, plain):
        train(optimizer, steps_before)
    for _ in range(2):
        ours.zero_grad()
        for param, other in zip(parameters_of(ours), parameters_of(plain), strict=True):
            param.sgn().backward(torch.ones_like(param))
            other.grad = torch.zeros_like(other)
        ours.step()
        plain.step()
    assert_same(parameters_of(ours), parameters_of(plain))


def test_a_lazy_module_may_take_its_shape_after_the_optimizer_was_made():
    model = torch.nn.LazyLinear(2)
    optimizer = AdamW(model.parameters())
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(optimizer.state[model.weight]["exp_avg"], torch.full((2, 5), 0.1))


def test_no_gradient_is_kept_alive():
    optimizer = train(AdamW(parameters()), 2)
    gradient = weakref.ref(parameters_of(optimizer)[0].grad)
    optimizer.zero_grad()
    assert gradient() is None


def test_eval_and_train_swap_the_weights():
    optimizer = train(Optimizer(parameters(), polyopt.ScheduleFreeAdamW(lr=0.05)), 10)
    params = parameters_of(optimizer)
    training = copies(params)
    optimizer.eval()
    assert drift(params, training, parameters()) > 0.01
    give_gradients(params, [np.ones(param.shape) for param in params])
    with pytest.raises(RuntimeError, match="eval mode"):
        optimizer.step()
    optimizer.train()
    assert drift(params, training, parameters()) < 1e-6
