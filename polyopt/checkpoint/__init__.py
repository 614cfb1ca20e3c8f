"""A framework-neutral training run, its file, and fitting it to a model's names and layouts."""
