"""Small training jobs, the same under every trainer. This imports no framework."""

import numpy as np

STEPS, BATCH, LENGTH, WORDS = 30, 4, 8, 40
_SIZES = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 32, "initializer_range": 0.2}
_BERT = _SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_DECODER = _SIZES | {"num_key_value_heads": 2, "rope_theta": 500.0, "rms_norm_eps": 1e-5}
_DECODER_2 = _DECODER | {"rms_norm_eps": 1e-2}
_EXPERTS = _DECODER_2 | {"num_experts_per_tok": 2, "num_experts": 3, "moe_intermediate_size": 12}
_ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
_ROBERTA = _BERT | {"pad_token_id": 0, "layer_norm_eps": 1e-3}
_GPT2 = {"vocab_size": WORDS, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 32}
_GPT2 |= {"initializer_range": 0.2, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
_GPT2 |= {"bos_token_id": 1, "eos_token_id": 1}
_T5 = {"vocab_size": WORDS, "d_model": 16, "d_ff": 24, "d_kv": 4, "num_heads": 4, "num_layers": 2}
_T5 |= {"dropout_rate": 0.0, "decoder_start_token_id": 3, "layer_norm_epsilon": 1e-2}
_FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1}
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
    "mistral": ("MistralForCausalLM", _DECODER_2 | {"hidden_act": "relu"}, {}),
    "gemma": ("GemmaForCausalLM", _DECODER_2 | {"head_dim": 8}, {}),
    "mixtral": (
        "MixtralForCausalLM",
        _DECODER_2 | _ROUTER_LOSS | {"num_local_experts": 3},
        {},
    ),
    "qwen2_moe": ("Qwen2MoeForCausalLM", _EXPERTS | {"shared_expert_intermediate_size": 16}, {}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        _EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0], "head_dim": 8},
        {},
    ),
    "roberta": ("RobertaForSequenceClassification", _ROBERTA | {"num_labels": 3}, {}),
    "roberta-masked": ("RobertaForMaskedLM", _ROBERTA, {}),
    "gpt2": ("GPT2LMHeadModel", _GPT2, {}),
    "t5": ("T5ForConditionalGeneration", _T5, {}),
    "flan-t5": ("T5ForConditionalGeneration", _T5 | _FLAN | {"d_kv": 6}, {}),
}
RECIPE = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "learning_rate": 3e-3}
RECIPE |= {"warmup_steps": 13, "weight_decay": 0.1, "adam_beta2": 0.98, "max_grad_norm": 0.7}
RECIPE |= {"adam_epsilon": 1e-6}


def environment_of(name):
    """Return the library of Paddle's that has a job's model, and any earlier release it needs."""
    if name in ("qwen3", "qwen2_moe", "qwen3_moe"):
        return "paddleformers", "paddleformers-0.4.1"
    return "paddlenlp", "paddlepaddle-3.0.0" if name == "mixtral" else None


def is_causal(head):
    return "Causal" in head or "LMHead" in head


def examples(head, shifted=False):
    """With `shifted`, each label is the next word, for a model that does not shift them itself."""
    random = np.random.default_rng(0)
    words = random.integers(1, WORDS, (STEPS * BATCH, LENGTH))
    if "Classification" in head:
        return [{"input_ids": x, "labels": x[:2].sum() % 3} for x in words]
    if is_causal(head) and shifted:
        return [{"input_ids": x, "labels": np.append(x[1:], -100)} for x in words]
    return [{"input_ids": x, "labels": x if is_causal(head) else x[::-1].copy()} for x in words]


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


def muon_gradients(shapes, step):
    """Return a gradient for each name, whatever their order."""
    return {
        name: np.random.default_rng([step, *name.encode()]).standard_normal(shape, np.float32)
        for name, shape in shapes.items()
    }
