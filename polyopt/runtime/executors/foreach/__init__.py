"""The engine for any device: a program as operations of the framework, on many tensors at once.

It reads no tensor's value. For each bucket, and each set of tensors with equal options and counts,
it takes one of three forms:

- An elementwise rule in torch runs in place on lists of the tensors, even if their counts differ.
  AdamW takes 8 operations, where torch's `foreach=True` issues 11.
- With `where`, half precision or master weights, and in other frameworks, tensors are copied into
  flat buffers, which are kept between steps. Each operation of the rule then runs once.
- Under a rule with reductions or products, tensors of one shape are stacked. So is whatever would
  take flat buffers, with `capturable=True`.

A tensor that is larger than a bucket is stepped in pieces if the rule is elementwise, and otherwise
alone and whole. A torch drop-in on float16 computes in float32, and so issues 2.5 to 4 times the
native operations, or more where the counts differ.
"""
