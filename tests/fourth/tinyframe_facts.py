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
from polyopt.frameworks.raw import FileContents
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


def layout_of(group, state):
    return native_layout(group.rule, group.dialect, state.param.spec, state.transposed, COUNT)


def candidates(tree, others=False):
    keys = {key.rpartition(":")[2] for key in tree} - {KEY}
    return [NativeClass("tinyframe", x) for x in DIALECTS.values() if could_write(x, keys, others)]


def describe(parts, weights, context):
    tree = parts.optimizer
    states = [stored_param(x, x.keys[0]) for x in weights if f"{x.keys[0]}:t" in tree]
    evidence = Evidence(
        lambda x: candidates(tree, x), lambda x: {}, None, None, metadata_in(tree), parts, None
    )
    native, groups = stated_groups(states, evidence, context)
    for group, own in zip(groups, own_dialects(groups), strict=True):
        group.dialect = native.dialect if native else own
    return OptimizerState("tinyframe", native, groups, None)


def read_state(tree, optimizer, step, context):
    metadata, rest, optimizer.tree = metadata_in(tree), dict(tree), tree
    for group, state in optimizer.pairs:
        known = metadata and metadata.progress[state.label]
        state.transposed = bool(known) and TRANSPOSED in known.scalars
        layout = layout_of(group, state)
        found = {x.entry.key: rest.pop(f"{state.label}:{x.entry.key}") for x in layout.fields}
        state.take(decode(state.label, group.rule, layout, found, known))
    context.reject_unknown("state", rest.keys() - {KEY})


def optimizer_tree(optimizer):
    tree = {
        f"{state.name}:{key}": np.asarray(value)
        for group, state in optimizer.pairs
        for key, value in encode(group.rule, layout_of(group, state).fields, state).items()
    }
    if optimizer.native is None:
        entries = [(state.name, group.rule, state) for group, state in optimizer.pairs]
        tree[KEY] = np.frombuffer(write_metadata(entries, optimizer.evaluating).encode(), np.uint8)
    return tree


def resume_code(optimizer, weights_file, state_file):
    constructor = constructor_for(optimizer)
    return [
        "import tinyframe",
        f"for key, values in tinyframe.load({literal(str(weights_file))}).items():",
        "    model[key][...] = values",
        "params = model",
        *groups_code(optimizer, constructor, state_file.parent),
        f"optimizer = {call(constructor.constructor, constructor.arguments, 'groups')}",
        f"optimizer.load_state_dict(tinyframe.load({literal(str(state_file))}))",
    ]


def read(path, data):
    known = bytes(data).startswith(tinyframe.SIGNATURE)
    return FileContents("tinyframe", tinyframe.loads(bytes(data)), {}) if known else None


def find_run(files, context):
    return Search(
        files, context, lambda x: any(":" in key for key in x.value), lambda tree: []
    ).contents()


FRAMEWORK = Framework(
    title="tinyframe",
    naming=Naming(framework="tinyframe", spellings={"linear": {"weight": "kernel"}}, in_out=True),
    dialects=DIALECTS,
    own_dialects=own_dialects,
    file_names=("model.tiny", "optimizer.tiny"),
    read=read,
    write=lambda file, tree, progress: file.write(tinyframe.dumps(tree)),
    find_run=find_run,
    candidates=candidates,
    describe=describe,
    read_state=read_state,
    state_dicts=lambda model, weights, optimizer: [model, optimizer_tree(optimizer)],
    resume_code=resume_code,
)
