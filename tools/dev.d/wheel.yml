# What `tools/dev wheel` builds with. The sysroot sets the oldest glibc that the wheel runs on.
name: ppc-wheel
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=15.3
  - sysroot_linux-64=2.28
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - fmt=12.1.0
  - cli11=2.7.2
  - nlohmann_json=3.12.0
  # For its compiler and headers. The library is built from the source of the same version.
  - libprotobuf=3.21.12
  # For its headers and licence.
  - libz3=5.1.0
  - python=3.12
  - scikit-build-core=1.1.1
  - auditwheel=6.6
  - patchelf=0.19
  - pip
  - pip:
      # Its makers' build, which needs no newer system than the wheel does.
      - z3-solver==5.1.0.0
