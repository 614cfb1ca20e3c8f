import subprocess
import sys
from dataclasses import dataclass

import array_api_strict
import numpy as np
import onnx
import pytest

import polyopt
from onnx_cases import SETTINGS, all_cases, check, check_all, evaluate, make_node
from polyopt import SGD, Adagrad, Adam, AdamW
from polyopt.onnx import DOMAIN, run_node, to_node, to_rule
from polyopt.rules.lion import Lion

MOMENTUM = {"alpha": 0.5, "beta": 1.0, "mode": "standard", "norm_coefficient": 0.0}


class TestRunNode:
    @pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
    def test_numpy(self, case):
        check(case, np.asarray, np.asarray)

    def test_strict(self):
        check_all(array_api_strict.asarray, np.from_dlpack)

    def test_lr_and_count_may_be_numbers(self):
        param, trace = run_node(make_node("Momentum", MOMENTUM), [0.5, 3, *np.ones((3, 2))])
        assert (param.tolist(), trace.tolist()) == ([0.25] * 2, [1.5] * 2)

    @pytest.mark.parametrize(
        ("at", "value", "error", "message"),
        [
            (0, np.ones(2), ValueError, "R must be one number"),
            (0, -1.0, ValueError, "lr must be"),
            (1, -1, ValueError, "T must be an integer"),
            (1, np.array(1.5), ValueError, "T must be an integer"),
            (2, np.ones(2, np.float16), TypeError, "'in0' must be float32 or float64"),
            (3, np.ones(1), ValueError, r"'in1' must be float64 of shape \(2,\)"),
            (4, np.ones(2, np.float32), ValueError, "'in2' .* but is float32"),
            (4, [1.0, 1.0], TypeError, "'in2' must be an array"),
        ],
    )
    def test_bad_input(self, at, value, error, message):
        inputs = [0.5, 3, *np.ones((3, 2))]
        inputs[at] = value
        with pytest.raises(error, match=message):
            run_node(make_node("Adagrad", {}), inputs)

    def test_too_few_inputs(self):
        with pytest.raises(ValueError, match=r"has 6 inputs .* but 5 were given"):
            run_node(make_node("Adam", {}), [0.5, 3, *np.ones((3, 2))])

    @pytest.mark.parametrize("side", ["input", "output"])
    def test_malformed_node(self, side):
        node = make_node("Adam", {}, count=2)
        getattr(node, side).pop()
        with pytest.raises(ValueError, match=r"2 \+ 4n inputs"):
            run_node(node, [0.5, 3, *np.ones((len(node.input) - 2, 2))])


class TestToRule:
    @pytest.mark.parametrize(("op_type", "attributes"), SETTINGS)
    def test_an_optimizer_follows_the_node(self, op_type, attributes):
        random = np.random.default_rng(0)
        node, param = make_node(op_type, attributes), random.normal(size=(3, 5))
        optimizer = polyopt.Optimizer([param], to_rule(node, lr=0.1), engine="fused")
        expected = [param.copy(), *np.zeros((len(node.output) - 1, 3, 5))]
        for step in range(1, 21):
            grad = random.normal(size=(3, 5))
            optimizer.step([grad])
            count = np.array(step if op_type == "Adam" else step - 1)
            expected = evaluate(node, [np.array(0.1), count, expected[0], grad, *expected[1:]])
        np.testing.assert_allclose([param, *optimizer.state[0].values()], expected, rtol=1e-11)

    @pytest.mark.parametrize(
        ("op_type", "attributes", "message"),
        [
            ("Momentum", MOMENTUM | {"mode": "Nesterov"}, "'standard' or 'nesterov', not 'Nest"),
            ("Momentum", {"alpha": 0.5, "beta": 1.0}, "required mode, norm_coefficient"),
            ("Momentum", MOMENTUM | {"beta": 1}, "'beta' must hold a float"),
            ("Momentum", MOMENTUM | {"beta": 2.0}, "'beta': 2.0.*dampening must be"),
            ("Adam", {"eps": 0.5}, "no attribute 'eps'"),
        ],
    )
    def test_bad_attribute(self, op_type, attributes, message):
        with pytest.raises(ValueError, match=message):
            to_rule(make_node(op_type, attributes), lr=0.1)

    def test_other_nodes(self):
        with pytest.raises(ValueError, match="domain is '', not"):
            to_rule(onnx.helper.make_node("Adam", [], []), lr=0.1)
        with pytest.raises(ValueError, match="Gradient is not one of the optimizers"):
            to_rule(onnx.helper.make_node("Gradient", [], [], domain=DOMAIN), lr=0.1)
        with pytest.raises(TypeError, match="not a ModelProto"):
            to_rule(onnx.ModelProto(), lr=0.1)


