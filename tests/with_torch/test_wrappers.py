"""Libraries that wrap an optimizer, read its groups or configure it."""

import copy

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.core.optimizer import LightningOptimizer
from omegaconf import OmegaConf
from pytorch_optimizer import SAM
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed
from torch_runs import assert_same, assert_same_runs, drift, parameters, through_a_file, train

import polyopt
import polyopt_torch
from polyopt_torch import Optimizer

MAKERS = {
    "drop-in": lambda params: polyopt_torch.AdamW(params, lr=0.01),
    "rule": lambda params: Optimizer(params, polyopt.AdamW(lr=0.01)),
}
each_maker = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(n, m) for n, m in [(5, 8), (8, 8), (8, 3)])).to(dtype)


def loss(model, step):
    batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
    return model(batch.to(next(model.parameters()).dtype)).square().mean()


def fit(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
    return list(model.parameters())


@each_maker
@pytest.mark.parametrize("library", ["Lightning", "Fabric"])
def test_a_wrapper_shows_and_changes_the_optimizer_inside(make, library):
    model, plain = network(), network()
    inner, expected = make(model.parameters()), make(plain.parameters())
    fabric = lightning.Fabric(accelerator="cpu")
    wrapper = fabric.setup_optimizers(inner) if library == "Fabric" else LightningOptimizer(inner)
    stepping = wrapper if library == "Fabric" else inner  # Lightning's steps through its Trainer.
    fit(model, stepping, range(2))
    fit(plain, expected, range(2))
    assert wrapper.state is inner.state
    assert wrapper.rule == expected.rule
    saved = through_a_file(wrapper.state_dict())
    assert_same(saved["state"], expected.state_dict()["state"])

    fit(model, stepping, [7])
    model.load_state_dict(plain.state_dict())
    wrapper.load_state_dict(saved)
    for each in (wrapper, expected):
        each.set(weight_decay=0.3)
    assert_same(fit(model, stepping, range(2, 4)), fit(plain, expected, range(2, 4)))
    assert polyopt_torch.export(model, wrapper).state["0.weight"].step == 4


def test_lightnings_monitor_reads_groups_of_which_only_some_have_betas():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = network()

        def training_step(self, batch, number):
            assert len(self.optimizers().state) == (6 if number else 0)
            return loss(self.inner, number)

        def configure_optimizers(self):
            return Optimizer(polyopt_torch.muon_groups(self.inner), polyopt.AdamW())

    monitor = LearningRateMonitor("step", log_momentum=True, log_weight_decay=True)
    quiet = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        callbacks=[monitor],
        logger=lightning.pytorch.loggers.logger.DummyLogger(),
        log_every_n_steps=1,
        **dict.fromkeys(quiet, False),
    ).fit(Module(), torch.utils.data.DataLoader(range(2)))
    assert monitor.last_momentum_values["lr-Optimizer/pg1-momentum"] == 0.95


@pytest.mark.parametrize("rule", [polyopt.AdamW(), polyopt.Muon()], ids=repr)
def test_a_momentum_cycle_that_would_miss_a_group_is_refused(rule):
    optimizer = Optimizer(polyopt_torch.muon_groups(network()), rule)
    with pytest.raises(ValueError, match="cycle_momentum"):
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)


def test_sam_gives_the_run_that_it_gives_with_torchs_class():
    def run(cls, **arguments):
        model = network()
        optimizer = SAM(model.parameters(), cls, rho=0.5, adaptive=True, **arguments)
        for step in range(3):
            loss(model, step).backward()
            optimizer.first_step(zero_grad=True)
            loss(model, step).backward()
            optimizer.second_step(zero_grad=True)
        return list(model.parameters())

    found, start = run(Optimizer, rule=polyopt.AdamW(lr=0.01)), list(network().parameters())
    assert drift(found, run(torch.optim.AdamW, lr=0.01), start) < 1e-5
    with pytest.raises(TypeError, match="no option 'rho'"):
        Optimizer([{"params": parameters(), "rho": 0.5}], polyopt.RMSprop())


