"""Saving and loading with MindSpore's own functions."""

import json
from pathlib import Path

import mindspore
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops
from mindspore.experimental import optim as experimental
from ms_runs import (
    RULES,
    assert_same,
    parameters,
    rates,
    run,
    saved,
    shapes_for,
    tensors,
    through_file,
    value,
    values,
    with_numpy,
)

import polyopt
import polyopt_mindspore
import problems
from polyopt import CheckpointError
from polyopt_mindspore import Optimizer

WEIGHTS, GRADIENTS = problems.weights(), problems.gradients(12)
EARLY, LATE = GRADIENTS[:6], GRADIENTS[6:]
LOADERS = {
    "load_param_into_net": lambda target, file: mindspore.load_param_into_net(target, file, True),
    "load_state_dict": lambda target, file: target.load_state_dict(file),
}
each_loader = pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)


def trained(optimizer, gradients=EARLY):
    run(optimizer, gradients)
    return optimizer


@each_loader
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_every_rule_resumes_exactly(rule, load, tmp_path):
    shapes = shapes_for(rule)
    gradients = problems.gradients(12, shapes)
    gradients[2][0] = gradients[5][1] = None  # Step counts then differ.
    first, second = (
        Optimizer(
            parameters(problems.weights(shapes, seed=seed)), rule, learning_rate=rates(0.03, 12)
        )
        for seed in (0, 1)
    )
    run(second, gradients[:2])
    load(second, through_file(trained(first, gradients[:6]), tmp_path))
    assert_same(saved(trained(second, gradients[6:])), saved(trained(first, gradients[6:])))


@pytest.mark.parametrize(
    ("rule", "native"),
    [
        (polyopt.SGD(lr=0.1, momentum=0.9), lambda params: nn.SGD(params, 0.1, 0.9)),
        (polyopt.Adam(lr=0.1, eps_before_correction=True), lambda params: nn.Adam(params, 0.1)),
        (
            polyopt.AdamW(lr=0.1, eps=1e-6, bias_correction=False),
            lambda params: nn.AdamWeightDecay(params, 0.1, weight_decay=0.01),
        ),
        (polyopt.AdamW(lr=0.1), lambda params: experimental.AdamW(params, 0.1)),
        (polyopt.Adagrad(lr=0.1), lambda params: experimental.Adagrad(params, 0.1)),
    ],
)
def test_optimizer_and_the_class_with_the_same_update_load_each_other(rule, native, tmp_path):
    expected, makers = with_numpy(rule, WEIGHTS, GRADIENTS), [native, lambda p: Optimizer(p, rule)]
    for at, (source, target) in enumerate([makers, makers[::-1]]):
        file = through_file(trained(source(parameters())), tmp_path, f"{at}.ckpt")
        optimizer = target(params := parameters())
        mindspore.load_param_into_net(optimizer, file, strict_load=True)
        run(optimizer, LATE)
        assert problems.drift(values(params), expected, WEIGHTS) < 2e-5


WRONG = {
    "another class": (lambda p: nn.Momentum(p, 0.1, 0.9), polyopt_mindspore.Adam, "moment"),
    "other betas": (lambda p: nn.Adam(p, beta1=0.5), polyopt_mindspore.Adam, "betas of the saved"),
    "less state": (nn.Adam, lambda p: polyopt_mindspore.Adam(p, use_amsgrad=True), r"vhat\.w0"),
    "other epsilon": (
        lambda p: Optimizer(p, polyopt.AdamW(eps=1e-3)),
        lambda p: Optimizer(p, polyopt.AdamW()),
        r"eps=0\.001",
    ),
    "another rule": (
        lambda p: Optimizer(p, polyopt.Lion()),
        lambda p: Optimizer(p, polyopt.AdaBelief()),
        "gradient_spread",
    ),
    "other momentum": (
        lambda p: nn.SGD(p, momentum=0.5),
        lambda p: Optimizer(p, polyopt.SGD(momentum=0.9)),
        r"'momentum' is 0\.5",
    ),
}


@pytest.mark.parametrize(("source", "target", "message"), WRONG.values(), ids=WRONG)
def test_wrong_state_is_refused_at_once_or_at_every_later_step(source, target, message, tmp_path):
    file = through_file(trained(source(parameters())), tmp_path)
    optimizer, twin = (trained(target(parameters()), LATE) for _ in range(2))
    with pytest.raises(CheckpointError, match=message):
        optimizer.load_state_dict(file, strict=False)
    assert_same(saved(optimizer), saved(twin))
    assert_same(saved(trained(optimizer)), saved(trained(twin)))

    mindspore.load_param_into_net(optimizer, file, strict_load=True)
    before = saved(optimizer)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=message):
            optimizer(tensors(EARLY[0]))
    assert_same(saved(optimizer), before)
    mindspore.load_param_into_net(optimizer, through_file(twin, tmp_path, "right.ckpt"))
    assert_same(saved(trained(optimizer)), saved(trained(twin)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moment2.w0": np.ones((7, 12), "float32")}, r"'moment2.w0' must be .*\(12, 7\)"),
        ({"moment2.w0": np.full((12, 7), "x")}, "'moment2.w0' must be float32"),
        ({"moment2.w3": None}, "lacks 'moment2.w3'"),
        ({"w1": None}, "lacks: 'w1'"),
        ({"vhat.w0": np.ones((12, 7), "float32")}, "no place here: 'vhat.w0'"),
        ({"global_step": np.array([-3])}, "count of steps"),
    ],
)
def test_load_state_dict_checks_before_it_writes(change, message):
    state = saved(trained(polyopt_mindspore.Adam(parameters()))) | change
    optimizer = trained(polyopt_mindspore.Adam(parameters(), 0.5), LATE[:2])
    before = saved(optimizer)
    with pytest.raises(CheckpointError, match=message):
        optimizer.load_state_dict({key: each for key, each in state.items() if each is not None})
    assert_same(saved(optimizer), before)


