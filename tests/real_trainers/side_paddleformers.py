"""What runs in PaddleFormers' environment."""

import paddle
import paddleformers.transformers
from paddleformers.trainer import Trainer, TrainingArguments

from trainer_jobs import JOBS, RECIPE, examples

QUIET = {"report_to": [], "disable_tqdm": True, "device": "cpu", "save_steps": 10}
QUIET |= {"amp_master_grad": False, "logging_dir": "logs"}
UNFUSED = {
    "fuse_rms_norm": False,
    "fuse_swiglu": False,
    "apply_rope_fusion": False,
    "_attn_implementation": "eager",
}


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
