"""What runs in PaddleFormers' environment."""

# ruff: noqa: E402
import json
import sys
from pathlib import Path

sys.modules["torchcodec"] = None  # Release 1.2.0 installs it and hides it. 0.4.1 never had it.

import paddle
import paddleformers.transformers
from paddle_models import outputs_of_folders  # noqa: F401
from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments

from trainer_jobs import BATCH, JOBS, RECIPE, examples, run_printed, watching

QUIET = {"report_to": [], "disable_tqdm": True, "device": "cpu", "save_steps": 10}
QUIET |= {"amp_master_grad": False, "logging_dir": "logs"}
UNFUSED = {
    "fuse_rms_norm": False,
    "fuse_swiglu": False,
    "apply_rope_fusion": False,
    "_attn_implementation": "eager",
}


def go_on(runs):
    """Take each converted folder to step 20. A run is a job, a folder and more arguments."""
    # It has no argument for taking the batches in order.
    Trainer._get_train_sampler = lambda self: paddle.io.BatchSampler(
        self.train_dataset, batch_size=BATCH
    )
    found = []
    for name, folder, more in runs:
        code = json.loads(Path(folder, "report.json").read_text())["code"]
        variables = {"dataset": examples(JOBS[name][0], shifted=True)}
        arguments = QUIET | {"logging_steps": 1} | more
        found.append(run_printed(code, variables, arguments, watching(TrainerCallback, 20)))
    return found


def train(runs):
    """Train a Llama for each folder and its arguments. Return its tensors at step 10."""
    found = []
    for folder, arguments in runs.items():
        paddle.utils.unique_name.switch()
        paddle.seed(0)
        head, config, _ = JOBS["llama"]
        cls = getattr(paddleformers.transformers, head)
        model = cls(cls.config_class(**config | UNFUSED, tie_word_embeddings=False))
        given = TrainingArguments(
            folder, **QUIET | RECIPE | arguments | {"max_steps": 10, "warmup_steps": 3}
        )
        trainer = Trainer(model=model, args=given, train_dataset=examples(head, shifted=True))
        trainer.train()
        state = trainer.optimizer.state_dict()
        found.append(
            {
                k: [x.tolist(), state[f"{x.name}_moment1_0"].tolist()]
                for k, x in model.state_dict().items()
            }
        )
    return found
