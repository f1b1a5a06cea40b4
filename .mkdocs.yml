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
  - How to:
      - priors.md
      - sign-constraints.md
      - choosing-the-scale.md
      - likelihoods.md
      - ratings-and-survival.md
      - own-likelihood.md
      - formulas.md
      - categories.md
      - mixed-models.md
      - intervals.md
      - effects.md
      - separation.md
      - streaming.md
      - large-data.md
      - saving.md
      - conjugate.md
      - peer-grading.md
  - Reference:
      - api.md
      - limits.md
      - accuracy.md
      - performance.md
      - mathematics.md
      - changelog.md
      - contributing.md
      - internals.md
