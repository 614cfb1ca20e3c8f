"""Refuse the sums that would be partial where an optimizer holds only a part of the model."""

from typing import NamedTuple

from polyopt.compiler.traits import has_elementwise_init, traits
from polyopt.model.arrays import Spec, is_half
from polyopt.model.precision import Precision
from polyopt.rule import Rule
from polyopt.runtime.stepper import Stepper

_MATRIX = Spec((3, 5), "float32")


class ModelPart(NamedTuple):
    """How a sharding engine divides the model. The texts become parts of a message.

    Args:
        cause: A clause such as "a pipeline gives each stage only some of the parameters".
        whole_tensors: False for slices and for ranges of the flattened elements.
        clipping_remedy: A sentence that names the engine's own way to clip.
        remedy: A sentence for a rule that is refused.
    """

    cause: str
    whole_tensors: bool
    clipping_remedy: str
    remedy: str = "Use a rule such as AdamW, which updates each element by itself."

    def check_norms(self, stepper: Stepper) -> None:
        """Raise if a step takes a norm over the model, since that would be this part's alone."""
        if stepper.max_grad_norm is not None:
            raise RuntimeError(
                f"max_grad_norm needs the whole gradient of the model, but {self.cause}. "
                f"{self.clipping_remedy} Nothing was updated."
            )
        if stepper.track_update_norm:
            raise RuntimeError(
                f"track_update_norm needs all the weights of the model, but {self.cause}. Turn it "
                "off. Nothing was updated."
            )

    def check_rule(self, rule: Rule, name: str) -> None:
        """Raise if a rule needs more than this part. `name` is that of one of its parameters."""
        whole = f"needs the whole of parameter {name!r}"
        if rule.init_shared():
            need = "sums over all parameters of the model"
            need += "" if self.whole_tensors else f", and so {whole}"
        elif not (self.whole_tensors or ignores_shapes(rule)):
            need = whole
        else:
            return
        raise RuntimeError(
            f"{rule.name} {need}, but {self.cause}. {self.remedy} Nothing was updated."
        )


def ignores_shapes(rule: Rule) -> bool:
    """Whether a rule can step a flat buffer of pieces as if it were one parameter."""
    found = traits(rule, _MATRIX)  # A rule such as SOAP treats a vector more simply.
    return found.elementwise and not found.reads_rank and has_elementwise_init(rule, 2)


def needs_pieces(rule: Rule, precision: Precision, dtype: str) -> bool:
    """Whether stepping a buffer as one parameter would differ from stepping its parameters."""
    rounds = precision.is_compact or (precision.is_random and is_half(dtype))
    return rounds or bool(rule.init_shared()) or not ignores_shapes(rule)