@pytest.mark.parametrize("source", ["state_dict", "parameters_dict"])
def test_live_dictionaries_load_with_their_list_of_lrs_and_momentum(source):
    first = trained(polyopt_mindspore.SGD(parameters(), rates(0.1, 12), momentum=0.9))
    second = polyopt_mindspore.SGD(parameters(), rates(0.5, 12))
    second.load_state_dict(getattr(first, source)())
    assert_same(saved(trained(second, LATE)), saved(trained(first, LATE)))


@each_loader
@pytest.mark.parametrize("make", [polyopt_mindspore.Rprop, polyopt_mindspore.ASGD])
def test_a_checkpoint_from_before_the_first_step_starts_the_run_again(make, load, tmp_path):
    optimizer = make(parameters())
    file = through_file(optimizer, tmp_path)
    expected = saved(trained(optimizer))
    load(optimizer, file)
    assert_same(saved(trained(optimizer)), expected)


@each_loader
def test_empty_parameters_are_not_missed_in_a_file(load, tmp_path):
    shapes = [(0, 3), (4,)]
    first, second = (Optimizer(parameters(problems.weights(shapes)), polyopt.Lion()) for _ in "ab")
    gradients = problems.gradients(3, shapes)
    load(second, through_file(trained(first, gradients), tmp_path))
    assert_same(saved(trained(second, gradients)), saved(trained(first, gradients)))


@each_loader
def test_eval_mode_and_an_lr_set_for_one_group_are_saved(load, tmp_path):
    first, second = (
        Optimizer([{"params": params[:2]}, {"params": params[2:]}], RULES["ScheduleFreeAdamW"])
        for params in (parameters(), parameters())
    )
    first.set(group=1, lr=0.2)
    trained(first).eval()
    load(second, through_file(first, tmp_path))
    assert [group.rule.lr for group in second.groups] == [0.03, 0.2]
    for optimizer in (first, second):
        optimizer.train()
    assert_same(saved(trained(second, LATE)), saved(trained(first, LATE)))


def test_betas_set_for_one_group_outlast_the_shared_powers(tmp_path):
    rule = polyopt.Adam(eps_before_correction=True)
    first, second = (Optimizer([{"params": [p]} for p in parameters()], rule) for _ in range(2))
    for optimizer in (first, second):
        optimizer.set(group=1, betas=(0.5, 0.7))
    second.load_state_dict(through_file(trained(first), tmp_path))
    assert_same(saved(trained(second, LATE)), saved(trained(first, LATE)))


def test_counters_and_single_arrays_can_be_changed_as_in_the_native_class():
    results = []
    for module in (polyopt_mindspore, nn):
        optimizer = module.Adam(params := parameters(), rates(0.1, 40))
        ops.assign(optimizer.global_step, Tensor([20], mindspore.int32))
        run(optimizer, EARLY)
        zeros = ops.zeros(params[0].shape)
        # The native class has compiled by now, and would not see new memory.
        ops.assign(optimizer.moment1[0], zeros) if module is nn else optimizer.moment1[0].set_data(
            zeros
        )
        results.append(values(trained(optimizer, LATE).parameters))
    assert problems.drift(*results, WEIGHTS) < 1e-5


def test_a_cell_that_renames_the_optimizers_parameters_saves_and_loads(tmp_path):
    cells = [nn.Cell(), nn.Cell()]
    for cell in cells:
        cell.optimizer = Optimizer(parameters(), polyopt.AdamW())
    run(cells[0].optimizer, EARLY)
    file = through_file(cells[0], tmp_path)
    assert "optimizer.exp_avg.w0" in file
    mindspore.load_param_into_net(cells[1], file)
    assert_same(*(saved(trained(cell.optimizer, LATE)) for cell in cells))


def test_safetensors_files_load(tmp_path):
    first, second = (Optimizer(parameters(), RULES["NAdam"]) for _ in range(2))
    path = str(tmp_path / "run.safetensors")
    mindspore.save_checkpoint(trained(first), path, format="safetensors")
    mindspore.load_checkpoint(path, net=second, format="safetensors")
    assert_same(saved(trained(second, LATE)), saved(trained(first, LATE)))


def test_format_1_of_our_entry_still_opens():
    text = Path(__file__).with_name("record_format_1.json").read_text()
    assert json.loads(text)["format"] == 1
    rule = polyopt.ScheduleFreeAdamW(warmup_steps=3)
    optimizer = Optimizer([{"params": [each]} for each in parameters()], rule)
    state = saved(optimizer) | {"global_step": np.array([6], "int32")}
    state["polyopt"] = np.frombuffer(text.encode().ljust(state["polyopt"].size), "uint8")
    optimizer.load_state_dict(state)
    assert [group.rule.lr for group in optimizer.groups] == [0.0025, 0.0025, 0.0025, 0.2]
    holder = nn.Cell()
    holder.w0, holder.w1, holder.w2, holder.w3 = optimizer.parameters
    checkpoint = polyopt_mindspore.export(holder, optimizer)
    assert [each.step for each in checkpoint.state.values()] == [5, 4, 6, 6]
    assert checkpoint.evaluating


def test_a_compiled_graph_still_misses_new_memory():
    """So `load_param_into_net` must come before the first compiled step, for any optimizer."""
    counter = Parameter(Tensor([0.0]), name="counter")

    @mindspore.jit
    def count():
        return ops.assign(counter, counter + 1)

    count()
    counter.set_data(Tensor([10.0]))
    count()
    assert value(counter) == 10
