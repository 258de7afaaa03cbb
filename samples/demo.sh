#!/usr/bin/env bash
# Catches a faulty model, then compiles, verifies and trains a small GPT on two processes.
set -euo pipefail

if [ $# -lt 1 ] || [ $# -gt 2 ]; then
  echo "usage: samples/demo.sh BIN_DIR [TEXT_FILE]" >&2
  exit 2
fi
bin=$1
samples=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [ $# -eq 2 ]; then
  texts=("$2")
  subject=$2
else
  mapfile -t texts < <(find "$samples/../README.md" "$samples/../docs" -name '*.md' | sort)
  subject="the project's documentation"
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

heading() { printf '\n== %s\n' "$*"; }

heading "A model that would crash in mid-run is refused before launch"
status=0
"$bin/ppc" compile "$samples/failures/short-last-batch.txtpb" -o "$work/faulty.pb" 2>&1 || status=$?
if [ $status -ne 1 ]; then
  echo "samples/demo.sh: ppc should have found that fault, but its exit status was $status" >&2
  exit 1
fi

heading "The GPT compiles, and its plan is proved"
"$bin/ppc" compile "$samples/gpt/gpt.txtpb" -o "$work/gpt.pb"
"$bin/ppc" verify "$work/gpt.pb" --world-size 2

heading "Two processes train it on $subject"
"$bin/ppc-gpt" --nproc 2 --device "${PPC_DEMO_DEVICE:-cpu}" --steps "${PPC_DEMO_STEPS:-300}" \
  -- "$work/gpt.pb" "${texts[@]}"
