site_name: adaspider_jax
site_description: AdaSpider and its variance-reduced relatives for JAX and Optax

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Getting started: index.md
  - Guide:
      - Choosing a method: choosing.md
      - Statuses: status.md
      - Data: data.md
      - Sparse data: sparse.md
      - Sample weights: weights.md
      - Non-smooth terms: prox.md
      - Fitting a likelihood: likelihood.md
      - Under jit, vmap and grad: solve.md
      - Flax and Equinox: models.md
      - Recipes: recipes.md
  - Large problems:
      - Checkpoints: checkpoints.md
      - Data beyond memory: large-data.md
      - Devices and hosts: devices.md
  - Methods:
      - Algorithms: algorithms.md
      - The default optimizer: autospider.md
  - Benchmarks:
      - Accuracy: accuracy.md
      - Speed: speed.md
      - The paper's experiments: paper.md
  - API reference: api.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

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
          paths: [.]
          options:
            docstring_section_style: list
            heading_level: 3
            members_order: source
            show_root_full_path: false
            show_root_heading: true
            show_source: false
