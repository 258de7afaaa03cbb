# Part of tools/dev: builds the libFuzzer targets under ASan and UBSan, and runs them.
# It uses Debian's Protobuf, whose headers, unlike Abseil's, suit a library built without ASan.

enter_fuzz_environment() {
  local compiler=${PPC_CLANG:-clang++-19}
  command -v "$compiler" >/dev/null || fail "fuzzing needs Clang 16 or newer: install clang-19 and libclang-rt-19-dev, or set PPC_CLANG"
  with_install_lock install_debian_libraries
  export PATH=$debian/usr/bin:$PATH
  cmake_arguments=("-DCMAKE_PREFIX_PATH=$debian/usr" "-DCMAKE_CXX_COMPILER=$compiler" -DPPC_EXECUTOR=OFF -DPPC_WERROR=OFF
    -DPPC_FUZZ=ON -DPPC_SANITIZE=address,undefined "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -gline-tables-only -DNDEBUG")
}

seed_corpus() {
  local corpus=$2
  case $1 in
    expression)
      printf '%s' 'rank == 0 ? n : n[0]' >"$corpus/select"
      printf '%s' '!(ceil_div(s, -2) % max(b, 9223372036854775807) <= 3 * b - 1 && s / b || 0)' >"$corpus/operators"
      ;;
    schedule) cp "$root"/samples/schedules/*.csv "$corpus" ;;
    plan) cp "$root"/tests/fixtures/v1/plan.* "$corpus" ;;
    model) cp "$root"/tests/fixtures/v1/model.* "$root"/samples/failures/*.txtpb "$corpus" ;;
  esac
}

# fuzz SECONDS [TARGET...]. Corpora and any failing input stay in the build folder.
fuzz() {
  local seconds=${1:-600} targets=("${@:2}") target
  [ ${#targets[@]} -gt 0 ] || targets=(expression schedule plan model)
  build_targets "${targets[@]/#/fuzz_}"
  for target in "${targets[@]}"; do
    mkdir -p "$build/corpus/$target"
    seed_corpus "$target" "$build/corpus/$target"
    say "fuzzing $target for $seconds s"
    "$build/bin/fuzz_$target" -max_total_time="$seconds" -timeout=30 -print_final_stats=1 \
      -artifact_prefix="$build/$target-" "$build/corpus/$target"
  done
}
