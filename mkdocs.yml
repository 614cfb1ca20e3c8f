site_name: polyopt
site_dir: build/site
use_directory_urls: false
strict: true
theme: readthedocs
extra_css: [site.css]
validation:
  omitted_files: warn
  links:
    not_found: warn
    anchors: warn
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
  - Tutorials: [tutorial-train.md, tutorial-move.md, tutorial-compare.md]
  - Training:
      - choosing.md
      - algorithms.md
      - using-trainers.md
      - muon.md
      - memory.md
      - clipping.md
      - distributed.md
      - accelerators.md
      - writing-a-rule.md
  - Frameworks:
      - pytorch.md
      - paddle.md
      - paddle-distributed.md
      - mindspore.md
      - mindspore-distributed.md
      - jax.md
      - onnx.md
  - Moving a run: [migration.md, trainers.md, sharded-checkpoints.md, moving-a-run.md, schedules.md, file-formats.md]
  - Comparing runs: [records.md, equivalence.md, same-name.md]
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
  - Background: [performance.md, support.md, engines.md, checkpoint-format.md, architecture.md, adapters.md]
