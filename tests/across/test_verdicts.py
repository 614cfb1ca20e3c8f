""" "Equivalent" rests on evidence, says what it covers, and lists what has changed on the way."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from torch_saves import network, save, trained

import polyopt
import polyopt_torch
from command_line import polyopt as command
from polyopt import CheckpointError, MigrationWarning
from polyopt.formats.arrays import Named
from polyopt.frameworks.files import write
from polyopt.frameworks.paddle.layers import NAME_TABLE

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
ONES = np.ones(3, np.float32)


@pytest.mark.parametrize(("dtype", "eps"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
def test_adafactors_epsilon_follows_each_parameters_type(dtype, eps):
    model = network()
    model[0].to(dtype)
    run = trained(torch.optim.Adafactor, model)
    for checkpoint in (polyopt_torch.export(*run), polyopt.load(save(*run))):
        found = {x.parameters: x.rule["options"]["eps"][0] for x in checkpoint.groups}
        assert found == {("0.weight", "0.bias"): eps, ("1.weight", "1.bias"): None}
    assert torch.finfo(dtype).eps == eps


def home_made(*kept, **extra):
    model, optimizer = trained()
    state = optimizer.state_dict()
    state["param_groups"] = [{x: state["param_groups"][0][x] for x in ("params", *kept)} | extra]
    return save(model, state)


@pytest.mark.parametrize("kept", [("lr", "betas", "eps", "weight_decay"), ("lr", "betas", "eps")])
def test_common_keys_identify_no_class(kept):
    with pytest.raises(CheckpointError, match=r"'betas'.*shows no class.*optimizer="):
        polyopt.load(home_made(*kept))


def test_a_key_too_many_or_too_few_stops_until_it_is_resolved():
    file = home_made("lr", "betas", "eps", "weight_decay", correct_bias=True, mode="fast")
    hints = {"optimizer": "torch.AdamW"}
    with pytest.raises(CheckpointError, match=r"'correct_bias', 'mode'.*ignore="):
        polyopt.load(file, **hints)
    hints["ignore"] = ["correct_bias", "mode"]
    with pytest.raises(CheckpointError, match=r"saves 'amsgrad'.*set=.'amsgrad': False"):
        polyopt.load(file, **hints)
    report = polyopt.convert(polyopt.load(file, **hints, set={"amsgrad": False}), "torch", "out")
    assert report["dropped"] == ["The unknown settings 'correct_bias', 'mode'."]


@pytest.mark.parametrize("where", ["parameter", "optimizer"])
def test_unknown_state_stops_a_file_and_is_listed_for_a_live_run(where):
    model, optimizer = trained()
    (optimizer.state[model[0].weight] if where == "parameter" else optimizer.state)["slow"] = 3
    with pytest.raises(CheckpointError, match=r"unknown state 'slow'.*ignore="):
        polyopt.load(save(model, optimizer))
    assert len(polyopt.load("run.pt", ignore="slow").state) == 4
    with pytest.warns(MigrationWarning, match="unknown state 'slow'"):
        checkpoint = polyopt_torch.export(model, optimizer)
    assert polyopt.convert(checkpoint, "torch", "out")["dropped"] == ["The unknown state 'slow'."]


def test_state_that_an_option_has_put_out_of_use_is_listed():
    model, optimizer = trained(amsgrad=True)
    optimizer.param_groups[0]["amsgrad"] = False
    with pytest.warns(MigrationWarning, match="'max_exp_avg_sq', which the present options"):
        polyopt_torch.export(model, optimizer)


def test_unknown_state_stops_a_paddle_file():
    write("paddle", "a.pdparams", {"bias": ONES, NAME_TABLE: {"bias": "b"}})
    write("paddle", "a.pdopt", {"b_velocity_0": ONES, "b_slow_0": ONES})
    with pytest.raises(CheckpointError, match=r"unknown state 'b_slow_0'"):
        polyopt.load(".", optimizer="paddle.Momentum")
    assert list(polyopt.load(".", optimizer="paddle.Momentum", ignore="*_slow_0").state) == ["bias"]


@pytest.mark.parametrize("prefix", ["slow", "vhat"])
def test_unknown_state_stops_a_mindspore_file(prefix):
    tree = dict.fromkeys(["fc.bias", "accum.fc.bias", f"{prefix}.fc.bias"], ONES)
    write("mindspore", "a.ckpt", tree | {"global_step": np.int32([2]), "learning_rate": ONES[0]})
    hints = {"optimizer": "mindspore.Adagrad"}
    with pytest.raises(CheckpointError, match=f"unknown state '{prefix}.fc.bias'"):
        polyopt.load("a.ckpt", **hints)
    assert list(polyopt.load("a.ckpt", ignore=prefix, **hints).weights) == ["fc.bias"]
    if prefix != "vhat":
        assert len(polyopt.load("a.ckpt", frozen=prefix, **hints).weights) == 2


@pytest.mark.parametrize(
    ("key", "others"),
    [
        ("student", lambda x: {"model": x}),
        ("model", lambda x: {"teacher": x}),
    ],
)
def test_the_key_model_is_no_evidence(key, others):
    model, optimizer = trained()
    saved = {key: model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(others(network(seed=1).state_dict()) | saved, "run.pt")
    with pytest.raises(CheckpointError, match=f"sets of weights.*'{key}'.*model_key="):
        polyopt.load("run.pt")
    found = polyopt.load("run.pt", model_key=key)
    np.testing.assert_array_equal(found.weights["0.weight"], model[0].weight.detach())
    with pytest.warns(MigrationWarning, match=f"Other tensors.*'{next(iter(others({})))}'"):
        polyopt_torch.resume(found, network())


def test_the_same_holds_in_paddles_files():
    model, average = ({"bias": Named("b", x * ONES)} for x in (1, 2))
    write("paddle", "a.pdparams", {"model": average, "raw": model, "opt": {"b_velocity_0": ONES}})
    with pytest.raises(CheckpointError, match="model_key="):
        polyopt.load("a.pdparams", optimizer="paddle.Momentum")


def test_a_tensor_beside_the_weights_is_one_only_if_it_is_trained_or_named():
    model = network()
    model.scale = torch.nn.Parameter(torch.ones(()))
    model.register_buffer("mask", torch.ones(4))
    model, optimizer = trained(model=model)
    extras = {"optimizer": optimizer.state_dict(), "loss": torch.ones(()), "history": torch.ones(7)}
    torch.save(model.state_dict() | extras, "run.pt")
    report = polyopt.convert(polyopt.load("run.pt", frozen="mask"), "torch", "out")
    assert torch.load("out/model.pt").keys() == model.state_dict().keys()
    assert "'history', 'loss'" in report["dropped"][0]


def test_everything_else_in_the_files_is_listed():
    extras = {"ema": {"shadow": [torch.ones(3)]}, "scaler": {"scale": 8.0}, "epoch": 2}
    assert polyopt.convert(polyopt.load(save(*trained(), **extras)), "torch", "out")["dropped"] == [
        "Other tensors in the files: 'ema'.",
        "Other entries of the files: 'scaler'.",
    ]


def test_rounding_is_announced_before_anything_is_written():
    half = network(seed=1).bfloat16()
    run = trained(polyopt_torch.Optimizer, network().bfloat16(), rule=polyopt.AdamW())
    before, native = copy.deepcopy(half.state_dict()), torch.optim.AdamW(half.parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(MigrationWarning, match=r"float32 state .* rounded to bfloat16"):
            polyopt_torch.restore(polyopt_torch.export(*run), half, native)
    torch.testing.assert_close(half.state_dict(), before, rtol=0, atol=0)


def test_upcasting_is_listed_alike_by_resume_and_convert():
    checkpoint = polyopt_torch.export(*trained(model=network().bfloat16()))
    torch.save(network().state_dict(), "fresh.pt")
    with pytest.warns(MigrationWarning) as caught:
        polyopt_torch.resume(checkpoint, network())
    notes = polyopt.convert(checkpoint, "torch", "out", template="fresh.pt")["notes"]
    assert [str(each.message) for each in caught] == notes
    assert ["upcast to the model's type" in notes[0], "upcast to float32" in notes[1]] == [1, 1]


def test_master_weights_need_a_half_precision_model():
    options = {"rule": polyopt.AdamW(), "master_weights": True}
    run = trained(polyopt_torch.Optimizer, network().bfloat16(), **options)
    with pytest.raises(CheckpointError, match="master weights, but is not half precision"):
        polyopt_torch.resume(polyopt_torch.export(*run), network())


def test_the_first_line_says_what_a_verdict_covers():
    write("paddle", "a.pdparams", {"bias": ONES, NAME_TABLE: {"bias": "b"}})
    write("paddle", "a.pdopt", {"b_velocity_0": ONES})
    files = "a.pdparams", "a.pdopt", "--optimizer", "paddle.Momentum", "--set", "learning_rate=0.1"
    for words in (("convert", *files, "--to", "polyopt", "-o", "out"), ("verify", "out")):
        first = command(*words).splitlines()[0]
        assert first.startswith("Equivalent")
        assert "Assumed: the settings 'weight_decay', 'momentum'" in first
        assert "learning_rate" not in first
        assert "Not checked: the schedule, the clipping and the model" in first
    report = polyopt.convert(polyopt_torch.export(*trained()), "torch", "live")
    assert report["scope"] == "Not checked: the schedule, the clipping and the model."


@pytest.mark.parametrize("key", ["student", "net"])
def test_a_pickled_model_counts_among_the_sets_of_weights(key):
    model, optimizer = trained()
    save(network(seed=1), optimizer, **{key: model})
    with pytest.raises(CheckpointError, match=f"'model', '{key}'.*model_key="):
        polyopt.load("run.pt")
    with pytest.raises(CheckpointError, match="whole pickled model"):
        polyopt.load("run.pt", model_key=key)
    # Lightning keeps the model's own layers among the hyperparameters.
    assert len(polyopt.load(save(model, optimizer, given={key: model, "a": model[0]})).state) == 4


def test_so_does_a_model_that_was_saved_in_parts():
    model, optimizer = trained()
    save(network(seed=1), optimizer, backbone=model[0].state_dict(), head=model[1].state_dict())
    with pytest.raises(CheckpointError, match=r"'backbone', 'head'.*model_key="):
        polyopt.load("run.pt")
    found = polyopt.load(save(model, optimizer, head=model[1].state_dict()))
    settings = polyopt.convert(found, "torch", "out")["settings"]
    assert {"name": "model key", "value": "model", "origin": "derived"} in settings


def test_a_key_too_many_or_too_few_beside_the_groups():
    model, optimizer = trained()
    state = optimizer.state_dict()
    with pytest.raises(CheckpointError, match="unknown state 'slow_state'"):
        polyopt.load(save(model, state | {"slow_state": {0: torch.ones(3)}}))
    with pytest.raises(CheckpointError, match="no 'state'"):
        polyopt.load(save(model, {"param_groups": state["param_groups"]}))


def test_a_models_own_buffers_stay():
    model = network()
    model.register_buffer("betas", torch.ones(4))
    model, optimizer = trained(model=model)
    torch.save(model.state_dict() | {"epoch": 3, "optimizer": optimizer.state_dict()}, "flat.pt")
    assert "betas" in polyopt.load("flat.pt").weights
    model.register_buffer("score", torch.ones(1))
    assert "score" in polyopt.load(save(model, optimizer)).weights
    assert (
        "score" in polyopt.load(save(model, {}, losses=torch.ones(9)), drop_optimizer=True).weights
    )


def test_what_a_script_appends_to_mindspores_files():
    net = {"gain": ONES[:1], "fc.bias": ONES, "round": np.int64(3), "loss": ONES[:1]}
    state = {"fc.bias": ONES, "accum.fc.bias": ONES, "learning_rate": ONES[0]}
    write("mindspore", "net.ckpt", net | {"step_num": np.int64(1)})
    write("mindspore", "opt.ckpt", state | {"step_num": np.int64(9)})
    with pytest.raises(CheckpointError, match="step_num is 1 in one and 9"):
        polyopt.load(".", optimizer="mindspore.Adagrad")
    found = polyopt.load(".", optimizer="mindspore.Adagrad", mixed_steps=True)
    assert list(found.weights) == ["gain", "fc.bias"]


def test_export_lists_a_layers_extra_state_and_a_schedule_that_it_was_not_given():
    class Counting(torch.nn.Linear):
        def get_extra_state(self):
            return 3

    with pytest.warns(MigrationWarning, match=r"get_extra_state.*'Counting'"):
        polyopt_torch.export(*trained(model=Counting(3, 2)))
    model, optimizer = trained()
    torch.optim.lr_scheduler.StepLR(optimizer, 2)
    with pytest.raises(
        CheckpointError, match=r"schedule's position.*scheduler=.*without=..schedule.."
    ):
        polyopt.convert(polyopt_torch.export(model, optimizer), "torch", "out")


def scheduled(make, saved=True):
    model, optimizer = trained()
    scheduler = make(optimizer)
    optimizer.step()
    scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return save(model, optimizer, **{"scheduler": scheduler.state_dict()} if saved else {})


@pytest.mark.parametrize(
    ("make", "saved", "target", "kind"),
    [
        (lambda x: lr_scheduler.StepLR(x, 2), False, "torch", "schedule"),
        (lr_scheduler.ReduceLROnPlateau, True, "mindspore", "schedule"),
        (lambda x: lr_scheduler.OneCycleLR(x, 0.1, 20), True, "paddle", "momentum_cycle"),
        (lambda x: lr_scheduler.CyclicLR(x, 0.01, 0.1, 4), True, "paddle", "momentum_cycle"),
    ],
)
def test_what_changes_later_updates_is_dropped_only_on_request(make, saved, target, kind):
    checkpoint = polyopt.load(scheduled(make, saved), layer={"*": "linear"})
    with pytest.raises(CheckpointError, match=f"without=..{kind}.. or approximate=True"):
        polyopt.convert(checkpoint, target, "out")
    for accepted in ({"without": [kind]}, {"without": ["schedule"]}, {"approximate": True}):
        report = polyopt.convert(checkpoint, target, "out", force=True, **accepted)
        assert report["verdict"] == "approximate"
        assert report["omissions"][0]["what"] in report["dropped"]


def test_the_code_asks_for_a_schedule_whose_function_is_not_known():
    checkpoint = polyopt.load(scheduled(lambda x: lr_scheduler.LambdaLR(x, lambda at: 0.9**at)))
    assert "scheduler=" in polyopt.convert(checkpoint, "polyopt", "out")["code"]


def test_the_users_own_scheduler_continues_with_the_momentum():
    def cyclic(optimizer):
        return lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 4)

    checkpoint = polyopt.load(scheduled(cyclic))
    with pytest.raises(CheckpointError, match=r"without=\['momentum_cycle'\]"):
        polyopt_torch.resume(checkpoint, network())
    optimizer = polyopt_torch.resume(checkpoint, network(), scheduler=cyclic)
    optimizer.step()
    optimizer.scheduler.step()
    assert optimizer.param_groups[0]["betas"][0] == pytest.approx(0.85)
    assert polyopt.convert(checkpoint, "torch", "out")["verdict"] == "equivalent"

    live = polyopt_torch.export(*(run := trained()), scheduler=cyclic(run[1]), sample=9)
    with pytest.raises(CheckpointError, match="momentum_cycle"):
        polyopt_torch.resume(live, network())


def test_leaving_out_the_schedule_is_equivalent_only_if_there_is_none():
    plain = polyopt.load(save(*trained()))
    assert polyopt.convert(plain, "torch", "plain", without=["schedule"])["verdict"] == "equivalent"
    file = scheduled(lambda x: lr_scheduler.StepLR(x, 2))
    printed = command("convert", file, "--to", "torch", "-o", "out", "--without", "schedule")
    assert printed.startswith("Approximate")
    assert command("verify", "out", status=1).startswith("Approximate")


@pytest.mark.parametrize("between", ["polyopt", "torch"])
def test_an_assumed_setting_is_reported_to_resume_and_to_the_next_conversion(between):
    write("paddle", "a.pdparams", {"bias": ONES, NAME_TABLE: {"bias": "b"}})
    write("paddle", "a.pdopt", {"b_velocity_0": ONES})
    first = polyopt.load(".", optimizer="paddle.Momentum", set={"momentum": np.float32(0.5)})
    polyopt.convert(first, between, "between")
    for checkpoint in (first, polyopt.load("between")):
        with pytest.warns(MigrationWarning, match="assumed: learning_rate=0.001"):
            polyopt_torch.resume(checkpoint, torch.nn.ParameterDict({"bias": torch.zeros(3)}))
        assert "'learning_rate'" in polyopt.convert(checkpoint, "torch", "out", force=True)["scope"]


def test_a_mask_is_no_linears_matrix():
    model = torch.nn.LayerNorm(3)
    model.register_buffer("mask", torch.ones(4, 4).tril().bool())
    polyopt.convert(polyopt.load(save(*trained(model=model))), "paddle", "out")
    found = polyopt_torch.resume(polyopt.load("out"), other := copy.deepcopy(model))
    assert found.rule == polyopt.AdamW()
    assert torch.equal(other.mask, model.mask)


def test_state_that_nothing_reads_need_not_be_in_the_files():
    rule = polyopt.SGD(lr=0.1, keep_buffer=True)
    model, optimizer = trained(polyopt_torch.Optimizer, rule=rule)
    live = polyopt_torch.export(model, optimizer)
    np.testing.assert_array_equal(live.state["0.bias"].arrays["gradient_trace"], model[0].bias.grad)
    assert polyopt_torch.resume(polyopt.load(save(model, optimizer)), network()).rule == rule
