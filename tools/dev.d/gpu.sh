# Part of tools/dev: builds against a GPU machine's own PyTorch, with no network if need be.

bundle=${PPC_BUNDLE:-$root/build-bundle/ppc-bundle.tar.gz}
max_bundle_bytes=50000000

# Installs the packages of requirements.txt with these names into a folder.
install_wheels() {
  local folder=$1 requirements
  shift
  mapfile -t requirements < <(IFS='|' && grep -E "^($*)[=>]" "$root/tools/dev.d/requirements.txt")
  quietly "install $*" "$python" -m pip install --no-compile --target "$folder" "${requirements[@]}"
}

# A GPU machine is taken to have only a C++ compiler, and Python with PyTorch.
assemble_bundle() {
  local tree=$1 wheels=$1/wheels
  cp -a "$debian/usr" "$tree"
  find "$tree/usr" -name '*.a' -delete
  install_wheels "$tree/python" pytest
  install_wheels "$wheels" cmake ninja
  cp "$wheels"/cmake/data/bin/{cmake,ctest} "$wheels/bin/ninja" "$tree/usr/bin"
  cp -r "$wheels"/cmake/data/share/cmake-* "$tree/usr/share"
  rm -r "$tree"/usr/share/cmake-*/Help
  mkdir "$tree/licenses"
  cp -r "$wheels"/*.dist-info "$tree/licenses"
  rm -r "$wheels"
  (source /etc/os-release && echo "$PRETTY_NAME on $(uname -m)") >"$tree/origin"
}

make_bundle() {
  install_debian_libraries
  local tree=$cache/bundle-tree bytes
  rm -rf "$tree"
  mkdir -p "$tree" "$(dirname "$bundle")"
  say "packing the bundle"
  assemble_bundle "$tree"
  tar --create --gzip --owner=0 --group=0 --file "$bundle.partial" --directory "$tree" .
  rm -rf "$tree"
  bytes=$(wc -c <"$bundle.partial")
  [ "$bytes" -lt "$max_bundle_bytes" ] || fail "$bundle.partial has $bytes bytes, over the limit of $max_bundle_bytes"
  mv "$bundle.partial" "$bundle"
  say "wrote $bundle ($((bytes / 1000000)) MB)"
}

# Sets $prefix.
unpack_bundle() {
  if [ ! -f "$bundle" ]; then
    [ -z "${PPC_BUNDLE:-}" ] || fail "PPC_BUNDLE is $bundle, which does not exist"
    say "there is no $bundle yet; on an offline machine, bring one from 'tools/dev bundle'"
    make_bundle
  fi
  prefix=$cache/bundle-$(digest "$bundle")
  [ ! -f "$prefix/.complete" ] || return 0
  rm -rf "$prefix"
  mkdir -p "$prefix"
  quietly "unpack $bundle" tar --extract --gzip --file "$bundle" --directory "$prefix"
  "$prefix/usr/bin/protoc" --version >/dev/null ||
    fail "$bundle does not run here; it is from $(cat "$prefix/origin" 2>/dev/null || echo elsewhere). Run 'tools/dev bundle' on a system like this one"
  touch "$prefix/.complete"
}

# Prints the interpreter's path. The argument is how many GPUs it must see.
check_pytorch() {
  "$python" - "$1" <<'PYTHON'
import sys

def fail(message):
    print(f"tools/dev: {message}", file=sys.stderr)
    sys.exit(2)

remedy = "install a CUDA build of PyTorch 2.11 or newer, or set PPC_PYTHON to a Python with one"
try:
    import torch
except ImportError:
    fail(f"{sys.executable} has no PyTorch; {remedy}")
if torch.version.cuda is None or tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
    fail(f"{sys.executable} has PyTorch {torch.__version__}, CUDA {torch.version.cuda}; {remedy}")
count = torch.cuda.device_count()
if count < int(sys.argv[1]):
    fail("PyTorch sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --without-gpu")
print(f"== PyTorch {torch.__version__}, CUDA {torch.version.cuda}, {count} GPUs", file=sys.stderr)
print(sys.executable)
PYTHON
}

# The argument is how many GPUs there must be.
enter_gpu_environment() {
  require_system_tools
  local interpreter
  interpreter=$(check_pytorch "$1")
  with_install_lock unpack_bundle
  share_compiler_cache
  export PATH=$prefix/usr/bin:$PATH PYTHONPATH=$prefix/python${PYTHONPATH:+:$PYTHONPATH}
  cmake_arguments=("-DCMAKE_PREFIX_PATH=$prefix/usr" "-DPPC_GLOO_INCLUDE_DIR=$prefix/usr/include"
    "-DPython3_EXECUTABLE=$interpreter" "${system_build[@]}")
}

# The build is optimised like any other, or the benchmark would be unfair to ppc.
test_gpu() {
  local checks=$root/tests/gpu/checks.py gpus=1 argument
  for argument; do
    case $argument in
      --without-gpu) gpus=0 ;;
      -h | --help) exec "$python" "$checks" --help ;;
    esac
  done
  enter_gpu_environment $gpus
  configure
  exec "$python" "$checks" --build "$build" --cores "${PPC_JOBS:-$(nproc)}" "$@"
}
