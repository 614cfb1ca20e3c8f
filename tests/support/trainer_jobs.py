"""Small training jobs, the same under every trainer. This imports no framework."""

import numpy as np

STEPS, BATCH, LENGTH, WORDS = 30, 4, 8, 40
_SIZES = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 32, "initializer_range": 0.2}
_BERT = _SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_DECODER = _SIZES | {"num_key_value_heads": 2, "rope_theta": 500.0, "rms_norm_eps": 1e-5}
# A class, its configuration, and the Trainer's arguments beside RECIPE.
JOBS = {
    "bert": ("BertForSequenceClassification", _BERT | {"num_labels": 3}, {}),
    "masked": ("BertForMaskedLM", _BERT, {"lr_scheduler_type": "polynomial"}),
    "llama": ("LlamaForCausalLM", _DECODER, {"lr_scheduler_type": "cosine"}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER | {"tie_word_embeddings": True}, {}),
    "lora": ("LlamaForCausalLM", _DECODER, {}),
    "bert-lora": ("BertForSequenceClassification", _BERT | {"num_labels": 3}, {}),
    "frozen": ("LlamaForCausalLM", _DECODER, {"lr_scheduler_type": "inverse_sqrt"}),
    "qwen3": ("Qwen3ForCausalLM", _DECODER | {"head_dim": 8}, {"lr_scheduler_type": "cosine"}),
}
RECIPE = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "learning_rate": 3e-3}
RECIPE |= {"warmup_steps": 13, "weight_decay": 0.1, "adam_beta2": 0.98, "max_grad_norm": 0.7}
RECIPE |= {"adam_epsilon": 1e-6}


def examples(head, shifted=False):
    """With `shifted`, each label is the next word, for a model that does not shift them itself."""
    random = np.random.default_rng(0)
    words = random.integers(1, WORDS, (STEPS * BATCH, LENGTH))
    if "Classification" in head:
        return [{"input_ids": x, "labels": x[:2].sum() % 3} for x in words]
    if "Causal" in head and shifted:
        return [{"input_ids": x, "labels": np.append(x[1:], -100)} for x in words]
    return [{"input_ids": x, "labels": x if "Causal" in head else x[::-1].copy()} for x in words]


def run_printed(code, variables, arguments, callback):
    """Run the code that `convert` printed, with more arguments. Return the losses."""
    assert code.count("output_dir='continued',") == code.count("\ntrainer.train(") == 1
    code = code.replace("output_dir='continued',", "**more,")
    code = code.replace("\ntrainer.train(", "\ntrainer.add_callback(callback)\ntrainer.train(")
    exec(code, variables | {"more": arguments, "callback": callback})
    return callback.losses


def watching(base, last=STEPS):
    """Return a trainer's callback that notes each step's loss, and stops at a step."""

    class Watch(base):
        def __init__(self):
            self.losses = {}

        def on_step_end(self, args, state, control, **others):
            control.should_training_stop = state.global_step >= last

        def on_log(self, args, state, control, logs, **others):
            self.losses |= {state.global_step: logs["loss"]} if "loss" in logs else {}

    return Watch()
