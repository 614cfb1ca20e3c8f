"""How `MuonWithAdamW` divides the groups that it is given."""

import pickle

import pytest
import torch
import transformers
from torch import nn

import polyopt
from polyopt_torch import MuonWithAdamW, muon_groups


def network():
    return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 6), nn.Linear(6, 9))


def names_of(optimizer):
    return [(group["rule"].name, group["param_names"]) for group in optimizer.param_groups]


def test_the_parts_keep_their_groups_settings_and_order():
    model = network()
    model[2].requires_grad_(False)  # It may be trained later.
    named = list(model.named_parameters())[::-1]
    first = {"params": named[:4], "lr": 0.5, "name": "top", "eps": 1e-3, "momentum": 0.5}
    groups = [first, {"params": []}, {"params": iter(named[4:]), "weight_decay": 0.0}]
    optimizer = MuonWithAdamW(
        groups, 0.1, weight_decay=0.2, betas=[0.5, 0.6], rule="normuon", model=model
    )
    assert names_of(optimizer) == [
        ("NorMuon", ["2.weight"]),
        ("AdamW", ["3.bias", "3.weight", "2.bias"]),
        ("NorMuon", ["1.weight"]),
        ("AdamW", ["1.bias", "0.weight"]),
    ]
    expected = [
        polyopt.NorMuon(lr=0.5, weight_decay=0.2, momentum=0.5, adjust_lr_fn="match_rms_adamw"),
        polyopt.AdamW(lr=0.5, weight_decay=0.2, betas=(0.5, 0.6), eps=1e-3),
        polyopt.NorMuon(lr=0.1, weight_decay=0.0, adjust_lr_fn="match_rms_adamw"),
        polyopt.AdamW(lr=0.1, weight_decay=0.0, betas=(0.5, 0.6)),
    ]
    for each in (optimizer, pickle.loads(pickle.dumps(optimizer))):
        assert [group.rule for group in each.groups] == expected
    assert [group.get("name") for group in optimizer.param_groups] == ["top", "top", None, None]


@pytest.mark.parametrize("kind", ["GPT2", "Phi3", "Mixtral"])
@pytest.mark.slow(keep=3)
def test_the_model_is_found_inside_its_wrappers_and_divided_as_by_muon_groups(kind):
    config = getattr(transformers, f"{kind}Config")(num_hidden_layers=2)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        wrapper = nn.Sequential(model, nn.Linear(2, 2))
    found = MuonWithAdamW(wrapper[0].parameters(), 0.1).param_groups
    for own, expected in zip(found, muon_groups(model), strict=True):
        assert list(map(id, own["params"])) == list(map(id, expected["params"]))
        assert all(own[key] == expected[key] for key in expected.keys() - {"params", "rule"})


@pytest.mark.slow
def test_what_no_one_model_holds_is_refused():
    model, scale = network(), nn.Parameter(torch.ones(()))
    with pytest.raises(ValueError, match=r"found 0 that hold them all\. Pass it as model="):
        MuonWithAdamW([*model.parameters(), scale], 0.1)
    with pytest.raises(ValueError, match="all 8 parameters, but lacks 1"):
        MuonWithAdamW([*model.parameters(), scale], 0.1, model=model)
    groups = [{"params": model.parameters()}, {"params": scale, "rule": polyopt.SGD()}]
    optimizer = MuonWithAdamW(groups, 0.1, exclude=["2.*"])
    sizes = [(group.rule.name, len(group.parameters)) for group in optimizer.groups]
    assert sizes == [("Muon", 1), ("AdamW", 6), ("SGD", 1)]

    listed = nn.ParameterList(model.parameters())
    with pytest.raises(ValueError, match="found 2"):
        MuonWithAdamW(listed.parameters(), 0.1)
    with pytest.raises(ValueError, match="None of the parameters is a hidden matrix"):
        MuonWithAdamW(model[3].parameters(), 0.1, model=model)
    with pytest.raises(ValueError, match="'muon' or 'normuon', not 'soap'"):
        MuonWithAdamW(model.parameters(), 0.1, model=model, rule="soap")


def test_a_group_with_a_rule_has_that_rules_learning_rate():
    model, scale = network(), nn.Parameter(torch.ones(()))
    groups = [{"params": model.parameters()}, {"params": scale, "rule": polyopt.SGD(lr=0.5)}]
    optimizer = MuonWithAdamW(groups, 0.1, model=model)
    assert [group.rule.lr for group in optimizer.groups] == [0.1, 0.1, 0.5]


def test_a_groups_keys_mean_what_the_keywords_do():
    model = network()
    params = list(model.parameters())
    in_group = MuonWithAdamW([{"params": params, "nesterov": False}], 0.1, model=model)
    as_keyword = MuonWithAdamW(params, 0.1, nesterov=False, model=model)
    assert [x.rule for x in in_group.groups] == [x.rule for x in as_keyword.groups]
    assert not in_group.groups[0].rule.nesterov
    with pytest.raises(TypeError, match="Muon has no option 'maximize'"):
        MuonWithAdamW([{"params": params, "maximize": True}], 0.1, model=model)


def test_the_parts_follow_edits_to_the_scripts_own_dictionaries():
    model = network()
    groups = [{"params": model[:2].parameters()}, {"params": model[2:].parameters(), "lr": 0.2}]
    optimizer = MuonWithAdamW(groups, 0.1, model=model)
    groups[1]["lr"] = 0.5
    assert [group.rule.lr for group in optimizer.groups] == [0.1, 0.1, 0.5, 0.5]


def test_a_group_that_is_added_later_must_have_a_rule():
    model = network()
    optimizer = MuonWithAdamW(model[1:].parameters(), 0.1, model=model)
    with pytest.raises(ValueError, match="added later must have a 'rule'"):
        optimizer.add_param_group({"params": model[0].parameters()})
    optimizer.add_param_group({"params": model[0].parameters(), "rule": "adamw"})
    assert [group.rule.name for group in optimizer.groups] == ["Muon", "AdamW", "AdamW"]


def test_a_pipeline_stage_with_one_block_divides_it_as_the_whole_model_does():
    def for_muon(module):
        optimizer = MuonWithAdamW(module.parameters(), lr=1e-3, model=module)
        groups = (each for each in optimizer.groups if each.rule.name == "Muon")
        return {id(param) for group in groups for param in group.parameters}

    blocks = [nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2)]
    head = nn.Linear(8, 5)
    stages = nn.Sequential(blocks[0]), nn.Sequential(blocks[1], head)
    whole = for_muon(nn.Sequential(*blocks, head))
    assert id(blocks[0].linear2.weight) in whole
    assert id(head.weight) not in whole
    assert for_muon(stages[0]) | for_muon(stages[1]) == whole