class TestToNode:
    @pytest.mark.parametrize(("op_type", "attributes"), SETTINGS)
    def test_round_trip(self, op_type, attributes):
        node = to_node(to_rule(make_node(op_type, attributes), lr=0.1))
        schema = onnx.defs.get_schema(op_type, domain=DOMAIN)
        defaults = {key: each.default_value.f for key, each in schema.attributes.items()}
        found = {each.name: each.s.decode() or each.f for each in node.attribute}
        assert (node.op_type, found) == (op_type, defaults | attributes)

    @pytest.mark.parametrize(
        "rule",
        [
            SGD(),
            SGD(dampening=0.5, nesterov=True),  # both idle without momentum
            SGD(momentum=0.9, dampening=0.1, weight_decay=0.1, nesterov=True),
            Adagrad(lr_decay=0.1, eps=0, eps_inside_root=True),
            Adam(betas=(0.5, 0.75), eps=0),
            AdamW(betas=(0.5, 0.75), eps=0.01, weight_decay=0, eps_before_correction=True),
        ],
    )
    def test_the_node_follows_the_rule(self, rule):
        random = np.random.default_rng(0)
        node, param = to_node(rule), np.zeros(4)
        optimizer = polyopt.Optimizer([param], rule)
        outputs = list(np.zeros((len(node.output), 4)))
        for step in range(1, 6):
            grad = random.normal(1, 0.5, size=4)
            optimizer.step([grad])
            count = np.array(step if node.op_type == "Adam" else step - 1)
            outputs = evaluate(node, [np.array(rule.lr), count, outputs[0], grad, *outputs[1:]])
        np.testing.assert_allclose(outputs[0], param, rtol=1e-6)  # Attributes are float32.

    def test_names(self):
        node = to_node(Adam(eps=0), ["w", "b"], name="step")
        assert node.name == "step"
        assert node.input == ["R", "T", "w", "b", "w_G", "b_G", "w_V", "b_V", "w_H", "b_H"]
        assert node.output == ["w_new", "b_new", "w_V_new", "b_V_new", "w_H_new", "b_H_new"]
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {DOMAIN: 1}
        onnx.checker.check_node(node, context)

    @pytest.mark.parametrize("params", ["weight", [], ["w", "w"], ["T"]])
    def test_bad_names(self, params):
        with pytest.raises(ValueError, match="params"):
            to_node(SGD(), params)

    @pytest.mark.parametrize(
        ("rule", "option"),
        [
            (Adam(), "eps_before_correction=True"),
            (AdamW(eps=0), "decoupled_weight_decay=False"),
            (Adam(eps=0, amsgrad=True), "amsgrad=False"),
            (Adam(eps=0, nesterov=True), "nesterov=False"),
            (Adam(eps=0, bias_correction=False), "bias_correction=True"),
            (SGD(maximize=True), "maximize=False"),
            (Adagrad(eps_inside_root=True), "eps_inside_root=False"),
            (Adagrad(initial_accumulator_value=0.1), "initial_accumulator_value=0.0"),
        ],
    )
    def test_names_the_option_that_onnx_lacks(self, rule, option):
        with pytest.raises(ValueError, match=f"it needs {option}"):
            to_node(rule)

    def test_other_algorithms(self):
        @dataclass(frozen=True, kw_only=True)
        class Frozen(SGD):
            def update(self, xp, param, grad, state, step):
                return param, state

        for rule in (Lion(), Frozen()):
            with pytest.raises(ValueError, match=f"no operator for {rule.name}"):
                to_node(rule)


def test_importing_does_not_load_onnx():
    code = "import sys, polyopt, polyopt.onnx; sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
