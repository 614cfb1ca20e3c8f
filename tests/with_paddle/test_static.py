"""Static graphs, against dynamic mode."""

import contextlib

import numpy as np
import paddle
import pytest
from paddle import static
from paddle_runs import (
    Net,
    advance,
    assert_follows,
    assert_identical,
    batch,
    new_process,
    train,
    values,
    wave,
)

import polyopt
import polyopt_paddle
from apollo import Apollo
from polyopt.frameworks.paddle.optimizers import DIALECTS
from polyopt_paddle import Optimizer
from problems import IN_GRAPHS, RowNormalized, drift, gradients, weights
from random_rules import RANDOM, Drawing, Polar, Sketching


@contextlib.contextmanager
def static_mode():
    paddle.enable_static()
    try:
        with (
            new_process(),
            static.scope_guard(static.Scope()),
            static.program_guard(static.Program(), static.Program()),
        ):
            yield
    finally:
        paddle.disable_static()


def in_scope(param):
    return static.global_scope().find_var(param.name).get_tensor()


def read(params):
    return [np.array(in_scope(param)) for param in params]


def start_up(params, arrays):
    """Run the startup program and then load weights, as a script that fine-tunes does."""
    executor = static.Executor()
    executor.run(static.default_startup_program())
    for param, value in zip(params, arrays, strict=True):
        in_scope(param).set(value, paddle.CPUPlace())
    return executor


class Program:
    """`Net` and its optimizer in the current static program."""

    def __init__(self, build, **options):
        self.model = Net(**options)
        self.params = self.model.parameters()
        tokens, targets = static.data("x", [None], "int64"), static.data("y", [None, 3])
        self.optimizer = build(self.model)
        self.optimizer.minimize(paddle.nn.functional.mse_loss(self.model(tokens), targets))
        self.executor = start_up(self.params, self.model.first_weights())

    def train(self, steps, **feed):
        for step in steps:
            self.executor.run(feed=dict(zip("xy", batch(step), strict=True)) | feed)
            advance(self.optimizer)
        return read(self.params)


def assert_like_dynamic_mode(build, **options):
    model = Net(**options)
    expected = train(model, build(model), range(12))
    with static_mode():
        found = Program(build, **options).train(range(12))
    assert_follows(found, expected, model.first_weights(), 1e-4)  # Gradients differ in rounding.


RULES = [cls() for cls in IN_GRAPHS] + [
    polyopt.SGD(momentum=0.9, dampening=0.3),
    polyopt.SAG(batches=3),
    polyopt.Adafactor(beta1=0.9, keep_rms=True),
    RowNormalized(),
    Drawing(),
    Sketching(),
    Polar(),
    Apollo(rank=3, update_proj_gap=5),
    polyopt.NorMuon(output_split=(2, 1, 1), output_interleave=2, bias_correction=True),
]


@pytest.mark.parametrize(
    ("rule", "dtype", "limit"),
    [(rule, "float32", 1e-5) for rule in RULES]
    + [(rule, "float64", 1e-10) for rule in (polyopt.NAdam(), polyopt.Adafactor())],
    ids=lambda each: getattr(each, "name", each),
)
@pytest.mark.slow(keep=5)
def test_every_rule(rule, dtype, limit):
    shapes = [(12, 7), (8, 8)] + (
        [] if rule.name.endswith(("Muon", "Polar", "Apollo")) else [(4, 3, 2), ()]
    )
    shapes = [(7, 16), (8, 8)] if getattr(rule, "output_split", 1) != 1 else shapes
    start, steps = weights(shapes, dtype), gradients(12, shapes, dtype, smallest=1e-4)
    flags = [len(shape) == 2 for shape in shapes]

    def transposed(arrays):
        return [
            each.T.copy() if flag else each.copy() for each, flag in zip(arrays, flags, strict=True)
        ]

    lr = 1.0 if rule.name == "Adadelta" else 0.05
    with static_mode():
        params = [paddle.create_parameter(list(shape), dtype) for shape in shapes]
        fed = [static.data(f"g{at}", list(shape), dtype) for at, shape in enumerate(shapes)]
        groups = [{"params": params, "transposed": True}]
        optimizer = Optimizer(groups, rule, learning_rate=wave(lr))
        optimizer.minimize(sum((p * g).sum() for p, g in zip(params, fed, strict=True)))
        assert ("f64" in str(static.default_main_program())) == (dtype == "float64")
        executor, arrays = start_up(params, start), transposed(start)
        reference = polyopt.Optimizer(arrays, rule)
        for grads in steps:
            executor.run(feed={f"g{at}": grad for at, grad in enumerate(grads)})
            reference.set(lr=optimizer.get_lr())
            reference.step(transposed(grads))
            advance(optimizer)
        found = read(params)
    assert drift(found, transposed(arrays), start) <= (0 if rule in RANDOM else limit)


def test_groups_clipping_and_parameter_attributes():
    def build(model):
        groups = [
            {"params": [model.head.weight], "rule": polyopt.Muon(), "lr": 0.02},
            {"params": [model.table.weight], "learning_rate": 3.0, "weight_decay": 0.5},
            {"params": [*model.square.parameters(), *model.norm.parameters(), model.head.bias]},
        ]
        clip = paddle.nn.ClipGradByGlobalNorm(0.2)
        rule = polyopt.AdamW(eps=1e-2)
        return Optimizer(groups, rule, learning_rate=wave(), model=model, grad_clip=clip)

    decay = paddle.regularizer.L2Decay(0.1)
    attr = paddle.ParamAttr(learning_rate=0.5, regularizer=decay, need_clip=False)
    assert_like_dynamic_mode(build, square_attr=attr)


