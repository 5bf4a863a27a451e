site_name: natpn-head
site_description: Uncertainty and out-of-distribution detection for pretrained models
docs_dir: ../docs
site_dir: ../build/site
strict: true
# So that the site can be read from its folder, without a server.
use_directory_urls: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            extensions: [doctest_fences.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options:
              # Some docstrings describe several arguments on one line.
              warn_unknown_params: false
              warn_missing_types: false

nav:
  - Start:
      - About, and installing: index.md
      - Tutorial: tutorial.md
      - faq.md
  - Fit a head:
      - Starting from names: names.md
      - backbones.md
      - Keeping a classifier: classifiers.md
      - A model's own answers: answers.md
      - Numbers, grades and several labels: targets.md
      - directions.md
      - Anomalies: anomalies.md
      - training.md
  - Use it:
      - predictions.md
      - evaluation.md
      - production.md
      - review.md
      - review-page.md
  - Deploy it:
      - cli.md
      - format.md
      - serving.md
      - speed.md
      - early-exit.md
      - onnx.md
      - ray.md
  - How it works:
      - method.md
      - benchmarks.md
      - answers-benchmark.md
      - measurements.md
  - Reference:
      - api.md
      - inputs.md
      - limits.md
      - glossary.md
      - upgrading.md
      - code.md
