site_name: afl_sim
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}  # they are in the signatures
            show_bases: false
            filters: ["!^_"]
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
nav:
  - Home: index.md
  - Start:
      - Getting started: getting_started.md
      - How to choose: choosing.md
      - The leaderboard: leaderboard.md
      - Coming from other tools: other_tools.md
  - Use:
      - The protocol: protocol.md
      - Data: data.md
      - Tables: tables.md
      - Models: models.md
      - Pretrained models and text: pretrained.md
      - PyTorch and Hugging Face: pytorch.md
      - Algorithms: algorithms.md
      - Optimisation papers: optimisation.md
      - Edge servers and gossip: topologies.md
      - Attacks and defences: attacks.md
      - Privacy: privacy.md
      - Measuring: measuring.md
      - Runs, resume and clusters: runs.md
      - Sweeps and pictures: sweeps.md
  - Extend:
      - Stepping and extending: extending.md
      - A run as a JAX function: scan.md
      - Policies: policies.md
      - Architecture: architecture.md
  - Look up:
      - Settings: config.md
      - Reference: reference.md
      - Performance: performance.md
      - Results: results.md
      - Changelog: changelog.md
