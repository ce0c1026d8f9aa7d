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
nav:
  - Start:
      - Install and run: index.md
      - From an idea to a paper's table: researchers.md
      - From an export to a private model: hospitals.md
      - How to choose: choosing.md
      - The leaderboard: leaderboard.md
  - Use:
      - The protocol: protocol.md
      - Data: data.md
      - Models: models.md
      - Algorithms: algorithms.md
      - Edge servers and gossip: topologies.md
      - Privacy: privacy.md
      - Runs and measurements: runs.md
      - Sweeps and pictures: sweeps.md
  - Extend:
      - Stepping and extending: extending.md
      - A run as a JAX function: scan.md
  - Look up:
      - Settings: config.md
      - Reference: reference.md
      - Performance: performance.md
      - Results: results.md
      - Changelog: changelog.md
