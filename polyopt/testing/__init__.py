"""Checks for your own tests: that two optimizers agree, and that a rule keeps the contract."""

from polyopt.testing.equivalence import assert_equivalent
from polyopt.testing.rule_checks import check_rule

__all__ = ["assert_equivalent", "check_rule"]
