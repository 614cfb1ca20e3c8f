"""`muon_groups` on the models that people train."""

import dataclasses

import pytest
import torch
import transformers
from torch import nn

import polyopt
import polyopt_torch
from command_line import diff
from polyopt_torch.backend import BACKEND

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
    *groups, adamw = (set(group["params"]) for group in polyopt_torch.muon_groups(model))
    muon = set().union(*groups)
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
    # Mixtral has all of the gate and then all of up, and in GPT-OSS their outputs alternate.
    halves = (slice(0, None, 2), slice(1, None, 2)) if inputs_first else (slice(24), slice(24, 48))
    for stack, parts in ((experts.gate_up_proj, halves), (experts.down_proj, [slice(None)])):
        grads = torch.randn_like(stack) * torch.tensor([1.0, 0.01, 30.0])[:, None, None]
        changes = change_of(model, stack, grads, engine=engine)
        for change, grad in zip(
            *(x.mT if inputs_first else x for x in (changes, grads)), strict=True
        ):
            for rows in parts:
                expected = change_of_matrix(grad[rows])
                torch.testing.assert_close(change[rows], expected, rtol=0, atol=2e-5)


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


def splits(model, **arguments):
    """Return the split of each layer that has one, by its last name."""
    names = {x: name.removesuffix(".weight").split(".")[-1] for name, x in model.named_parameters()}
    return {
        names[param]: (group["output_split"], group["output_interleave"])
        for group in polyopt_torch.muon_groups(model, **arguments)
        for param in group["params"]
        if "output_split" in group
    }


def model_of(family, **settings):
    settings = SMALL | {"num_attention_heads": 4, "pad_token_id": 0} | settings
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )


GROUPED = {"num_key_value_heads": 2, "intermediate_size": 24}


@pytest.mark.parametrize(
    ("family", "settings", "by_layer", "by_head"),
    [
        ("gpt2", {}, {"c_attn": (3, 1)}, {"c_attn": (12, 1)}),
        ("gpt_neox", {}, {"query_key_value": (3, 4)}, {"query_key_value": (12, 1)}),
        ("bloom", {}, {"query_key_value": (3, 4)}, {"query_key_value": (12, 1)}),
        ("falcon", {}, {}, {}),  # Its order is not known.
        ("llama", GROUPED, {}, {"q_proj": (4, 1), "k_proj": (2, 1), "v_proj": (2, 1)}),
        (
            "phi3",
            GROUPED,
            {"qkv_proj": ((2, 1, 1), 1), "gate_up_proj": (2, 1)},
            {"qkv_proj": (8, 1), "gate_up_proj": (2, 1)},
        ),
    ],
)
def test_splits_come_from_the_model(family, settings, by_layer, by_head):
    with torch.device("meta"):
        model = model_of(family, **settings)
    assert splits(model) == by_layer
    assert splits(nn.DataParallel(model), split="heads") == by_head
    assert splits(model, split=None) == {}


@pytest.mark.parametrize("family", ["gpt_neox", "bloom", "persimmon", "phi3", "gpt_bigcode"])
def test_the_last_part_is_what_the_model_takes_for_values(family):
    """With one token there is nothing to choose among, so only the values have a gradient."""
    torch.manual_seed(0)
    model = model_of(family, **GROUPED if family == "phi3" else {"multi_query": False}).eval()
    model(torch.tensor([[3]])).logits.square().sum().backward()
    groups = polyopt_torch.muon_groups(model)
    (group,) = [x for x in groups if x.get("output_split") in (3, (2, 1, 1))]
    split = polyopt.Muon(**{k: x for k, x in group.items() if k.startswith("output")}).split
    parts = split.parts(BACKEND.xp, group["params"][0].grad)
    *others, values = (matrix for part in parts for matrix in part)
    assert max(each.abs().max() for each in others) < 1e-4 * values.abs().amax(1).min()


def test_attention_by_head_and_a_model_that_does_not_tell_their_size():
    model = nn.Sequential(nn.MultiheadAttention(8, 2), nn.Linear(8, 2))
    assert splits(model) == {"in_proj_weight": (3, 1)}
    assert splits(model, split="heads") == {"in_proj_weight": (6, 1)}
    model = nn.ModuleDict({"qkv": nn.Linear(8, 24), "head": nn.Linear(8, 2)})
    assert splits(model) == {"qkv": (3, 1)}
    with pytest.raises(ValueError, match=r"head size.*'qkv\.weight'.*head_dim"):
        splits(model, split="heads")
    with pytest.raises(ValueError, match="split must be"):
        splits(model, split=True)


def test_a_state_dict_keeps_the_splits_and_normuon_takes_the_hidden_matrices():
    model = nn.Sequential(nn.MultiheadAttention(8, 2), nn.Linear(8, 2))
    rule = polyopt.NorMuon(ns_coefficients=[(3, -3, 1), (2, -1.5, 0.5)], ns_steps=2)
    first, second = (
        polyopt_torch.Optimizer(polyopt_torch.muon_groups(model, split=split), rule)
        for split in ("layers", "heads")
    )
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    first.step()
    second.load_state_dict(first.state_dict())
    expected = [rule, dataclasses.replace(rule, output_split=3), polyopt.AdamW(lr=rule.lr)]
    assert [each.rule for each in second.groups] == expected


def test_large_matrices_on_which_half_of_each_symmetric_product_is_computed():
    torch.manual_seed(0)
    grad, changes = torch.randn(2, 1024, 512), []
    for engine in ("fused", "eager"):
        weight = nn.Parameter(torch.zeros_like(grad))
        weight.grad = grad
        rule = dataclasses.replace(RULE, stacked=True, ns_steps=2)
        polyopt_torch.Optimizer([weight], rule, engine=engine).step()
        changes.append(weight.detach())
    assert (changes[0] - changes[1]).norm() < 1e-5 * changes[1].norm()


def test_diff_names_a_split_that_does_not_divide_the_samples(tmp_path):
    def record(name, parts):
        torch.manual_seed(0)
        model = nn.Linear(192, 130, bias=False)
        optimizer = polyopt_torch.Optimizer(model.parameters(), polyopt.Muon(output_split=parts))
        with polyopt_torch.record(model, optimizer, tmp_path / name):
            for _ in range(2):
                model(torch.randn(200, 192)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return tmp_path / name

    halves = record("halves", 2)
    assert diff(halves, record("again", 2))["verdict"] == "equivalent"
    (cause,) = diff(halves, record("tenths", 10))["causes"]
    assert "output_split differs: 2 in A, 10 in B" in str(cause)
