"""What polyopt needs to know of tinyframe's stored state."""

import numpy as np
import tinyframe

import polyopt
from polyopt.checkpoint.weights import Naming
from polyopt.frameworks.codec import decode, encode, native_layout
from polyopt.frameworks.constructor import constructor_for
from polyopt.frameworks.infer_groups import Evidence, stated_groups
from polyopt.frameworks.interface import Framework
from polyopt.frameworks.metadata import KEY, TRANSPOSED, metadata_in, write_metadata
from polyopt.frameworks.raw import Contents
from polyopt.frameworks.run import OptimizerState, stored_param
from polyopt.frameworks.search import Search
from polyopt.frameworks.snippet import call, groups_code, literal
from polyopt.model.dialect import Dialect, NativeClass, could_write, index, native_for
from polyopt.model.entries import Count, Stored

COUNT = Count("t", dtype="int64")
DIALECTS = index(
    Dialect(
        "Adam",
        polyopt.Adam,
        {"lr": "lr", "decays": "betas", "floor": "eps"},
        (COUNT, Stored("m", "first_moment"), Stored("v", "second_moment")),
        fixed={"eps_before_correction": True},
        defaults={"lr": 0.01, "decays": (0.9, 0.99), "floor": 1e-6},
    ),
    module="tinyframe",
    per_group=(),
)


def own_dialects(groups):
    return [native_for(DIALECTS, group.rule) for group in groups]


def layout_of(group, member):
    return native_layout(group.rule, group.dialect, member.param.spec, member.transposed, COUNT)


def candidates(tree, others=False):
    keys = {key.rpartition(":")[2] for key in tree} - {KEY}
    return [NativeClass("tinyframe", x) for x in DIALECTS.values() if could_write(x, keys, others)]


def describe(parts, weights, context):
    tree = parts.optimizer
    members = [stored_param(x, x.keys[0]) for x in weights if f"{x.keys[0]}:t" in tree]
    evidence = Evidence(
        lambda x: candidates(tree, x), lambda x: {}, None, None, metadata_in(tree), parts, None
    )
    native, groups = stated_groups(members, evidence, context)
    for group, own in zip(groups, own_dialects(groups), strict=True):
        group.dialect = native.dialect if native else own
    return OptimizerState("tinyframe", native, groups, None)


def read_state(tree, outline, step, context):
    record, rest, outline.tree = metadata_in(tree), dict(tree), tree
    for group, member in outline.pairs:
        known = record and record.progress[member.label]
        member.transposed = bool(known) and TRANSPOSED in known.scalars
        layout = layout_of(group, member)
        found = {x.entry.key: rest.pop(f"{member.label}:{x.entry.key}") for x in layout.fields}
        member.take(decode(member.label, group.rule, layout, found, known))
    context.reject_unknown("state", rest.keys() - {KEY})


def optimizer_tree(outline):
    tree = {
        f"{member.name}:{key}": np.asarray(value)
        for group, member in outline.pairs
        for key, value in encode(group.rule, layout_of(group, member).fields, member).items()
    }
    if outline.native is None:
        rows = [(member.name, group.rule, member) for group, member in outline.pairs]
        tree[KEY] = np.frombuffer(write_metadata(rows, outline.evaluating).encode(), np.uint8)
    return tree


def resume_code(outline, weights, state):
    recipe = constructor_for(outline)
    return [
        "import tinyframe",
        f"for key, values in tinyframe.load({literal(str(weights))}).items():",
        "    model[key][...] = values",
        "params = model",
        *groups_code(outline, recipe, state.parent),
        f"optimizer = {call(recipe.constructor, recipe.arguments, 'groups')}",
        f"optimizer.load_state_dict(tinyframe.load({literal(str(state))}))",
    ]


def read(path, data):
    known = bytes(data).startswith(tinyframe.SIGNATURE)
    return Contents("tinyframe", tinyframe.loads(bytes(data)), {}) if known else None


def find_parts(files, context):
    return Search(
        files, context, lambda x: any(":" in key for key in x.value), lambda tree: []
    ).parts()


FRAMEWORK = Framework(
    title="tinyframe",
    naming=Naming(framework="tinyframe", spellings={"linear": {"weight": "kernel"}}, in_out=True),
    dialects=DIALECTS,
    own_dialects=own_dialects,
    file_names=("model.tiny", "optimizer.tiny"),
    suffixes=(".tiny",),
    read=read,
    write=lambda file, tree, progress: file.write(tinyframe.dumps(tree)),
    find_parts=find_parts,
    candidates=candidates,
    describe=describe,
    read_state=read_state,
    state_dicts=lambda model, weights, outline: [model, optimizer_tree(outline)],
    resume_code=resume_code,
)
