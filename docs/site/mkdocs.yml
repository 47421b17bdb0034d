# From the repository's root: mkdocs build -f docs/site/mkdocs.yml (or `serve`). Needs the extra `docs`.
site_name: jaxem
docs_dir: ..
site_dir: ../../build/site
exclude_docs: /site/
use_directory_urls: false  # so that the site also opens from disk
theme: readthedocs

strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

hooks: [pages.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            members_order: source
            docstring_section_style: list
            # One entry under "Args" may describe several arguments.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}

nav:
  - index.md
  - Using jaxem:
      - fitting.md
      - recipes.md
      - frames.md
      - analysis.md
      - distributions.md
      - plots.md
      - files.md
      - migrating.md
  - Models:
      - gaussians.md
      - families.md
      - mixtures.md
      - hmm.md
      - state_space.md
      - variational.md
      - custom.md
      - models.md
  - Going further:
      - algorithms.md
      - derivatives.md
      - scale.md
  - Reference:
      - glossary.md
      - api.md
      - docstrings.md
      - mathematics.md
      - architecture.md
      - benchmarks.md
