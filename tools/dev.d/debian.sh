# Part of tools/dev: takes libraries from the system's apt sources into the cache, without root.

debian_packages=(libprotobuf-dev protobuf-compiler libz3-dev libfmt-dev libcli11-dev doctest-dev
  nlohmann-json3-dev)

# Keeps package lists in the current folder, which needs no root. Sets $options for apt to use them.
update_package_lists() {
  options=(-o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
  mkdir -p lists/partial
  # A source that is down matters only if a download then fails.
  apt-get "${options[@]}" update || true
}

# Downloads packages into the current folder, with the shared libraries of our dependencies, whose
# names change with the release.
download_debian_packages() {
  local options runtimes
  update_package_lists
  mapfile -t runtimes < <(apt-cache "${options[@]}" depends "$@" |
    awk '$1 == "Depends:" && $2 ~ /^lib(proto|z3|fmt)/ { print $2 }' | sort -u)
  apt-get "${options[@]}" download "$@" "${runtimes[@]}"
}

# unpack_debian_packages FOLDER PACKAGE...
unpack_debian_packages() {
  local folder=$1 work=$cache/debian-download package
  shift
  rm -rf "$work"
  mkdir -p "$work" "$folder"
  (cd "$work" && LC_ALL=C quietly "download $*" download_debian_packages "$@")
  for package in "$work"/*.deb; do dpkg -x "$package" "$folder"; done
  rm -rf "$work"
}

# LibTorch ships ProcessGroupGloo.hpp without the Gloo headers that it includes, and conda-forge
# has none. Debian's will do: nothing is linked from that package. Sets $gloo.
install_gloo_headers() {
  gloo=$cache/gloo-headers
  [ ! -d "$gloo" ] || return 0
  local source=${PPC_GLOO_INCLUDE_DIR:-/usr/include} work=$cache/gloo-unpacked
  rm -rf "$work"
  if [ ! -d "$source/gloo" ]; then
    [ -z "${PPC_GLOO_INCLUDE_DIR:-}" ] || fail "PPC_GLOO_INCLUDE_DIR is $source, which holds no folder gloo/"
    command -v apt-get >/dev/null || fail "the Gloo headers are needed: set PPC_GLOO_INCLUDE_DIR to the folder that holds gloo/ (docs/building.md)"
    say "fetching the Gloo headers"
    unpack_debian_packages "$work" libgloo-dev
    source=$work/usr/include
  fi
  mkdir -p "$work/headers"
  cp -r "$source/gloo" "$work/headers"
  mv "$work/headers" "$gloo"
  rm -rf "$work"
}

# protoc's libraries are not where the loader looks. The script works wherever the tree is moved.
wrap_protoc() {
  mkdir -p "$1/usr/libexec"
  mv "$1/usr/bin/protoc" "$1/usr/libexec/protoc"
  cat >"$1/usr/bin/protoc" <<'SCRIPT'
#!/bin/sh
usr=$(dirname "$0")/..
LD_LIBRARY_PATH=$usr/lib/$(uname -m)-linux-gnu exec "$usr/libexec/protoc" "$@"
SCRIPT
  chmod +x "$1/usr/bin/protoc"
}

# Sets $debian to a tree whose usr/ holds every C++ dependency but LibTorch, CUDA and NCCL.
install_debian_libraries() {
  debian=$cache/debian-$({ cat /etc/os-release; echo "${debian_packages[@]}"; } | digest)
  [ ! -f "$debian/.complete" ] || return 0
  command -v apt-get >/dev/null || fail "this takes Protobuf, Z3 and fmt from apt, which is missing; install micromamba, or use plain CMake (docs/building.md)"
  install_gloo_headers
  say "fetching Protobuf, Z3, fmt and the header libraries into $debian"
  rm -rf "$debian"
  unpack_debian_packages "$debian" "${debian_packages[@]}"
  cp -r "$gloo/gloo" "$debian/usr/include"
  wrap_protoc "$debian"
  touch "$debian/.complete"
}