@pytest.mark.parametrize("sparse", [False, True])
def test_parameters_may_be_left_to_the_program(sparse):
    def build(model):
        params = model.parameters() if paddle.in_dynamic_mode() else None
        return Optimizer(params, RowNormalized(), model=model)

    assert_like_dynamic_mode(build, sparse=sparse)


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.slow(keep=3)
def test_a_drop_in_is_the_native_class_there(name):
    results = []
    for module in (polyopt_paddle, paddle.optimizer):
        with static_mode():
            program = Program(lambda model, module=module: getattr(module, name)(0.01))
            results.append(program.train(range(3)))
    assert_identical(*results)
    assert drift(results[0], program.model.first_weights()) > 0


def test_model_fit():
    def fitted():
        network = Net()
        tokens, targets = (
            static.InputSpec([None], "int64", "x"),
            static.InputSpec([None, 3], name="y"),
        )
        model = paddle.Model(network, tokens, targets)
        optimizer = Optimizer(network.parameters(), RowNormalized(), model=network)
        model.prepare(optimizer, paddle.nn.MSELoss())
        if not paddle.in_dynamic_mode():
            model.eval_batch(*([each] for each in batch(0)))  # This runs the startup program.
            for param, value in zip(network.parameters(), network.first_weights(), strict=True):
                in_scope(param).set(value, paddle.CPUPlace())
        model.fit([([x], [y]) for x, y in map(batch, range(4))], verbose=0)
        return network.parameters()

    expected, start = values(fitted()), Net().first_weights()
    with static_mode():
        assert_follows(read(fitted()), expected, start, 1e-4)


def schedule_free(model):
    return Optimizer(model.parameters(), polyopt.ScheduleFreeAdamW(lr=0.02, eps=1e-3))


def test_static_save_and_load_resume_exactly(tmp_path):
    path = str(tmp_path / "run")
    with static_mode():
        program = Program(schedule_free)
        program.train(range(4))
        static.save(static.default_main_program(), path)
        expected = program.train(range(4, 8))
    with static_mode():
        program = Program(schedule_free)
        static.load(static.default_main_program(), path, program.executor)
        assert_identical(program.train(range(4, 8)), expected)


def test_eval_and_train():
    model = Net()
    optimizer = schedule_free(model)
    train(model, optimizer, range(6))
    optimizer.eval()
    expected, start = values(model.parameters()), model.first_weights()
    with static_mode():
        program = Program(schedule_free)
        training = program.train(range(6))
        program.optimizer.eval()
        program.optimizer.eval()
        evaluating = read(program.params)
        assert_follows(evaluating, expected, start, 1e-4)
        with pytest.raises(ValueError, match="AssertOp"):
            program.train([6])
        assert_identical(read(program.params), evaluating)
        program.optimizer.train()
        assert_follows(read(program.params), training, start)


def test_an_overflow_skips_the_step():
    def build(model):
        optimizer = Optimizer(None, polyopt.NAdam())
        optimizer._set_auxiliary_var("found_inf", static.data("overflow", [1], "bool"))
        return optimizer

    results = []
    for skipped in ([], [50, 51]):
        with static_mode():
            program = Program(build)
            program.train(range(2), overflow=np.array([False]))
            program.train(skipped, overflow=np.array([True]))
            results.append(program.train(range(2, 4), overflow=np.array([False])))
    assert_identical(*results)
    assert drift(results[0], program.model.first_weights()) > 1e-3


def test_master_weights_gather_steps_too_small_for_the_parameter():
    with static_mode():
        param = paddle.create_parameter(
            [4], "float16", default_initializer=paddle.nn.initializer.Constant(0)
        )
        optimizer = Optimizer([param], polyopt.SGD(lr=2**-14), master_weights=True)
        optimizer.minimize(param.astype("float32").sum())
        executor = start_up([param], [np.ones(4, np.float16)])
        for _ in range(16):
            executor.run()
        assert_identical(read([param]), [np.full(4, 1 - 2**-10, np.float16)])


def test_what_a_program_cannot_do_is_refused():
    dynamic = Optimizer(Net().parameters(), polyopt.Adam())
    with static_mode():
        with pytest.raises(RuntimeError, match="built in dynamic mode"):
            Program(lambda model: dynamic)
        optimizer = Program(lambda model: Optimizer(None, polyopt.Adam())).optimizer
        with pytest.raises(RuntimeError, match="options are fixed"):
            optimizer.set(eps=0.1)
        for method in (
            optimizer.step,
            optimizer.state_dict,
            lambda: polyopt_paddle.export(Net(), optimizer),
        ):
            with pytest.raises(RuntimeError, match=r"paddle\.static\.save"):
                method()


def test_compact_state_is_refused():
    with static_mode(), pytest.raises(ValueError, match="need dynamic mode"):
        polyopt_paddle.Optimizer(None, polyopt.AdamW(), state_dtype="int8")


def test_float64_gradients_are_clipped_in_float64():
    """Paddle rounds a Python number that is added to a tensor to float32, here the 1e-6."""
    max_norm, grad = 2.0**-12, 2.0**-10
    with static_mode():
        param = paddle.create_parameter([1], "float64")
        optimizer = Optimizer([param], polyopt.SGD(lr=1.0), max_grad_norm=max_norm)
        optimizer.minimize((param * grad).sum())
        start_up([param], [np.zeros(1)]).run()
        (found,) = read([param])
    np.testing.assert_allclose(found, -grad * max_norm / (grad + 1e-6), rtol=1e-14)
