"""Checks for your own tests: that two runs or optimizers agree, and that a rule is sound."""

from polyopt.diff.runs import assert_same_run
from polyopt.testing.equivalence import assert_equivalent
from polyopt.testing.rule_checks import check_rule

__all__ = ["assert_equivalent", "assert_same_run", "check_rule"]
