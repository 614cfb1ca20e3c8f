"""`MuonWithAdamW` keeps what Paddle's own classes make of the parameters that they are given."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle_runs import values, wave

import polyopt
from polyopt_paddle import MuonWithAdamW, Optimizer
from problems import drift


def network():
    paddle.seed(0)
    slow = nn.Linear(8, 6, paddle.ParamAttr(learning_rate=0.25))
    return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), slow, nn.Linear(6, 9))


def train(model, optimizer):
    for step in range(3):
        (model(paddle.arange(9)).sin().sum() * 10.0**-step).backward()
        optimizer.step()
        optimizer.clear_grad()
        optimizer._learning_rate.step()
    return values(model.parameters())


def test_clipping_the_decay_filter_and_param_attr_span_both_rules():
    model = network()
    start, exempt = values(model.parameters()), model[1].weight.name
    optimizer = MuonWithAdamW(
        wave(),
        model.parameters(),
        weight_decay=0.5,
        eps=0.1,
        grad_clip=nn.ClipGradByGlobalNorm(1.0),
        apply_decay_param_fun=lambda name: name != exempt,
    )
    model, optimizer = copy.deepcopy((model, optimizer))
    model[1].weight.name = exempt
    found = train(model, optimizer)

    model = network()
    hidden = [model[1].weight, model[2].weight]
    rest = [x for x in model.parameters() if not any(x is each for each in hidden)]
    groups = [
        {"params": hidden[:1], "weight_decay": 0.0},
        {"params": hidden[1:], "learning_rate": 0.25},
        {"params": rest, "rule": polyopt.AdamW(weight_decay=0.5, eps=0.1), "learning_rate": 1.0},
    ]
    muon = polyopt.Muon(weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    by_hand = Optimizer(groups, muon, learning_rate=wave(), model=model, max_grad_norm=1.0)
    assert drift(found, train(model, by_hand), start) < 1e-5


def test_a_group_keeps_its_own_learning_rate():
    model = network()
    params = model.parameters()
    groups = [{"params": params[:3], "lr": 0.5}, {"params": params[3:], "learning_rate": 2.0}]
    found = [(x.rule.name, x.rule.lr) for x in MuonWithAdamW(0.125, groups).groups]
    np.testing.assert_equal(found, [("Muon", 0.5), ("AdamW", 0.5), ("Muon", 0.25), ("AdamW", 0.25)])


def test_a_group_that_is_added_later_must_have_a_rule():
    model = network()
    optimizer = MuonWithAdamW(0.1, model.parameters()[1:], model=model)
    with pytest.raises(ValueError, match="added later must have a 'rule'"):
        optimizer._add_param_group({"params": model[0].parameters()})
