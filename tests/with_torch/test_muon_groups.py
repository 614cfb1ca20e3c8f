"""`muon_groups` on the models that people train."""

import pytest
import torch
import transformers
from torch import nn

import polyopt
import polyopt_torch

RULE = polyopt.Muon(lr=1.0, weight_decay=0)
SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "gpt2": (lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL)), ".h."),
    "llama": (lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)), "layers."),
    "backbone": (lambda: transformers.LlamaModel(transformers.LlamaConfig(**SMALL)), "layers."),
    "vit": (
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL)),
        ".layer",
    ),
}


def hidden(model):
    muon, adamw = (set(group["params"]) for group in polyopt_torch.muon_groups(model))
    assert muon | adamw == {each for each in model.parameters() if each.requires_grad}
    return [name for name, each in model.named_parameters() if each in muon]


@pytest.mark.parametrize(("build", "block"), MODELS.values(), ids=MODELS)
def test_a_transformers_blocks_have_all_the_hidden_matrices(build, block):
    with torch.device("meta"):
        model = build()
    matrices = [name for name, x in model.named_parameters() if x.ndim == 2 and block in name]
    assert hidden(model) == matrices


def test_the_last_of_a_row_of_layers_is_a_head_and_frozen_ones_are_left_out():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model[0].requires_grad_(False)
    assert hidden(model) == ["1.weight", "2.weight"]


def test_tables_and_heads_that_are_written_by_hand():
    model = nn.Module()
    model.pos_emb, model.wpe = (nn.Parameter(torch.ones(9, 4)) for _ in range(2))
    model.multi_head = nn.MultiheadAttention(4, 2)
    model.heads = nn.ModuleList(nn.Linear(4, 3) for _ in range(2))
    model.mlp = nn.Sequential(*(nn.Sequential(nn.Linear(4, n), nn.ReLU()) for n in (4, 4, 3)))
    attention = ["multi_head.in_proj_weight", "multi_head.out_proj.weight"]
    assert hidden(model) == [*attention, "mlp.0.0.weight", "mlp.1.0.weight"]


def change_of(model, weight, grad, **options):
    optimizer = polyopt_torch.Optimizer(polyopt_torch.muon_groups(model), RULE, **options)
    before, weight.grad = weight.detach().clone(), grad
    optimizer.step()
    return weight.detach() - before


def change_of_matrix(grad):
    """Return the step of a plain (out, in) matrix."""
    weight = nn.Parameter(torch.zeros_like(grad, memory_format=torch.contiguous_format))
    weight.grad = grad.contiguous()
    polyopt_torch.Optimizer([weight], RULE).step()
    return weight.detach()


EXPERTS = SMALL | {"intermediate_size": 24, "num_key_value_heads": 2, "num_local_experts": 3}


@pytest.mark.filterwarnings("error::polyopt.FallbackWarning")
@pytest.mark.parametrize("engine", ["auto", "foreach", "eager"])
@pytest.mark.parametrize(("family", "inputs_first"), [("Mixtral", False), ("GptOss", True)])
def test_each_expert_steps_as_a_matrix_of_its_own(family, inputs_first, engine):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**EXPERTS, num_experts_per_tok=2)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    experts = model.model.layers[0].mlp.experts
    for stack in (experts.gate_up_proj, experts.down_proj):
        grads = torch.randn_like(stack) * torch.tensor([1.0, 0.01, 30.0])[:, None, None]
        changes = change_of(model, stack, grads, engine=engine)
        for change, grad in zip(
            *(x.mT if inputs_first else x for x in (changes, grads)), strict=True
        ):
            torch.testing.assert_close(change, change_of_matrix(grad), rtol=0, atol=2e-5)


def test_the_biases_of_experts_are_not_matrices():
    config = transformers.GptOssConfig(**EXPERTS, num_experts_per_tok=2)
    model = transformers.GptOssForCausalLM(config)
    others = set(polyopt_torch.muon_groups(model)[-1]["params"])
    assert all(each in others for name, each in model.named_parameters() if name.endswith("bias"))


def test_a_layer_that_stores_inputs_first_steps_as_a_linear_would():
    model = MODELS["gpt2"][0]()
    for weight in (
        model.transformer.h[0].mlp.c_fc.weight,
        model.transformer.h[0].mlp.c_proj.weight,
    ):
        grad = torch.randn_like(weight)
        found = change_of(model, weight, grad)
        torch.testing.assert_close(found.T, change_of_matrix(grad.T), rtol=0, atol=2e-5)


def test_a_convolution_over_one_axis_is_no_stack():
    model = nn.Sequential(nn.Conv1d(4, 6, 3), nn.Linear(6, 2))
    grad = torch.randn_like(model[0].weight)
    found = change_of(model, model[0].weight, grad)
    torch.testing.assert_close(
        found.flatten(1), change_of_matrix(grad.flatten(1)), rtol=0, atol=2e-5
    )


def test_a_rule_that_no_parameter_would_follow_is_refused():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    with pytest.raises(ValueError, match=r"rule is SOAP.*to Muon and AdamW"):
        polyopt_torch.Optimizer(polyopt_torch.muon_groups(model), polyopt.SOAP())
    with pytest.raises(ValueError, match=r"rule is Muon.*to AdamW"):
        polyopt_torch.Optimizer(polyopt_torch.muon_groups(model[0]), RULE)
    groups = polyopt_torch.muon_groups(model, muon=polyopt.SOAP())
    optimizer = polyopt_torch.Optimizer(groups, polyopt.SOAP())
    assert [each.rule.name for each in optimizer.groups] == ["SOAP", "AdamW"]


def test_a_projection_that_is_stored_by_head_is_no_stack():
    config = transformers.XLNetConfig(vocab_size=50, d_model=16, n_layer=2, n_head=2, d_inner=24)
    model = transformers.XLNetModel(config)
    assert not any(group.get("stacked") for group in polyopt_torch.muon_groups(model))
