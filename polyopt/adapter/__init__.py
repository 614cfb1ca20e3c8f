"""The kit from which adapters are built. docs/adapters.md says how.

An adapter imports these names, polyopt's public ones and its own folder of facts, and nothing else
of polyopt's. `polyopt.adapter.driver` and `polyopt.adapter.recorder` belong to the kit too.
"""

from polyopt.adapter.backward import (
    GradientBuckets,
    around_step,
    backward_step_error,
    check_backward_step,
    check_not_clipped_late,
    check_not_freed,
    refusing_scalers,
)
from polyopt.adapter.drop_in import DropInKeywords, changed_arguments, dialect_of, drop_in_class
from polyopt.adapter.first_values import FirstValues, first_constants, first_scalars
from polyopt.adapter.groups import (
    check_followed,
    check_one_lr,
    ignored_keys,
    own_keys,
    state_starts_from_lr,
)
from polyopt.adapter.learning_rates import LearningRate, RestorePoint, common_lr, lr_ratios
from polyopt.adapter.live import LiveModel, LiveOptimizer
from polyopt.adapter.model_parts import ModelPart, ignores_shapes, needs_pieces
from polyopt.adapter.muon import SplitBy, as_groups, check_has_rule, muon_beside_adamw, selected
from polyopt.adapter.private import (
    calling_objects,
    instances_of,
    private_attribute,
    private_name,
    require_version,
)
from polyopt.adapter.rule_classes import RuleClass, class_for, take_rule
from polyopt.adapter.saved_run import ResumeOptions
from polyopt.adapter.state import (
    as_numpy,
    check_master,
    fill_state,
    install_state,
    warn_of_nearest_rounding,
)
from polyopt.adapter.transfer import Transfer
from polyopt.checkpoint.compact import as_stored, from_stored, to_stored
from polyopt.checkpoint.info import Layer, Role, Scaler
from polyopt.checkpoint.parametrizations import WEIGHT_NAMES
from polyopt.checkpoint.weights import BATCH_COUNTER, STATISTICS, Weight, merge_tied
from polyopt.compiler.graph import (
    MASTER,
    Graph,
    define,
    print_clipping,
    print_function,
    print_update,
)
from polyopt.compiler.python import OPERATIONS
from polyopt.compiler.step import Update
from polyopt.compiler.traits import traits
from polyopt.errors import listing
from polyopt.formats.arrays import Deferred, Named, hollow
from polyopt.frameworks.codec import Field, NativeLayout, entry_value, own_entries
from polyopt.frameworks.group_schedules import sampled
from polyopt.frameworks.metadata import (
    KEY,
    TRANSPOSED,
    Metadata,
    check_same_rule,
    read_metadata,
    recorded_rule,
)
from polyopt.frameworks.run import StoredGroup
from polyopt.frameworks.snippet import construct
from polyopt.model.arrays import (
    FLOAT_SIZES,
    NumpyArray,
    Shape,
    Spec,
    finfo,
    intended,
    is_half,
    numpy_dtype,
    working_dtype,
)
from polyopt.model.dialect import Dialect, Values, native_for
from polyopt.model.entries import Count, FirstStepFlag, Power, Scalar, Stacked, Stored, is_shared
from polyopt.model.groups import NO_PREPROCESSING, Clipping, ParamGroup, Preprocessing, Work
from polyopt.model.layout import FRUGAL_NUMPY, NUMPY, first_state, without_lr
from polyopt.model.namespace import QR, Axis, Composites, normalize_axes, restrict
from polyopt.model.partition import Grid, Partition, Peers, Ranks, ReplicaPeers
from polyopt.model.precision import Precision, Rounding, StateDtype
from polyopt.model.quantize import CODES, Bits
from polyopt.model.state import COUNT, ParamState
from polyopt.old_pickles import upgrade_torch_optimizer
from polyopt.options import is_sequence
from polyopt.rule import (
    Array,
    has_two_sets_of_weights,
    options_of,
    same_algorithm,
    structure,
    with_options,
)
from polyopt.rules import BUILT_IN, has_coupled_decay
from polyopt.runtime.amp import LossScale
from polyopt.runtime.arrays import ArrayBackend
from polyopt.runtime.backend import FREED, HOST, Backend, HostRows, View, is_accelerator
from polyopt.runtime.buckets import capacity
from polyopt.runtime.controls import Controls, check_rule_is_used, chosen_rule, group_rule, is_lazy
from polyopt.runtime.division import divide_array, followed_axes
from polyopt.runtime.pickles import deep_copy_optimizer, pickle_run, unpickle_run
from polyopt.runtime.select import Engine
from polyopt.runtime.sparse import skipping_zeros
from polyopt.runtime.state import (
    check_compaction,
    compact_specs,
    make_counters,
    read_counters,
    read_state,
    stored_layout,
    trainable_spec,
    whole_state_specs,
)
from polyopt.runtime.stepper import Stepper
from polyopt.runtime.unsafe import ExchangeTable, read_word
from polyopt.runtime.update_norm import WeightsBefore
from polyopt.runtime.watch import watch_addresses
from polyopt.trainers.hugging_face.reader import live_schedule

