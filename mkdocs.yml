site_name: mapreg
site_description: Regression with any likelihood and any prior, for scikit-learn
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
              warnings: false
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Start:
      - tutorial.md
      - migration.md
  - Priors and intervals:
      - likelihoods.md
      - own-likelihood.md
      - priors.md
      - categories.md
      - sign-constraints.md
      - intervals.md
      - separation.md
      - choosing-the-scale.md
  - Data:
      - streaming.md
      - large-data.md
      - saving.md
  - Other models:
      - conjugate.md
      - peer-grading.md
  - Evidence:
      - accuracy.md
      - performance.md
      - mathematics.md
  - api.md
  - contributing.md
