# Part of tools/dev: installs the dependencies and puts them on the path.
# enter_environment sets $prefix and $cmake_arguments.

find_conda() {
  local tool
  for tool in "${MAMBA_EXE:-micromamba}" mamba "${CONDA_EXE:-conda}"; do
    command -v "$tool" && return
  done
  return 1
}

# The folder is named after the pins, so checkouts share it and a changed pin gets a new one.
install_conda_environment() {
  prefix=$cache/conda-$(sha256sum <"$root/environment.yml" | cut -c1-12)
  [ ! -f "$prefix/.complete" ] || return 0
  local tool
  tool=$(find_conda) || fail "micromamba, mamba or conda is needed; install one, or use plain CMake (docs/building.md)"
  say "installing the dependencies into $prefix (about 4 GB, once)"
  rm -rf "$prefix"
  if ! "$tool" env create --yes --prefix "$prefix" --file "$root/environment.yml" >"$cache/install.log" 2>&1; then
    tail -n 20 "$cache/install.log" >&2
    fail "$tool could not install environment.yml; its output is in $cache/install.log"
  fi
  touch "$prefix/.complete"
}

# LibTorch ships ProcessGroupGloo.hpp without the Gloo headers that it includes, and conda-forge
# has none. Debian's will do: nothing is linked from that package. Private lists need no root.
install_gloo_headers() {
  gloo=$cache/gloo-headers
  [ ! -d "$gloo" ] || return 0
  if [ -n "${PPC_GLOO_INCLUDE_DIR:-}" ] || [ -d /usr/include/gloo ]; then
    mkdir -p "$gloo"
    cp -r "${PPC_GLOO_INCLUDE_DIR:-/usr/include}/gloo" "$gloo"
    return
  fi
  command -v apt-get >/dev/null || fail "the Gloo headers are needed: set PPC_GLOO_INCLUDE_DIR to the folder that holds gloo/ (docs/building.md)"
  say "fetching the Gloo headers"
  local work
  work=$(mktemp -d "$cache/gloo-XXXXXX")
  mkdir -p "$work/lists/partial" "$work/include"
  local apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update >&2
  (cd "$work" && "${apt[@]}" download libgloo-dev >&2 && dpkg -x libgloo-dev_*.deb unpacked)
  mv "$work/unpacked/usr/include/gloo" "$work/include"
  mv "$work/include" "$gloo"
  rm -rf "$work"
}

enter_environment() {
  mkdir -p "$cache"
  # Two checkouts may start at once.
  exec 9>"$cache/install.lock"
  flock 9
  install_conda_environment
  install_gloo_headers
  exec 9>&-
  export PATH=$build/bin:$prefix/bin:$PATH
  export CONDA_PREFIX=$prefix CC=$prefix/bin/gcc CXX=$prefix/bin/g++
  export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
  cmake_arguments=("-DCMAKE_PREFIX_PATH=$prefix" "-DPPC_GLOO_INCLUDE_DIR=$gloo" -DCMAKE_LINKER_TYPE=MOLD)
}
