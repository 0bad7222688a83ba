# From the repository's root: conda env create -f environment.yml
# The dependencies are in pyproject.toml.
name: cfimg
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - -e .[dev]
