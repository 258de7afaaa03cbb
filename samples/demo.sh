#!/usr/bin/env bash
# The two parts of `tools/dev demo`. `check` needs only the ppc command, so it runs before the
# executor is built.
set -euo pipefail

usage() {
  echo "usage: samples/demo.sh check BIN_DIR | train BIN_DIR [TEXT_FILE]" >&2
  exit 2
}

heading() { printf '\n== %s\n' "$*"; }

# Shows a ppc command and runs it from the checkout's root. Leaves its exit status in $status.
show() {
  printf '$ ppc %s\n' "$*"
  status=0
  (cd "$root" && "$bin/ppc" "$@" 2>&1) || status=$?
}

require_fault() {
  [ "$status" -ne 1 ] || return 0
  echo "samples/demo.sh: ppc should have found that fault, but its exit status was $status" >&2
  exit 1
}

check() {
  heading "An unmodified script for two GPUs has a fault, which a dry run finds on the CPU"
  unset CUDA_VISIBLE_DEVICES # It would hide the pretended GPUs too.
  show dry-run --device h100 -- torchrun --nproc-per-node 2 samples/dry-run/mask_dtype.py
  if [ "$status" -eq 2 ]; then
    printf '\n%s\n' "A dry run cannot work here, for the reason above; docs/dry-run.md says what it needs."
    echo "The rest of ppc does not depend on it, so the demo goes on."
  else
    require_fault
  fi

  heading "A model that would crash in mid-run is refused before launch"
  show compile samples/failures/short-last-batch.txtpb
  require_fault
}

train() {
  local texts=("$@") subject=${1:-"the project's documentation"}
  [ $# -eq 1 ] || mapfile -t texts < <(find "$root/README.md" "$root/docs" -name '*.md' | sort)
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT

  heading "A small GPT compiles, and its plan is proved"
  "$bin/ppc" compile "$root/samples/gpt/gpt.txtpb" -o "$work/gpt.pb"
  "$bin/ppc" verify "$work/gpt.pb" --world-size 2

  heading "Two processes train it on $subject"
  "$bin/ppc-gpt" --nproc 2 --device "${PPC_DEMO_DEVICE:-cpu}" --steps "${PPC_DEMO_STEPS:-300}" \
    -- "$work/gpt.pb" "${texts[@]}"
}

[ $# -ge 2 ] || usage
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=$(cd "$2" && pwd)
case $1:$# in
  check:2) check ;;
  train:2 | train:3) train "${@:3}" ;;
  *) usage ;;
esac
