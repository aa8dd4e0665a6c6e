site_name: safeloader
site_description: A drop-in PyTorch DataLoader that names the sample, file, transform or layer at fault
site_dir: build/site
use_directory_urls: false  # The built site then can also be read as plain files, though without its search.
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Start: index.md
  - Data:
      - bad-sample.md
      - schemas.md
      - recipes.md
      - show.md
      - scan.md
  - Model:
      - steps.md
      - guard.md
      - labels.md
  - Training:
      - training.md
      - resume.md
      - profile.md
      - trainers.md
  - Reference:
      - reference/api.md
      - reference/checks.md
      - reference/process.md
      - reference/formats.md
      - reference/replays.md
      - reference/schemas.md
      - reference/kinds.md
      - reference/show.md
      - reference/scan.md
      - reference/steps.md
      - reference/guard.md
      - reference/silent.md
      - reference/labels.md
      - reference/training.md
      - reference/resume.md
      - reference/profile.md
      - reference/trainers.md
  - Project:
      - performance.md
      - reference/costs.md
      - architecture.md

# Under --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site fetches nothing from other hosts.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css:
  - site.css

markdown_extensions:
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
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
