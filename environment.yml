# The development environment that tools/dev installs.
name: ppc
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Compiler and verifier
  - cxx-compiler=2.0.0
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - mold=2.40
  - libprotobuf=7.35.1
  - libz3=5.1.0
  - fmt=12.1.0
  - cli11=2.7.2
  - nlohmann_json=3.12.0
  - doctest=2.5.2
  # Executor. Without the build string the solver may fall back to an old PyTorch.
  - python=3.12
  - pytorch=2.13.0=cpu_mkl*
  # The Python package
  - pybind11=3.0.4
  - scikit-build-core=1.1.1
  - pip
  # Python tests, samples and tools
  - transformers=5.17.0
  - safetensors=0.8.0
  - peft=0.18.1
  - timm=1.0.27
  - numpy=2.5
  - protobuf=7.35.1
  - pytest=9.1
  # Linters
  - clang-format=22.1.0
  - clang-tools=22.1.0
  - clang-22=22.1.0 # clang-tidy needs its built-in headers
  - ruff=0.16.9
  - mypy=1.20.0
