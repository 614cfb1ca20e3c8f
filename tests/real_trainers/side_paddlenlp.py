"""What runs in PaddleNLP's environment."""

import json
import pickle
from pathlib import Path

import numpy as np
import paddle
import paddlenlp.transformers
from paddle_models import outputs_of, outputs_of_folders  # noqa: F401
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments

from trainer_jobs import BATCH, JOBS, RECIPE, examples, run_printed, watching

QUIET = {"report_to": [], "disable_tqdm": True, "device": "cpu", "logging_steps": 1}
QUIET |= {"save_steps": 10, "logging_dir": "logs"}
# It has no argument for taking the batches in order.
Trainer._get_train_sampler = lambda self: paddle.io.BatchSampler(
    self.train_dataset, batch_size=BATCH
)


def go_on(runs):
    """Take each converted folder to step 20. A run is a job, a folder and more arguments."""
    found = []
    for name, folder, more in runs:
        paddle.utils.unique_name.switch()  # as in a new process
        head, base = JOBS[name][0], Path(folder).with_name("moved-base")
        variables = {"dataset": examples(head, shifted=True)}
        if base.exists():
            variables["model"] = getattr(paddlenlp.transformers, head).from_pretrained(str(base))
        code = json.loads(Path(folder, "report.json").read_text())["code"]
        found.append(run_printed(code, variables, QUIET | more, watching(TrainerCallback, 20)))
    return found


def _model(head, config):
    paddle.utils.unique_name.switch()
    paddle.seed(0)
    cls = getattr(paddlenlp.transformers, head)
    made = cls.config_class(**config)
    made.update({k: x for k, x in config.items() if "fuse" in k})  # LlamaConfig forgets them.
    return cls(made)


def structures(models):
    tensors = [_model(*each).state_dict().items() for each in models]
    return [{key: [x.name, list(x.shape)] for key, x in each} for each in tensors]


def save_fresh(head, config, folder):
    _model(head, config).save_pretrained(folder)


def fresh_outputs(cases):
    """Save models that PaddleNLP has made itself, and return their outputs."""
    found = {}
    for folder, (head, config, batch) in cases.items():
        model = _model(head, config)
        model.eval()
        model.save_pretrained(folder)
        found[folder] = outputs_of(model, batch)
    return found


def train(name, config, folder, **arguments):
    head = JOBS[name][0]
    given = TrainingArguments(folder, **QUIET | RECIPE | arguments)
    model = _model(head, JOBS[name][1] | config)
    trainer = Trainer(model=model, args=given, train_dataset=examples(head, shifted=True))
    trainer.train()


def cut_for_ranks(folder, output):
    """Save a plain folder as two tensor-parallel ranks do, cut by PaddleNLP's own functions."""
    config = paddlenlp.transformers.AutoConfig.from_pretrained(folder)
    cls = getattr(paddlenlp.transformers, config.architectures[0])
    weights = paddle.load(f"{folder}/model_state.pdparams", keep_name_table=True, return_numpy=True)
    names, state = (
        weights.pop("StructuredToParameterName@@"),
        paddle.load(f"{folder}/optimizer.pdopt", return_numpy=True),
    )
    for rank in range(2):
        config.tensor_parallel_degree, config.tensor_parallel_rank = 2, rank
        cuts, own, own_state = (
            cls.get_tensor_parallel_convert_actions(config, weights.keys(), ignore_error=True),
            {},
            dict(state),
        )
        for key, array in weights.items():
            cut = cuts.get(key, lambda x: x)
            own[key] = paddle.to_tensor(cut(array))
            own[key].name = names[key]
            for slot in (f"{names[key]}_moment{n}_0" for n in (1, 2)):
                own_state[slot] = cut(state[slot])
        paddle.save(own, f"{output}/model_state.tp0{rank}.pdparams")
        paddle.save(own_state, f"{output}/optimizer.tp0{rank}.pdopt")


def train_in_bfloat16(folder, unified):
    """Its layers have no bfloat16 kernels on a CPU, so our drop-in takes a step on made-up
    gradients. The Trainer saves that, and loads what is in `folder`, if anything."""
    import polyopt_paddle

    model = _model(*JOBS["llama"][:2])
    model.to(dtype="bfloat16")
    given = TrainingArguments(
        f"{folder}-run", **QUIET | RECIPE, unified_checkpoint=unified, fp16_opt_level="O2"
    )
    trainer = Trainer(model=model, args=given)
    trainer.create_scheduler(30)
    trainer.optimizer = polyopt_paddle.AdamW(
        trainer.lr_scheduler, 0.9, 0.98, 1e-6, model.parameters(), multi_precision=True
    )
    if Path(folder).exists():
        trainer._load_from_checkpoint(folder)
        trainer._load_optimizer_and_scheduler(folder)
    else:
        for _ in range(2):
            for param in model.parameters():
                param.grad = paddle.randn(param.shape).astype("bfloat16")
            trainer.optimizer.step()
            trainer.lr_scheduler.step()
        trainer.state.global_step, trainer.state.max_steps, trainer.is_in_train = 2, 30, True
        trainer._save_checkpoint(model)
    masters = trainer.optimizer.state_dict()["master_weights"]
    return {
        k: [x.astype("float32").tolist(), masters[x.name].tolist()]
        for k, x in model.state_dict().items()
    }


def outputs(folders, words):
    from polyopt.testing import model_check

    for folder in folders:
        calls = model_check.outputs(
            "paddlenlp", [folder], {"drop_optimizer": True}, {"input_ids": np.array(words)}
        )
        Path(f"{folder}.pickle").write_bytes(pickle.dumps(calls))


def choosing(choices):
    from choosing_in_paddlenlp import outcome

    return {choice: outcome(choice) for choice in choices}
