"""Linear algebra and shared state in every framework, `muon_groups`, and `--rules`."""

import importlib
import json
import sys

import ported_runs
import pytest
from sides import FRAMEWORKS, SETUPS, distance, on_matrices

import polyopt
from command_line import diff, invoke, verify
from polyopt.testing import trajectories
from problems import GloballyNormalized, RowNormalized, Whitened

each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


@each_framework
@pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
@pytest.mark.parametrize("rule", [Whitened(), GloballyNormalized()], ids=lambda rule: rule.name)
def test_a_users_rule_gives_one_answer_and_resumes(workers, framework, engine, rule):
    problem = trajectories.Problem([(6, 6), (6, 6), (5, 4)], steps=6)
    build = trajectories.from_rule(rule, engine=engine)
    found = workers[framework].call(
        trajectories.run_trajectory, framework, build, problem, resume_at=3
    )
    expected = trajectories.run_trajectory("numpy", trajectories.from_rule(rule), problem)
    exact = engine == "fused" and rule.init_shared()
    assert trajectories.first_difference(found, expected, problem, 0 if exact else 2e-5) is None


@each_framework
def test_no_native_operator_takes_a_cautious_step(workers, framework):
    problem, rule = trajectories.Problem([(6, 5)], steps=6), polyopt.Adam(lr=0.01, cautious=True)
    build = trajectories.from_rule(rule, engine="foreach")
    found = workers[framework].call(trajectories.run_trajectory, framework, build, problem)
    expected = trajectories.run_trajectory("numpy", trajectories.from_rule(rule), problem)
    assert trajectories.first_difference(found, expected, problem, 2e-5) is None


@pytest.mark.parametrize("target", FRAMEWORKS[1:])
def test_verify_checks_soaps_state_and_says_what_it_cannot(inside, templates, tmp_path, target):
    rules, out = on_matrices(polyopt.SOAP(precondition_frequency=2)), tmp_path / "out"
    inside("torch", "train", range(4), rules=rules, target=tmp_path / "run.safetensors")
    run = polyopt.load(tmp_path / "run.safetensors")
    polyopt.convert(run, target, out, template=templates[target])
    found = verify(out)
    assert found["verdict"] == "equivalent"
    assert "eigenvectors differ" in found["scope"]
    state = run.state["square.weight"].arrays
    state["statistics_0"], state["statistics_1"] = state["statistics_1"], state["statistics_0"]
    polyopt.convert(run, target, out, template=templates[target], force=True)
    assert verify(out)["verdict"] == "different"


@pytest.mark.parametrize(
    ("first", "second", "verdict", "words"),
    [
        (polyopt.SOAP(), polyopt.SOAP(), "inconclusive", "choose other eigenvectors"),
        (polyopt.SOAP(), polyopt.SOAP(betas=(0.9, 0.95)), "different", "betas"),
        (polyopt.Prodigy(d0=0.1), polyopt.Prodigy(d0=0.1), "equivalent", "cannot be replayed"),
        (polyopt.Prodigy(d0=1e-3), polyopt.Prodigy(d0=1e-3, d_coef=2), "different", "d_coef"),
    ],
)
def test_diff_says_what_it_can_show(workers, tmp_path, first, second, verdict, words):
    for framework, rule in (("torch", first), ("paddle", second)):
        folder = tmp_path / framework
        workers[framework].call(
            ported_runs.run, framework, folder, None, rule=rule, decays_all=True
        )
    found = diff(tmp_path / "torch", tmp_path / "paddle")
    assert found["verdict"] == verdict
    assert words in json.dumps(found["causes"] or found["notes"])


def with_muon_groups(framework, default, settings=(), **arguments):
    import sides

    side = sides.side_of(framework)
    model, adapter = side.model(), importlib.import_module(f"polyopt_{framework}")
    optimizer = adapter.Optimizer(
        adapter.muon_groups(model, **arguments), default, **dict(settings)
    )
    rules = {id(x): group.rule for group in optimizer.groups for x in group.parameters}
    params = {name: side.tensor(model, name) for name in sides.SHAPES}
    for name, param in params.items():
        side.write(param, side.to_native(name, sides.START[name]))
    for grads in sides.GRADIENTS[:3]:
        side.step(optimizer, [*params.values()], [side.to_native(*x) for x in grads.items()])
    found = {name: side.from_native(name, side.read(x)) for name, x in params.items()}
    return {name: rules[id(x)] for name, x in params.items()}, sides.START | found


@each_framework
def test_muon_groups_divide_a_model_alike(workers, framework):
    muon, adamw = polyopt.Muon(lr=0.02), polyopt.AdamW(lr=0.01)
    rules, found = workers[framework].call(with_muon_groups, framework, muon, adamw=adamw)
    assert {name for name, x in rules.items() if x == muon} == {"conv.weight", "square.weight"}
    assert set(rules.values()) == {muon, adamw}
    assert distance(found, with_muon_groups("torch", muon, adamw=adamw)[1]) < 1e-5


@pytest.mark.parametrize("framework", FRAMEWORKS[1:])
def test_both_muon_groups_follow_the_optimizers_lr(workers, framework):
    rules, _ = workers[framework].call(
        with_muon_groups, framework, polyopt.Muon(), {"learning_rate": 0.25}
    )
    assert {(x.name, x.lr) for x in rules.values()} == {("Muon", 0.25), ("AdamW", 0.25)}


def test_muon_groups_take_patterns_and_the_optimizers_rule_of_their_kind():
    rules, _ = with_muon_groups("torch", polyopt.AdamW(lr=0.5), exclude=["conv"])
    assert rules["square.weight"] == polyopt.Muon(lr=0.5, adjust_lr_fn="match_rms_adamw")
    assert rules["conv.weight"] == polyopt.AdamW(lr=0.5)
    with pytest.raises(ValueError, match="'cnv' of exclude= matches no tensor"):
        with_muon_groups("torch", polyopt.AdamW(), exclude=["cnv"])


def test_the_commands_use_a_rule_of_the_users_own(inside, templates, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    rules, out = SETUPS[RowNormalized.name], tmp_path / "out"
    inside("torch", "train", range(4), rules=rules, target=tmp_path / "run.safetensors")
    run, own = tmp_path / "run.safetensors", ["--rules", sys.modules["problems"].__file__]

    convert = ["convert", run, "--to", "paddle", "--template", templates["paddle"], "-o", out]
    assert "--rules MODULE" in invoke(*convert).stderr
    assert "cannot import 'nowhere'" in invoke(*convert, "--rules", "nowhere").stderr
    code = json.loads(invoke(*convert, *own, "--json").stdout)["code"]
    assert "from problems import RowNormalized\n" in code
    expected, _ = inside("torch", "train", range(8), rules=rules)
    assert distance(inside("paddle", "train", range(4, 8), code=code)[0], expected) == 0
    assert "--rules MODULE" in invoke("verify", out).stderr
    for arguments in (["verify", out], ["inspect", out], ["diff", run, out]):
        assert invoke(*arguments, "--rules", "problems").exit_code == 0, arguments
