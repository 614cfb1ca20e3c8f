"""timm's optimizers, and the file of its training script."""

import pytest

DECAY = {"weight_decay": 0.1}
CASES = [
    (name, DECAY, {})
    for name in ("Lion", "AdamWLegacy", "NAdamW", "NAdamLegacy", "AdaBelief", "Adan", "Lamb")
]
CASES += [
    ("AdamWLegacy", DECAY | {"caution": True}, {}),
    ("Lion", DECAY | {"caution": True}, {}),
    ("Adopt", DECAY, {}),
    ("Adopt", DECAY | {"decoupled": True, "clip_exp": None}, {}),
    ("Mars", DECAY | {"lr_1d_factor": 0.5}, {}),
    ("Mars", DECAY | {"optimize_1d": True}, {}),
    ("AdamWLegacy", DECAY | {"amsgrad": True}, {}),
    ("RAdamLegacy", DECAY, {"optimizer": "timm.RAdamLegacy"}),
    ("AdaBelief", DECAY | {"rectify": False, "decoupled_decay": False}, {}),
    ("Adan", DECAY | {"no_prox": True}, {}),
    ("Lamb", DECAY | {"max_grad_norm": None, "always_adapt": True}, {}),
    ("Lars", DECAY | {"momentum": 0.9, "eps": 1e-2}, {}),
    ("Lars", DECAY | {"momentum": 0.9, "nesterov": True, "always_adapt": True}, {}),
    ("RMSpropTF", DECAY | {"momentum": 0.9, "centered": True}, {}),
    ("RMSpropTF", DECAY, {}),
]


def test_its_optimizers_continue(elsewhere, tmp_path):
    found = elsewhere("timm", "drifts", tmp_path, cases=CASES)
    for (name, options, _), (drift, taken_for) in zip(CASES, found, strict=True):
        # Our clipping adds 1e-6 to the norm, as torch's does, and this Lamb's does not.
        limit = 1e-4 if name == "RAdamLegacy" else 1e-6  # It rounds our float64 to float32.
        assert (drift < limit, taken_for) == (True, f"timm.{name}"), (name, options, drift)


@pytest.mark.parametrize(
    "settings",
    [
        {"sched": "cosine", "layer_decay": 0.7},
        {"sched": "step", "warmup_prefix": True},
        {"sched": "step"},
        {"sched": "constant", "lr_cycle_limit": 2},
        {"sched": "multistep", "warmup_epochs": 0},
        {"sched": "poly", "warmup_epochs": 6},
    ],
    ids=str,
)
def test_a_job_continues_with_its_settings(elsewhere, tmp_path, settings):
    assert elsewhere("timm", "job", tmp_path, settings=settings) < 1e-8


@pytest.mark.parametrize(
    "settings",
    [{"sched": "tanh"}, {"lr_cycle_limit": 2}, {"lr_noise": [0.8]}, {"clip_mode": "value"}],
    ids=str,
)
def test_an_argument_that_is_not_followed_is_refused_by_name(elsewhere, tmp_path, settings):
    with pytest.raises(AssertionError, match=f"CheckpointError.*{next(iter(settings))}="):
        elsewhere("timm", "job", tmp_path, settings={"sched": "cosine"} | settings, converts=True)
