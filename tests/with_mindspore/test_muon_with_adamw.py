"""`MuonWithAdamW` keeps the order of the gradients, and each group's learning rate."""

from mindspore import nn

from polyopt_mindspore import MuonWithAdamW


def test_the_parts_keep_their_order_and_their_schedules():
    model = nn.SequentialCell(nn.Embedding(9, 8), nn.Dense(8, 8), nn.Dense(8, 6), nn.Dense(6, 9))
    params = model.trainable_params()
    plain = MuonWithAdamW(params, 0.125)
    assert list(map(id, plain.parameters)) == list(map(id, params))

    # An optimizer is a cell that holds the parameters too, but it is no model.
    groups = [{"params": params[3:], "lr": [0.5, 0.25]}, {"params": params[:3], "weight_decay": 0}]
    optimizer = MuonWithAdamW([*groups, {"order_params": params}], [0.125, 1.0], weight_decay=0.5)
    assert list(map(id, optimizer.parameters)) == list(map(id, params))
    assert [(x.rule.name, x.rule.lr, x.rule.weight_decay) for x in optimizer.groups] == [
        ("AdamW", 0.125, 0),
        ("Muon", 0.125, 0),
        ("Muon", 0.5, 0.5),
        ("AdamW", 0.5, 0.5),
    ]
