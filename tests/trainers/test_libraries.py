"""State that other packages' optimizers saved, against the real classes."""

import pytest
import torch

import library_runs
import polyopt
from command_line import verify

DECAY = {"weight_decay": 0.1}
CASES = [
    ("lion_pytorch.Lion", DECAY),
    ("schedulefree.AdamWScheduleFree", DECAY | {"warmup_steps": 12, "r": 0.5}),
    ("schedulefree.SGDScheduleFree", DECAY | {"warmup_steps": 12, "momentum": 0.8}),
    *((f"pytorch_optimizer.{name}", DECAY) for name in ("Lion", "AdaMax", "Adan", "LARS")),
    ("pytorch_optimizer.Adan", DECAY | {"weight_decouple": True, "max_grad_norm": 0.5}),
    ("pytorch_optimizer.AdEMAMix", DECAY | {"weight_decouple": True, "t_alpha_beta3": 15}),
    ("pytorch_optimizer.LARS", DECAY | {"nesterov": True}),
]


@pytest.mark.parametrize(("path", "options"), CASES, ids=str)
def test_the_run_continues(path, options):
    drift, taken_for = library_runs.drift(path, options, "run.pt")
    assert taken_for == path
    # Each package has its own small number beside the norm that it clips by.
    assert drift < (1e-6 if "max_grad_norm" in options else 1e-9)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdaBelief", {}),
        ("AdaBelief", {"rectify": True, "weight_decouple": False}),
        ("ScheduleFreeAdamW", {"warmup_steps": 12}),
    ],
    ids=str,
)
def test_a_number_under_the_root_is_left_out_only_on_request(name, options):
    path = f"pytorch_optimizer.{name}"
    run = path, DECAY | options, "run.pt"
    with pytest.raises(polyopt.CheckpointError, match=r"1e-15.*without=\['formula_term'\]"):
        library_runs.drift(*run, optimizer=path)
    with pytest.warns(UserWarning, match="1e-15"):
        drift, _ = library_runs.drift(*run, least=0.1, without=["formula_term"], optimizer=path)
    assert drift < 1e-9

    checkpoint = polyopt.load("run.pt", optimizer=path)
    with pytest.raises(
        polyopt.CheckpointError, match=r"without=..formula_term.. or approximate=True"
    ):
        polyopt.convert(checkpoint, "torch", "out")
    assert polyopt.convert(checkpoint, "torch", "out", approximate=True)["verdict"] == "approximate"


def test_a_class_that_others_resemble_continues_once_it_is_named():
    path = "pytorch_optimizer.RAdam"
    assert library_runs.drift(path, DECAY, "run.pt", optimizer=path)[0] < 1e-9


def test_verify_steps_the_real_class():
    library_runs.drift("pytorch_optimizer.Adan", DECAY, "run.pt")
    polyopt.convert(polyopt.load("run.pt"), "torch", "out")
    found = verify("out")
    assert (found["verdict"], found["source"]["ran"]) == ("equivalent", "pytorch_optimizer.Adan")


def test_weights_that_were_saved_for_evaluation_are_known_as_such():
    import schedulefree

    model = torch.nn.Linear(3, 2)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters())
    optimizer.train()
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    optimizer.eval()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    assert polyopt.load("run.pt").evaluating


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Lion", DECAY | {"fixed_decay": True}, "fixed_decay=True computes what no rule"),
        ("AdEMAMix", DECAY, "weight_decouple=False computes what no rule"),
        ("AdaBelief", {}, "or of pytorch_optimizer.Aida"),
        ("Magma", {}, "unknown wrapper's state"),
        ("Lion", {"cautious": True}, "unknown settings 'cautious'"),
        *(
            (name, {}, "shows no class|unknown settings")
            for name in ("Lamb", "AdamP", "Tiger", "DiffGrad", "Yogi", "PAdam")
        ),
    ],
)
def test_a_different_update_is_refused(name, options, message):
    with pytest.raises(polyopt.CheckpointError, match=message):
        library_runs.drift(f"pytorch_optimizer.{name}", options, "run.pt")


# These need a closure, a model, second derivatives, float32, or arguments or packages of their own.
CANNOT_STEP = {
    *("LBFGS", "AliG", "AdaLOMO", "AdamMini", "LOMO", "AdaHessian", "SophiaH", "FAdam"),
    *("AdaGO", "AdaMuon", "DistributedMuon", "Muon", "MuonClip", "NorMuon", "SpectralSphere"),
    *("BSAM", "Ranger21", "DeMo"),
}
RECOGNIZED = {
    **{name: f"torch.{name}" for name in ("Adam", "AdamW", "NAdam", "RMSprop")},
    **{x: f"pytorch_optimizer.{x}" for x in ("AdEMAMix", "AdaMax", "Adan", "LARS", "Lion")},
}


def test_every_class_of_pytorch_optimizer_is_resumed_exactly_or_refused():
    import pytorch_optimizer

    names = {cls.__name__ for cls in pytorch_optimizer.optimizer.OPTIMIZERS.values()}
    recognized, refused = {}, []
    for name in sorted(names - CANNOT_STEP):
        path = f"pytorch_optimizer.{name}"
        try:
            drift, recognized[name] = library_runs.drift(path, {}, "run.pt", least=1e-3)
        except polyopt.CheckpointError:
            refused.append(name)
        else:
            assert drift <= 1e-6, (name, recognized[name])
    assert recognized == RECOGNIZED
    assert len(refused) >= 100
