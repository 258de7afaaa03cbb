# Part of tools/dev: installs the dependencies and puts them on the path.
# enter_environment sets $prefix and $cmake_arguments.

# Runs a command while no other checkout installs into the cache.
with_install_lock() {
  mkdir -p "$cache"
  exec 9>"$cache/install.lock"
  flock 9
  "$@"
  exec 9>&-
}

# Folders in the cache are named after what pins them, so checkouts share them and a changed pin
# gets a new one.
digest() { cat "$@" | sha256sum | cut -c1-12; }

# Runs a command, and shows its output only if it fails.
quietly() {
  local what=$1 log=$cache/install.log
  shift
  "$@" >"$log" 2>&1 && return
  tail -n 20 "$log" >&2
  fail "could not $what; the output is in $log"
}

find_conda() {
  local tool
  for tool in "${MAMBA_EXE:-micromamba}" mamba "${CONDA_EXE:-conda}"; do
    command -v "$tool" && return
  done
  return 1
}

install_conda_environment() {
  prefix=$cache/conda-$(digest "$root/environment.yml")
  [ ! -f "$prefix/.complete" ] || return 0
  local tool
  tool=$(find_conda) || fail "the conda route needs micromamba, mamba or conda; install one, or set PPC_ROUTE=pypi"
  say "installing the dependencies into $prefix (about 4 GB, once)"
  rm -rf "$prefix"
  quietly "install environment.yml with $tool" \
    "$tool" env create --yes --prefix "$prefix" --file "$root/environment.yml"
  touch "$prefix/.complete"
}

enter_conda_route() {
  with_install_lock install_conda_environment
  with_install_lock install_gloo_headers
  export PATH=$prefix/bin:$PATH
  export CONDA_PREFIX=$prefix CC=$prefix/bin/gcc CXX=$prefix/bin/g++
  cmake_arguments=("-DCMAKE_PREFIX_PATH=$prefix" "-DPPC_GLOO_INCLUDE_DIR=$gloo" -DCMAKE_LINKER_TYPE=MOLD)
}

# NCCL is the point of these builds. Their compiler is not pinned, so its warnings stop nothing.
system_build=(-DPPC_NCCL=ON -DPPC_WERROR=OFF)

require_system_tools() {
  command -v "${CXX:-g++}" >/dev/null || fail "there is no C++ compiler; install g++ 12 or newer, or set CXX"
  command -v "$python" >/dev/null || fail "there is no $python; install Python 3.11 or newer, or set PPC_PYTHON"
  export CXX=${CXX:-g++}
}

install_pypi_environment() {
  prefix=$cache/pypi-$(digest "$root/tools/dev.d/requirements.txt")
  [ ! -f "$prefix/.complete" ] || return 0
  say "installing PyTorch's CUDA build and the tools into $prefix (about 5 GB, once)"
  rm -rf "$prefix"
  quietly "make a virtual environment (on Debian, install python3-venv)" "$python" -m venv "$prefix"
  quietly "install tools/dev.d/requirements.txt" \
    "$prefix/bin/python" -m pip install --requirement "$root/tools/dev.d/requirements.txt"
  touch "$prefix/.complete"
}

enter_pypi_route() {
  require_system_tools
  with_install_lock install_debian_libraries
  with_install_lock install_pypi_environment
  export PATH=$prefix/bin:$debian/usr/bin:$PATH VIRTUAL_ENV=$prefix
  cmake_arguments=("-DCMAKE_PREFIX_PATH=$debian/usr" "-DPPC_GLOO_INCLUDE_DIR=$debian/usr/include"
    "-DPython3_EXECUTABLE=$prefix/bin/python" "${system_build[@]}")
}

# Whether the machine whose files lie under $1 has an NVIDIA GPU, with a driver or without.
has_gpu() {
  local device
  for device in "$1"/dev/nvidia[0-9]* "$1/usr/lib/wsl/lib/libcuda.so.1"; do
    [ ! -e "$device" ] || return 0
  done
  for device in "$1"/sys/bus/pci/devices/*; do
    grep -qs '^0x10de' "$device/vendor" && grep -qs '^0x03' "$device/class" && return 0
  done
  return 1
}

# The conda route's PyTorch has no CUDA. The argument is as for has_gpu.
default_route() {
  if ! has_gpu "$1" && find_conda >/dev/null; then echo conda; else echo pypi; fi
}

# Between checkouts and build folders.
share_compiler_cache() {
  export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}

enter_environment() {
  local route=${PPC_ROUTE:-$(default_route "")}
  case $route in
    conda) enter_conda_route ;;
    pypi) enter_pypi_route ;;
    *) fail "PPC_ROUTE is '$route'; it must be conda or pypi" ;;
  esac
  export PATH=$build/bin:$PATH PYTHONPATH=$build/python${PYTHONPATH:+:$PYTHONPATH}
  # So that pip finds the libraries too. It builds for the PyTorch of the Python that runs it.
  CMAKE_ARGS=$(printf '%s\n' "${cmake_arguments[@]}" | grep -vE '^-D(Python3_EXECUTABLE|PPC_NCCL)=' | paste -sd' ')
  export CMAKE_ARGS
  share_compiler_cache
}
