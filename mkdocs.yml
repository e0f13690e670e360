site_name: dali_adapt
site_description: A fast PyTorch loader for HDF5 files, SQL databases, tables and video
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
extra_css: [site.css]
use_directory_urls: false  # so that the pages also open without a server
not_in_nav: |
  examples/*
  licence.md

theme:
  name: material
  font: false  # so that the site asks no other host for anything
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - migrating.md
      - performance.md
  - Recipes:
      - recipes.md
      - recipes-training.md
      - recipes-frameworks.md
  - Your data:
      - sources.md
      - hdf5.md
      - weather.md
      - cells.md
      - volumes.md
      - episodes.md
      - video.md
      - sql.md
      - tables.md
      - parquet.md
      - remote.md
  - Training:
      - loader.md
      - transforms.md
      - images.md
      - own-code.md
      - dali.md
      - shuffling.md
      - caching.md
      - distributed.md
      - frameworks.md
  - Speed and checks:
      - measuring.md
      - command.md
      - kernels.md
      - gpu.md
  - Reference:
      - api.md
      - limits.md
      - glossary.md
      - architecture.md
      - contributing.md
