site_name: labelshift_torch
theme: {name: readthedocs, highlightjs: false} # nothing is fetched from other sites
strict: true
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}

nav:
  - README.md
  - Tasks: [fine-tune.md, correct.md, saved-outputs.md, judge.md, decide.md, monitor.md, experiment.md]
  - Reference:
      - reference/api.md
      - reference/set-ups.md
      - reference/files.md
      - reference/methods.md
      - reference/limits.md
      - reference/contributing.md
  - Benchmarks:
      - benchmarks/README.md
      - benchmarks/training.md
      - benchmarks/label-shift.md
      - benchmarks/real-shifts.md
      - benchmarks/speed.md

markdown_extensions: [admonition]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false # the source is read, never imported
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            extensions: [scripts/fence_examples.py]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            filters:
              - "!^_"
              # Members by which the package's own layers talk to each other.
              - "!^(after_alignment|data_prior|expect_train|follow_train_mix|has_rows|outlook)$"
              - "!^(recalibrated?|required|restart|serving|source_evidence)$"
