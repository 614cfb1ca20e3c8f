"""Records of runs inside trainers, and the models of two trainers' folders."""

import json
from pathlib import Path

import lightning
import pytest
import torch
import transformers

import hf_jobs
import polyopt
import polyopt_torch
from command_line import diff, verify
from polyopt.testing import assert_same_run
from trainer_jobs import examples


def recorded(folder, **arguments):
    model = hf_jobs.fresh("bert")
    with polyopt_torch.record(model, None, folder, steps=6):
        hf_jobs.train(model, "run", examples("Classification"), until=8, **arguments)
    return folder


def test_hugging_faces_trainer():
    assert_same_run(recorded("a"), recorded("b", optim="adamw_torch"))
    assert_same_run(
        "a", recorded("c", per_device_train_batch_size=2, gradient_accumulation_steps=2)
    )
    found = diff("a", recorded("d", max_grad_norm=0.0, adam_beta2=0.9))
    assert (found["steps"], [x["kind"] for x in found["causes"]]) == (6, ["clipping", "betas"])


class Module(lightning.LightningModule):
    def __init__(self, reduction):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.reduction = torch.nn.Linear(5, 3), reduction

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch), batch[:, :3], reduction=self.reduction)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.filterwarnings("ignore:.*num_workers")
def test_lightning_which_takes_its_gradients_inside_the_step():
    for reduction in ("mean", "sum"):
        model = Module(reduction)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        with polyopt_torch.record(model, None, reduction):
            lightning.Trainer(max_steps=4, accelerator="cpu", **quiet).fit(
                model, torch.utils.data.DataLoader(torch.randn(8, 5), 2)
            )
    assert "B's gradients are 6 times" in diff("mean", "sum")["causes"][0]["cause"]


def test_verify_runs_both_models():
    hf_jobs.train(hf_jobs.fresh("llama"), "run", examples("Causal"), until=10)
    polyopt.convert(polyopt.load("run/checkpoint-10"), "transformers", "out")
    found = verify("out")
    assert (found["verdict"], found["model"]) == (
        "equivalent",
        {"checked": True, "difference": None},
    )
    config = Path("out/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 1e-3}))
    found = verify("out")
    assert found["verdict"] == "different"
    assert "'model.layers.0.input_layernorm'" in found["model"]["difference"]
    assert "epsilon=1e-05 then, epsilon=0.001 now" in found["model"]["difference"]


def test_a_probe_shows_that_q_and_v_were_exchanged():
    model = hf_jobs.fresh("bert")
    batch = {"input_ids": torch.arange(1, 13).view(2, 6)}
    checkpoint = polyopt_torch.export(model, torch.optim.AdamW(model.parameters()), probe=batch)
    polyopt_torch.resume(checkpoint, transformers.BertForSequenceClassification(model.config))
    with pytest.raises(
        polyopt.CheckpointError, match=r"layer\.0\.attention.*exchanged among.*query"
    ):
        polyopt_torch.resume(
            checkpoint, model, rename={"*.query.*": "*.value.*", "*.value.*": "*.query.*"}
        )
