site_name: segloader
strict: true
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            filters: ["!^_", "!^on_", "!^(get_config|from_config|call|build|result)$", "!^(compute_|update_state|reset_state)"]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false, returns_multiple_items: false}
nav:
  - Start: [index.md, install.md, tutorial.md]
  - Your data: [lists.md, datasets.md, files.md, dicom.md, dicom-labels.md, names.md, preprocessing.md, cache.md]
  - Data of any size: [large-data.md, remote.md]
  - Train and predict: [train.md, models.md, prediction.md, scores.md]
  - Your own training:
      [specs.md, loaders.md, augmentation.md, harder-data.md, cascade.md, training.md, distributed.md]
  - Other frameworks: [pytorch.md, jax.md, nnunet.md, ops.md]
  - Speed: [profiling.md, timing.md, performance.md]
  - Reference: [reference.md, architecture.md]