__all__ = [  # noqa: RUF022
    # The model of an optimizer
    "Array",
    "BUILT_IN",
    "COUNT",
    "Clipping",
    "NO_PREPROCESSING",
    "ParamGroup",
    "ParamState",
    "Precision",
    "Preprocessing",
    "Rounding",
    "StateDtype",
    "WeightsBefore",
    "Work",
    "SplitBy",
    "as_groups",
    "muon_beside_adamw",
    "selected",
    "has_coupled_decay",
    "has_two_sets_of_weights",
    "options_of",
    "same_algorithm",
    "structure",
    "with_options",
    # Tensors, their types and the array namespace
    "ArrayBackend",
    "Axis",
    "Backend",
    "Bits",
    "CODES",
    "Composites",
    "ExchangeTable",
    "FLOAT_SIZES",
    "FREED",
    "HOST",
    "HostRows",
    "NumpyArray",
    "QR",
    "Shape",
    "Spec",
    "View",
    "intended",
    "is_accelerator",
    "is_half",
    "normalize_axes",
    "numpy_dtype",
    "restrict",
    "read_word",
    "watch_addresses",
    "working_dtype",
    # Stepping
    "Engine",
    "LossScale",
    "Stepper",
    "skipping_zeros",
    "traits",
    # Reading parameter groups
    "Controls",
    "check_followed",
    "check_has_rule",
    "check_one_lr",
    "check_rule_is_used",
    "chosen_rule",
    "group_rule",
    "ignored_keys",
    "is_lazy",
    "is_sequence",
    "own_keys",
    "state_starts_from_lr",
    # Allocating state, and its first values
    "FRUGAL_NUMPY",
    "FirstValues",
    "NUMPY",
    "check_compaction",
    "compact_specs",
    "first_constants",
    "first_scalars",
    "finfo",
    "first_state",
    "make_counters",
    "read_counters",
    "stored_layout",
    "trainable_spec",
    "without_lr",
    # A class for each rule
    "RuleClass",
    "class_for",
    "take_rule",
    # Drop-ins and their dialects
    "Count",
    "Dialect",
    "DropInKeywords",
    "FirstStepFlag",
    "Power",
    "Scalar",
    "Stacked",
    "Stored",
    "Values",
    "changed_arguments",
    "dialect_of",
    "drop_in_class",
    "is_shared",
    "native_for",
    # State dicts
    "Deferred",
    "Field",
    "KEY",
    "Metadata",
    "Named",
    "NativeLayout",
    "StoredGroup",
    "TRANSPOSED",
    "as_numpy",
    "as_stored",
    "check_master",
    "check_same_rule",
    "entry_value",
    "fill_state",
    "from_stored",
    "hollow",
    "install_state",
    "own_entries",
    "read_metadata",
    "recorded_rule",
    "to_stored",
    "warn_of_nearest_rounding",
    # Graph compilers and native operators
    "Graph",
    "MASTER",
    "OPERATIONS",
    "Update",
    "capacity",
    "define",
    "print_clipping",
    "print_function",
    "print_update",
    # Models that are divided among processes
    "Grid",
    "ModelPart",
    "Partition",
    "Peers",
    "Ranks",
    "ReplicaPeers",
    "divide_array",
    "followed_axes",
    "ignores_shapes",
    "needs_pieces",
    "read_state",
    "whole_state_specs",
    # Stepping during the backward pass
    "GradientBuckets",
    "around_step",
    "backward_step_error",
    "check_backward_step",
    "check_not_clipped_late",
    "check_not_freed",
    "refusing_scalers",
    # `export`, `restore` and `resume`
    "BATCH_COUNTER",
    "Layer",
    "LearningRate",
    "LiveModel",
    "LiveOptimizer",
    "RestorePoint",
    "ResumeOptions",
    "Role",
    "STATISTICS",
    "WEIGHT_NAMES",
    "Scaler",
    "Transfer",
    "Weight",
    "common_lr",
    "construct",
    "live_schedule",
    "lr_ratios",
    "merge_tied",
    "sampled",
    # Pickles
    "deep_copy_optimizer",
    "pickle_run",
    "unpickle_run",
    "upgrade_torch_optimizer",
    # A framework's private names, and messages
    "calling_objects",
    "instances_of",
    "listing",
    "private_attribute",
    "private_name",
    "require_version",
]
