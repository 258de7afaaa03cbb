# Part of tools/dev: makes the wheel that runs on any x86-64 Linux with glibc 2.28 or newer.

protobuf_source=protobuf_3.21.12.orig.tar.gz
protobuf_sha256=930c2c3b5ecc6c9c12615cf5ad93f1cd6e12d0aba862b572e076259970ac3a53

# Into the current folder. It lies beside the packages that were built from it.
download_protobuf_source() {
  local options package
  update_package_lists
  package=$(apt-get "${options[@]}" download --print-uris libprotobuf-dev | cut -d"'" -f2)
  /usr/lib/apt/apt-helper "${options[@]}" download-file "${package%/*}/$protobuf_source" \
    source.tar.gz "SHA256:$protobuf_sha256"
}

# Every ready-made Protobuf needs a newer C++ runtime than the wheel may ask for.
build_protobuf() {
  local source=${PPC_PROTOBUF_SOURCE:-} work=$prefix/protobuf
  mkdir -p "$work"
  if [ -z "$source" ]; then
    command -v apt-get >/dev/null ||
      fail "Protobuf's source is needed: set PPC_PROTOBUF_SOURCE to the folder of its release 21.12"
    (cd "$work" && LC_ALL=C quietly "download Protobuf's source (or set PPC_PROTOBUF_SOURCE to the folder of its release 21.12)" \
      download_protobuf_source)
    source=$work/source
    mkdir "$source"
    tar --extract --file "$work/source.tar.gz" --directory "$source" --strip-components=1
  fi
  quietly "configure Protobuf" cmake -S "$source" -B "$work/build" -GNinja -DCMAKE_BUILD_TYPE=Release \
    "-DCMAKE_CXX_FLAGS_RELEASE=-O2 -DNDEBUG" -DCMAKE_POSITION_INDEPENDENT_CODE=ON \
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -Dprotobuf_BUILD_TESTS=OFF -Dprotobuf_WITH_ZLIB=OFF
  quietly "build Protobuf" cmake --build "$work/build" --target libprotobuf --parallel "${PPC_JOBS:-$(nproc)}"
  mv "$work/build/libprotobuf.a" "$prefix/lib"
  rm -rf "$work"
}

# Of the libraries that go into the wheel. conda keeps them only with its downloads.
keep_licences() {
  python - "$prefix" libprotobuf libz3 fmt cli11 nlohmann_json <<'PYTHON'
import json, pathlib, shutil, sys
prefix = pathlib.Path(sys.argv[1])
for name in sys.argv[2:]:
    record = json.loads(next(prefix.glob(f"conda-meta/{name}-[0-9]*.json")).read_text())
    shutil.copytree(f"{record['extracted_package_dir']}/info/licenses", prefix / "licences" / name)
PYTHON
}

install_wheel_environment() {
  [ ! -f "$prefix/.complete" ] || return 0
  local tool
  tool=$(find_conda) || fail "the wheel is built with conda-forge's compiler; install micromamba, mamba or conda"
  say "installing the wheel's compiler and libraries into $prefix (about 1 GB, once)"
  rm -rf "$prefix"
  quietly "install tools/dev.d/wheel.yml with $tool" \
    "$tool" env create --yes --prefix "$prefix" --file "$root/tools/dev.d/wheel.yml"
  keep_licences
  build_protobuf
  touch "$prefix/.complete"
}

# Leaves it in the given folder.
make_wheel() {
  [ "$(uname -m)" = x86_64 ] || fail "the wheel is for x86-64; on $(uname -m), use 'pip install .' (docs/install.md)"
  prefix=$cache/wheel-$(digest "$root/tools/dev.d/wheel.yml")
  export PATH=$prefix/bin:$PATH CC=$prefix/bin/gcc CXX=$prefix/bin/g++
  unset CMAKE_ARGS PYTHONPATH CFLAGS CXXFLAGS LDFLAGS
  share_compiler_cache
  with_install_lock install_wheel_environment

  local z3=$prefix/lib/python3.12/site-packages/z3/lib name settings=()
  # Without the root path, CMake would prefer the Protobuf of any environment that is on the PATH.
  for name in PPC_PORTABLE=ON PPC_EXECUTOR=OFF "CMAKE_PREFIX_PATH=$prefix" "PPC_LICENCES=$prefix/licences" \
    "CMAKE_FIND_ROOT_PATH=$prefix" CMAKE_FIND_ROOT_PATH_MODE_PACKAGE=ONLY \
    "Protobuf_LIBRARY=$prefix/lib/libprotobuf.a" "PPC_Z3_LIBRARY=$z3/libz3.so"; do
    settings+=("--config-settings=cmake.define.$name")
  done
  rm -rf "$build/unrepaired"
  say "building the wheel (about 8 minutes of one core, the first time)"
  CMAKE_BUILD_PARALLEL_LEVEL=${PPC_JOBS:-$(nproc)} python -m pip wheel --no-deps --no-build-isolation \
    --wheel-dir "$build/unrepaired" "${settings[@]}" "-Cbuild-dir=$build" -Cwheel.py-api=py3 "$root"
  # It copies Z3 and fmt in, and refuses a wheel that needs anything which such a system may lack.
  quietly "make the wheel self-contained" \
    auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir "$1" "$build"/unrepaired/*.whl
  say "wrote $(ls -t "$1"/*-manylinux_2_28_x86_64.whl | head -n 1)"
}
