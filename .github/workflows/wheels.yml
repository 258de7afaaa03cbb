name: wheels
on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  self-contained:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          generate-run-shell: false
      - name: Allow the namespaces that hide the build from the tests
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: tools/dev wheel
      - run: tools/dev test-install -k self_contained
      - uses: actions/upload-artifact@v4
        with:
          name: self-contained
          path: dist/*.whl

  action:
    needs: self-contained
    runs-on: ubuntu-22.04
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: self-contained
          path: dist
      - uses: ./
        with:
          wheel: dist/*.whl
          compile: samples/models/*.txtpb
      - run: ppc --version

  executor:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", "2.13.0"]
    steps:
      - run: >
          apt-get update && apt-get install --yes --no-install-recommends ca-certificates git g++
          python3-dev python3-venv libprotobuf-dev protobuf-compiler libz3-dev libfmt-dev
          libcli11-dev nlohmann-json3-dev libgloo-dev
      - uses: actions/checkout@v4
      - name: Build
        env:
          TORCH: ${{ matrix.torch }}
        run: |
          python3 -m venv --upgrade-deps /opt/venv
          /opt/venv/bin/pip install --no-cache-dir "torch==$TORCH" numpy
          for name in libprotobuf-dev libz3-dev libfmt-dev libcli11-dev nlohmann-json3-dev; do
            install -D -m 644 "/usr/share/doc/$name/copyright" "/opt/licences/$name/copyright"
          done
          /opt/venv/bin/pip wheel --no-deps --wheel-dir dist "-Cwheel.build-tag=0torch$TORCH" \
            -Ccmake.define.PPC_LICENCES=/opt/licences .
      - name: Train without the build's libraries
        run: |
          apt-get purge --yes 'libprotobuf*' 'libz3*' 'libfmt*'
          /opt/venv/bin/pip install dist/*.whl
          /opt/venv/bin/python tests/install/trainer.py train
      - uses: actions/upload-artifact@v4
        with:
          name: executor-${{ matrix.torch }}
          path: dist/*.whl

  release:
    if: github.ref_type == 'tag'
    needs: [action, executor]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Require the tag to be the version, by which the action finds its wheel
        run: ls "dist/ppc_pipeline-${GITHUB_REF_NAME#v}"-py3-*.whl
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