@each_maker
def test_omegaconfs_lists_are_lists(make):
    config = OmegaConf.create({"betas": [0.5, 0.75]})
    assert polyopt.AdamW(**config) == polyopt.AdamW(betas=(0.5, 0.75))
    found, expected = (
        make([{"params": parameters(), "betas": x}]) for x in (config.betas, (0.5, 0.75))
    )
    assert_same_runs(train(found, 2), train(expected, 2))
    config.betas[0], expected.param_groups[0]["betas"] = 0.25, (0.25, 0.75)
    assert_same_runs(train(found, 4, 2), train(expected, 4, 2))


FLATTENED = MAKERS | {
    "masters": lambda params: Optimizer(params, polyopt.NAdam(), master_weights=True),
    "no native class": lambda params: Optimizer(params, polyopt.ScheduleFreeAdamW()),
    "shared state": lambda params: Optimizer(params, polyopt.Prodigy()),
    "no state": lambda params: Optimizer(params, polyopt.SGD(lr=0.1)),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("make", FLATTENED.values(), ids=FLATTENED)
@pytest.mark.parametrize("through_files", [True, False])
def test_a_flattened_distributed_checkpoint_resumes_exactly(make, through_files, tmp_path):
    options = distributed.StateDictOptions(flatten_optimizer_state_dict=True)

    def build():
        model = network(torch.bfloat16)
        first, *others = model.parameters()
        return model, make([{"params": [first], "weight_decay": 0.0}, {"params": others}])

    (model, optimizer), (other, resumed) = build(), build()
    fit(model, optimizer, range(3))
    optimizer.set(lr=0.5 * optimizer.groups[0].rule.lr)
    saved = copy.deepcopy(distributed.get_optimizer_state_dict(model, optimizer, options=options))
    if through_files:
        dcp.save(saved, checkpoint_id=tmp_path)
        saved = distributed.get_optimizer_state_dict(other, resumed, options=options)
        dcp.load(saved, checkpoint_id=tmp_path)
    else:  # With gradients at hand, torch makes no state to look for.
        loss(other, 0).backward()
    other.load_state_dict(model.state_dict())
    distributed.set_optimizer_state_dict(other, resumed, saved, options=options)
    fit(other, resumed, range(3, 6))
    fit(model, optimizer, range(3, 6))
    assert_same_runs(resumed, optimizer)


def test_accelerate_steps_in_backward_only_where_it_would_step():
    def run(early):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
        model, optimizer = accelerator.prepare(model, polyopt_torch.AdamW(model.parameters()))
        for step in range(4):
            with accelerator.accumulate(model):
                if early:
                    with polyopt_torch.step_in_backward(optimizer):
                        accelerator.backward(loss(model, step))
                else:
                    accelerator.backward(loss(model, step))
                    optimizer.step()
                    optimizer.zero_grad()
        assert optimizer.state[model[0].weight]["step"] == 2
        return list(model.parameters())

    assert_same(run(early=True), run(early=False))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this compiler breaks its graph at vars()")
@each_maker
def test_a_compiled_function_reads_the_groups_and_the_state_without_a_break(make):
    params = parameters()
    optimizer = train(make(params), 1, schedule=False)

    def read():
        return optimizer.param_groups[0]["lr"] * optimizer.state[params[0]]["exp_avg"]

    try:
        assert_same(torch.compile(read, backend="eager", fullgraph=True)(), read())
    finally:
        torch.compiler.reset()


@pytest.mark.parametrize("name", ["param_groups", "state"])
def test_a_subclass_may_keep_an_attribute_behind_a_property(name):
    held = property(lambda self: self.held, lambda self, value: setattr(self, "held", value))
    results = []
    for cls in (polyopt_torch.Adam, type("Holding", (polyopt_torch.Adam,), {name: held})):
        param = torch.ones(3)
        param.grad = torch.ones(3)
        optimizer = cls([param])
        optimizer.step()
        optimizer.step()
        results.append((param.tolist(), optimizer.state[param]["step"].item()))
    assert results[0] == results[1]
