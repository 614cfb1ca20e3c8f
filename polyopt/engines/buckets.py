"""Divide tensors into buckets, so that a step's temporary memory does not grow with the model."""

BUCKET_BYTES = 256 * 2**20
