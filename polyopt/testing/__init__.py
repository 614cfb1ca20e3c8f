"""Checks that two optimizers, or a rule's engines, agree."""
