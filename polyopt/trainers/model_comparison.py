"""Give the target's model the settings of the run's, or refuse those that it cannot have."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.errors import CheckpointError
from polyopt.trainers.inputs import CONFIG
from polyopt.trainers.mindformers.config import MINDFORMERS, VERSION_KEY
from polyopt.trainers.model_config import Config, is_tied
from polyopt.trainers.model_settings import Library, family_of, without_keys
from polyopt.trainers.paddlenlp.config import PADDLEFORMERS, PADDLENLP

TRANSFORMERS = Library()
_EXTRAS = {*PADDLENLP.extras, *MINDFORMERS.extras}
# These decide which tensors there are, so a run cannot go on with another value.
_STRUCTURAL = re.compile(
    r"head_dim|\w+_bias|tie_word_embeddings|add_cross_attention|decoder_sparse_step"
    r"|mlp_only_layers|position_embedding_type"
)
# The plain decoders differ only in their settings and their tensors.
_KINDS = dict.fromkeys(("mistral", "qwen2", "qwen3"), "llama")
# Of an unknown model: keys that change no loss, and keys that do if only the run has them.
_INERT = re.compile(
    r"_.*|\w*(version|dtype|parallel\w*|implementation|label2id|id2label)|architectures|model_type"
    r"|auto_map|(bos|eos|sep|cls)_token_id|init\w+|use_(cache|f[lu]\w+)|fuse\w*|recompute\w*"
    r"|summary_\w+|task_specific_params|output_(attentions|hidden_states)|return_dict|seq_length"
    r"|problem_type|tie_word_embeddings|gradient_checkpointing|pretraining_tp|tokenizer_class"
    # The tensors' shapes show these, but not how much of a head is rotated or how far it looks.
    r"|(?!\w*(rotary|rope|window|chunk|block))\w+_(size|dim)"
    r"|n_(layer|embd|inner|positions)|num_(\w*layers|labels)"
)
_DECISIVE = re.compile(
    r"rope|rotary|alibi|eps|(^|_)act($|_|ivation)|window|drop|cap|router|topk|scal|multiplier|clip"
)

_SYNONYMS = {"activation_function": "hidden_act", "layer_norm_epsilon": "layer_norm_eps"}

Differences = dict[str, tuple[Any, Any]]  # by key: the run's value, and the target's


def library_of(config: Config, usual: Library = TRANSFORMERS) -> Library:
    """Return the library that saved a configuration."""
    if "paddleformers_version" in config:
        return PADDLEFORMERS
    if "paddlenlp_version" in config:
        return PADDLENLP
    return MINDFORMERS if VERSION_KEY in config else usual


def _knows(library: Library, config: Config) -> bool:
    return family_of(library.neutral(config)) in library.families


def _differences(ours: Config, theirs: Config) -> Differences:
    """A setting that one model does not have is turned off there."""
    both = {key: (ours.get(key), theirs.get(key)) for key in {**ours, **theirs}}
    return {
        key: (x, y)
        for key, (x, y) in both.items()
        if x != y
        and (x or y or key in _EXTRAS or (key.endswith("_id") and key in ours and key in theirs))
    }


def _described(differences: Differences, target: str) -> str:
    shown = reprlib.Repr()
    shown.maxdict, shown.maxstring = 8, 60
    return "; ".join(
        f"{shown.repr(key)[1:-1]} is {shown.repr(ours)} in the run and {shown.repr(theirs)} "
        f"in {target}"
        for key, (ours, theirs) in list(differences.items())[:6]
    )


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            yield from _flat(TRANSFORMERS.neutral(value), f"{prefix}{key}.")
        elif not _INERT.fullmatch(key):
            yield prefix + _SYNONYMS.get(key, key), value


class ModelComparison:
    """The run's model, and the one that `library` is to build in `framework`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        library: Library,
        framework: str,
        approximate: bool,
        findings: Findings,
    ) -> None:
        self._library, self._framework = library, framework
        self._approximate, self._findings = approximate, findings
        self._config = checkpoint.config or {}
        self._source = library_of(self._config)
        self._neutral = self._source.neutral(self._config)
        self._wanted = self._source.settings(self._config)
        if not _knows(self._source, self._config):  # Its keys are then taken at their word.
            self._wanted = TRANSFORMERS.settings(self._neutral) | self._wanted
        if self._config:
            self._neutral["tie_word_embeddings"] = is_tied(checkpoint, self._config)
        if "tie_word_embeddings" in self._wanted:
            self._wanted["tie_word_embeddings"] = self._neutral["tie_word_embeddings"]

    def _refuse(self, differences: Differences, target: str, remedy: str) -> None:
        """Raise if there is a difference, unless --approximate accepts it."""
        if not differences:
            return
        sentence = f"The two models differ: {_described(differences, target)}."
        if window := differences.get("sliding_window", (None,))[0]:
            sentence += (
                f" The window matters only for sequences of more than {window!r:.20} tokens."
            )
        if any(map(_STRUCTURAL.fullmatch, differences)):
            raise CheckpointError(f"{sentence} {remedy}.")
        if not self._approximate:
            raise CheckpointError(f"{sentence} {remedy}, or accept that with --approximate.")
        self._findings.inexact.append(sentence)

    def _written(self, template: Config | None, settings: Config) -> dict[str, Any]:
        library = self._library
        neutral = library.neutral(template) if template else self._neutral
        stated = {
            k: x for k, x in settings.items() if k.isidentifier() and k not in self._source.extras
        }
        config = library.own(neutral | stated)
        if template:
            # It keeps its class, its release and its own keys, but no other spelling of a setting.
            fixed = {k: x for k, x in template.items() if k.endswith(("architectures", "_version"))}
            stale = ("rope_parameters", "dense_act_fn", "is_gated_act")
            config = without_keys(template, stale) | config | fixed
        extras = library.extras.items()
        return config | {k: settings.get(k, x) for k, x in extras if k in config or k in settings}

    def _carried(self, template: Config | None) -> dict[str, Any]:
        library = self._library
        if not _knows(self._source, self._config):
            self._assume_same_meaning()
        config = self._written(template, self._wanted)
        found = library.settings(config)
        if lacking := _differences(self._wanted, found):
            self._refuse(
                lacking,
                f"{library.title}, whatever its {CONFIG} says",
                f"Convert --to {self._framework}, with no --template, for a model of your own",
            )
            config = self._written(template, found)
        if template and (changed := _differences(found, library.settings(template))):
            self._findings.notes.append(
                f"{CONFIG} has the run's settings in the place of the template's: "
                f"{_described(changed, 'the template')}. Build the model from the new file."
            )
        return config

    def _knows_both(self, template: Config) -> bool:
        return _knows(self._source, self._config) and _knows(self._library, template)

    def _is_alike(self, template: Config) -> bool:
        """Return whether two known architectures are of one kind, as they must be to be exact."""
        ours, theirs = family_of(self._neutral), family_of(self._library.neutral(template))
        if _KINDS.get(ours, ours) != _KINDS.get(theirs, theirs):
            remedy = f"Pass a fresh {ours} as --template"
            self._refuse({"model_type": (ours, theirs)}, "the template", remedy)
            return False
        return True

    def _by_key(self, template: Config) -> Differences:
        """Compare two configurations of which at least one is of an unknown architecture."""
        source, library = self._source, self._library
        self._assume_same_meaning()
        stated = {key: x for key, x in self._wanted.items() if key in source.extras}
        ours = dict(_flat(self._neutral | stated))
        theirs = dict(_flat(library.neutral(template) | library.settings(template)))
        extras = {*source.extras, *library.extras}
        return {
            key: each
            for key, each in _differences(ours, theirs).items()
            if key in extras or (key in ours and (key in theirs or _DECISIVE.search(key)))
        }

    def check(self, template: Config) -> None:
        """Raise unless the template, as it is, has the run's settings."""
        if not self._knows_both(template):
            differences = self._by_key(template)
        elif self._is_alike(template):
            differences = _differences(self._wanted, self._library.settings(template))
        else:
            return
        self._refuse(
            differences,
            "the template",
            f"Save a template with the run's values, or state them in its {CONFIG} if its model "
            "has them under other names",
        )

    def _assume_same_meaning(self) -> None:
        if (library := self._library) is not self._source:
            self._findings.assumed.append(
                f"{self._source.title} and {library.title} mean the same by each key of {CONFIG}. "
                "polyopt has no table of this model's settings for both."
            )

    def target_config(self, template: Config | None) -> dict[str, Any]:
        """Return the config.json from which the library builds the run's model."""
        library = self._library
        if not self._config or (library is self._source and not template):
            return dict(template or self._config)
        if template and not self._knows_both(template):
            self.check(template)
            config = dict(template)
        elif template and not self._is_alike(template):
            config = dict(template)
        else:
            config = self._carried(template)
        if library is not self._source:
            sentences = self._source.assumptions(self._config) + library.assumptions(config)
            self._findings.assumed += dict.fromkeys(sentences)
        return config
