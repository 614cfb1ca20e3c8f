"""Every rule as a class, `Optimizer` by a rule's name, and the keywords of the drop-ins."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed

import constructors
import polyopt
import polyopt_torch
from constructors import FORMS, Shifted, other_options

DROP_INS = [*constructors.drop_ins(polyopt_torch), polyopt_torch.transformers.Adafactor]


def build_model(dtype="float32"):
    torch.manual_seed(0)
    layers = nn.Linear(128, 64, bias=False), nn.Linear(64, 64, bias=False)
    return nn.Sequential(*layers).to(getattr(torch, dtype))


def train(model, optimizer, steps):
    is_sparse = (
        isinstance(optimizer, torch.optim.SparseAdam) or "sparse" in optimizer.param_groups[0]
    )
    for step in steps:
        random = torch.Generator().manual_seed(step)
        for param in model.parameters():
            grad = torch.randn(param.shape, generator=random).to(param.dtype)
            param.grad = grad.to_sparse(1) if is_sparse else grad
        optimizer.step()
    return [param.detach().clone() for param in model.parameters()]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def state_of(optimizer):
    return optimizer.state_dict()["state"]


@pytest.mark.parametrize("rule", constructors.rule_classes(polyopt_torch), ids=lambda x: x.name)
def test_a_class_and_a_name_are_the_rule(rule):
    cls, options, runs = getattr(polyopt_torch, rule.name), other_options(rule), []
    constructors.check_signature(cls, rule, ["params", "lr"])
    assert cls(build_model().parameters()).rule == rule()
    for build in (
        lambda params: polyopt_torch.Optimizer(params, rule(lr=0.03, **options)),
        lambda params: polyopt_torch.Optimizer(params, rule.name.lower(), lr=0.03, **options),
        lambda params: cls(params, 0.03, **options),
    ):
        model = build_model()
        optimizer = build(model.parameters())
        train(model, optimizer, range(2))
        optimizer.param_groups[0]["lr"] *= 0.5
        runs.append((train(model, optimizer, [2]), state_of(optimizer)))
    assert not torch.equal(runs[0][0][0], build_model()[0].weight)
    assert_same(runs[0], runs[1])
    assert_same(runs[0], runs[2])
    assert type(pickle.loads(pickle.dumps(optimizer))) is cls


def test_a_group_may_name_its_rule():
    first, second = build_model().parameters()
    groups = [{"params": [first], "rule": "muon", "lr": 0.02}, {"params": [second]}]
    optimizer = polyopt_torch.Optimizer(groups, "AdamW", lr=0.5)
    assert [x.rule for x in optimizer.groups] == [polyopt.Muon(lr=0.02), polyopt.AdamW(lr=0.5)]


def test_a_tensor_learning_rate_stays_in_the_groups():
    lr = torch.tensor(0.5)
    optimizer = polyopt_torch.Lion(build_model().parameters(), lr=lr)
    lr.fill_(0.25)
    assert optimizer.rule.lr == 0.25


def test_mistakes_are_named():
    params = list(build_model().parameters())
    with pytest.raises(TypeError, match="Lion has no option 'weight_decy'"):
        polyopt_torch.Lion(params, weight_decy=0.1)
    with pytest.raises(ValueError, match="Did you mean 'SOAP'"):
        polyopt_torch.Optimizer(params, "sopa")
    with pytest.raises(TypeError, match="Pass the class itself"):
        polyopt_torch.optimizer_class(Shifted())
    with pytest.raises(ValueError, match="state_dtype must be one of"):
        polyopt_torch.AdamW(params, state_dtype=torch.int8)
    with pytest.raises(ValueError, match="int8"):
        polyopt_torch.AdamW(params, amsgrad=True, state_dtype="int8")
    with pytest.raises(ValueError, match="Pass state_dtype to its constructor too"):
        polyopt_torch.AdamW([{"params": params, "state_dtype": "int8"}])
    for keywords in ({"master_weights": True}, {"max_grad_norm": 1.0}):
        with pytest.raises(ValueError, match="differentiable=True"):
            polyopt_torch.AdamW(params, differentiable=True, **keywords)


def test_a_users_rule_becomes_a_class_that_pickles():
    cls = polyopt_torch.optimizer_class(Shifted)
    constructors.check_signature(cls, Shifted, ["params", "lr"])
    weight = nn.Parameter(torch.zeros(2))
    optimizer = pickle.loads(pickle.dumps(cls([weight], seed=3)))
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.ones(2)
    optimizer.step()
    assert type(optimizer) is cls
    assert weight.tolist() == [-1, -1]


def test_the_class_of_a_rule_whose_name_is_a_drop_ins_pickles():
    cls = polyopt_torch.optimizer_class(polyopt.AdamW)
    assert type(pickle.loads(pickle.dumps(cls(build_model().parameters())))) is cls


def test_a_drop_in_has_no_groups_before_its_constructor():
    assert not hasattr(polyopt_torch.AdamW.__new__(polyopt_torch.AdamW), "param_groups")


def test_the_stub_is_current():
    constructors.check_stub_is_current("torch")


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cls", DROP_INS, ids=lambda x: x._dialect.name)
def test_a_drop_in_with_keywords_is_the_optimizer_with_them(cls, form, tmp_path):
    keywords, dtype = FORMS[form]
    model, other = build_model(dtype), build_model(dtype)
    arguments = {"momentum": 0.9} if cls is polyopt_torch.SGD else {}
    drop_in = cls(model.parameters(), **arguments, **keywords)
    group = {"params": other.parameters()} | ({"sparse": "lazy"} if cls._dialect.lazy else {})
    general = polyopt_torch.Optimizer([group], drop_in.rule, **keywords)
    assert_same(train(model, drop_in, range(3)), train(other, general, range(3)))
    assert_same(state_of(drop_in), state_of(general))

    # Every way of saving goes on bit for bit, even under another seed.
    torch.save(
        {"model": model.state_dict(), "optimizer": drop_in.state_dict()}, tmp_path / "run.pt"
    )
    exported, pickled = polyopt_torch.export(model, drop_in), pickle.dumps((model, drop_in))
    expected = train(model, drop_in, range(3, 5))
    saved, model = torch.load(tmp_path / "run.pt"), build_model(dtype)
    loaded = cls(model.parameters(), **arguments, **keywords | {"seed": 9})
    model.load_state_dict(saved["model"])
    loaded.load_state_dict(saved["optimizer"])
    assert_same(train(model, loaded, range(3, 5)), expected)
    assert_same(train(*pickle.loads(pickled), range(3, 5)), expected)
    polyopt_torch.restore(exported, model, loaded)
    assert_same(train(model, loaded, range(3, 5)), expected)
    for checkpoint in (exported, polyopt.load(tmp_path / "run.pt")):
        resumed = polyopt_torch.resume(checkpoint, model)
        resumed.max_grad_norm = drop_in.max_grad_norm
        assert_same(train(model, resumed, range(3, 5)), expected)


def test_int8_adamw_is_native_and_small():
    model = build_model()
    groups = [{"params": model[0].parameters(), "state_dtype": "float32"}]
    groups += [{"params": model[1].parameters()}]
    optimizer = polyopt_torch.AdamW(groups, state_dtype="int8")
    train(model, optimizer, range(2))
    assert isinstance(optimizer, torch.optim.AdamW)
    sizes = [optimizer.state[x]["exp_avg"].nbytes / x.numel() for x in model.parameters()]
    assert sizes == [4, 68 / 64]


def test_int8_adamw_takes_over_from_the_native_class_and_back():
    model = build_model()
    native = torch.optim.AdamW(model.parameters())
    train(model, native, range(3))
    compact = polyopt_torch.AdamW(model.parameters(), state_dtype="int8")
    compact.load_state_dict(native.state_dict())
    plain = polyopt_torch.AdamW(model.parameters())
    plain.load_state_dict(compact.state_dict())
    assert state_of(compact)[0]["exp_avg"].dtype == torch.int8
    torch.testing.assert_close(state_of(plain), state_of(native), rtol=0.2, atol=2e-3)


def test_a_flattened_state_dict_keeps_the_count_and_the_random_bits():
    options = distributed.StateDictOptions(flatten_optimizer_state_dict=True)
    model = build_model("bfloat16")
    optimizer = polyopt_torch.SGD(model.parameters(), momentum=0.9, state_dtype="int8", seed=4)
    train(model, optimizer, range(3))
    other = copy.deepcopy(model)
    loaded = polyopt_torch.SGD(other.parameters(), momentum=0.9, state_dtype="int8")
    saved = distributed.get_optimizer_state_dict(model, optimizer, options=options)
    distributed.set_optimizer_state_dict(other, loaded, saved, options=options)
    assert_same(train(other, loaded, [3]), train(model, optimizer, [3]))


def test_clipping_alone_leaves_the_state_dict_native():
    model, other = build_model(), build_model()
    optimizer = polyopt_torch.AdamW(model.parameters(), max_grad_norm=0.5)
    native = torch.optim.AdamW(other.parameters())

    @native.register_step_pre_hook
    def clip(*_):
        nn.utils.clip_grad_norm_(other.parameters(), 0.5)

    train(model, optimizer, range(3)), train(other, native, range(3))
    torch.testing.assert_close(state_of(optimizer), state_of(native), rtol=1e-4, atol=1e-9)
    assert optimizer.state_dict()["param_groups"] == native.state_dict()["param_groups"]
