site_name: polyopt
site_dir: build/site
use_directory_urls: false
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  links:
    not_found: info  # Some lead to the source. A test follows every link.
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., adapters]
          options:
            docstring_options: {returns_multiple_items: false, warn_missing_types: false}
            docstring_style: google
            filters: ["!^_"]
            heading_level: 2
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Frameworks: [pytorch.md, paddle.md, mindspore.md, jax.md]
  - Training: [algorithms.md, engines.md, distributed.md, memory.md, schedules.md, accelerators.md, writing-a-rule.md]
  - Moving a run: [moving-a-run.md, trainers.md, sharded-checkpoints.md, migration.md]
  - Comparing runs: [equivalence.md, records.md, same-name.md]
  - API reference:
      - api.md
      - api-rules.md
      - api-pytorch.md
      - api-paddle.md
      - api-mindspore.md
      - api-jax.md
      - api-arrays.md
      - api-schedules.md
      - api-runs.md
      - api-writing.md
  - Reference:
      - support.md
      - performance.md
      - file-formats.md
      - checkpoint-format.md
      - onnx.md
      - architecture.md
      - adapters.md
