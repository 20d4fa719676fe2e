#!/usr/bin/env bash
# Runs a bundle on a machine with a GPU and no Rust. `cargo xtask bundle` copies it there.
set -uo pipefail

usage() {
    cat <<'TEXT'
Usage: run.sh PART...

  test [FILTER...]      the test suite, and the library's unit tests
  sanitize [FILTER...]  the suite under compute-sanitizer's memcheck, racecheck and initcheck
  conformance           the recorded cases
  install               a new program built from the packaged crates, with only the driver
  examples              the examples that need no input
  pytorch               AdamW's state moving from PyTorch
  bench [PART...]       the benchmark and its peers, as in `bench mlp`; see `bin/compare --help`
  all                   each of those, which is the default

A bundle of the candle adapter has `test`, `sanitize` and `all`, and instead of the others:

  transformer [TASK...] the example; by default its tasks `compare` and `time`
  finetune [OPTION...]  fine-tuning beside PyTorch: losses, speed and memory; see `finetune --help`

A bundle of the tch adapter has `test`, `sanitize`, `examples` and `all`. It needs PyTorch in python3.

It carries on after a part that fails, and then exits with 1.
Logs and results go to the folder in $RESULTS, by default ./results.
TEXT
}

BUNDLE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
TRANSFORMER=$BUNDLE/examples/transformer
TCH_EXAMPLE=$BUNDLE/examples/mixed_precision
if [[ -e $TRANSFORMER ]]; then
    PARTS=(test sanitize transformer finetune) SUITE=$BUNDLE/tests/adapter
elif [[ -e $TCH_EXAMPLE ]]; then
    PARTS=(test sanitize examples) SUITE=$BUNDLE/tests/adapter
else
    PARTS=(test sanitize conformance install examples pytorch bench) SUITE=$BUNDLE/tests/suite
fi
RESULTS=${RESULTS:-results}
export PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1

need() {
    command -v "$1" >/dev/null || { echo "error: $1 is missing: $2"; return 1; }
}

# candle links cuBLAS, cuRAND and NVRTC. They are in a CUDA toolkit, or else among the packages that
# pip installs with PyTorch.
find_candle_libraries() {
    local folder packages
    mapfile -t packages < <(python3 -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null)
    local folders=("${CUDA_HOME:-/usr/local/cuda}"/lib64 /opt/cuda/lib64)
    for folder in "${packages[@]}"; do folders+=("$folder"/*/lib); done
    for folder in "${folders[@]}"; do
        [[ ! -d $folder ]] || export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
    done
}

# tch links the libtorch in PyTorch's package, which finds NVIDIA's libraries by itself. Importing
# the package would take seconds.
find_libtorch() {
    local package
    package=$(python3 -c 'import importlib.util as u; print(u.find_spec("torch").origin)' 2>/dev/null) ||
        { echo "error: python3 lacks PyTorch: install the version that the bundle was built with"; exit 1; }
    export LD_LIBRARY_PATH=${package%/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

# Reads a test program's output. One that ran nothing has checked nothing, so that fails.
ran_tests() {
    grep -qE '^test result: ok\. [1-9]' "$1" || { echo "error: no test passed in full"; return 1; }
}

# cudarc loads `libnccl.so`, and pip's package has only `libnccl.so.2`. The tests have one rank.
find_nccl() {
    local folder
    export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-lo}
    folder=$(python3 -c 'import nvidia.nccl as n; print(n.__path__[0])' 2>/dev/null) || return 0
    ln -s "$folder/lib/libnccl.so.2" "$SCRATCH/libnccl.so"
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$SCRATCH
}

part_test() {
    local program status=0
    find_nccl
    for program in "$BUNDLE"/tests/*; do
        "$program" --quiet "$@" 2>&1 | tee -a "$SCRATCH/tests" || status=1
    done
    ((status == 0)) && ran_tests "$SCRATCH/tests"
}

# Tests provoke driver errors on purpose, and the huge and long ones would take hours. Racecheck
# stalls when several threads launch at once, so the tests are shared among processes instead.
sanitize_with() {
    local shards=4 shard jobs=() names status=0
    local skipped=(huge:: nccl:: distributed::)
    [[ $1 != racecheck ]] || skipped+=(threads::sharded_ranks)
    # candle does not zero its tensors, so initcheck's blind spots show: see docs/development.md.
    if [[ $1 == initcheck && -e $TRANSFORMER ]]; then
        local -x FUSEDSTEP_PORTABLE=1
        skipped+=(_mlp_ does_not_wait)
    fi
    "$SUITE" --list --format terse "${skipped[@]/#/--skip=}" "${@:2}" |
        sed 's/: test$//; /_long$/d' >"$SCRATCH/$1.list"
    for ((shard = 0; shard < shards; shard++)); do
        mapfile -t names < <(awk "(NR - 1) % $shards == $shard" "$SCRATCH/$1.list")
        ((${#names[@]} > 0)) || continue
        PROPTEST_CASES=${PROPTEST_CASES:-4} compute-sanitizer --tool "$1" --error-exitcode 9 \
            --report-api-errors no --target-processes application-only --print-limit 20 \
            "$SUITE" --test-threads 1 --exact "${names[@]}" &
        jobs+=($!)
    done
    for shard in "${jobs[@]}"; do wait "$shard" || status=1; done
    return $status
}

part_sanitize() {
    need compute-sanitizer "install the CUDA toolkit, and put its bin folder on PATH" || return
    # libtorch's allocator cuts tensors from large blocks, inside which the tools would see no overrun.
    [[ ! -e $TCH_EXAMPLE ]] || local -x PYTORCH_NO_CUDA_MEMORY_CACHING=1
    local tools=(memcheck racecheck initcheck) jobs=() index log failed=()
    for index in "${!tools[@]}"; do
        sanitize_with "${tools[index]}" "$@" >"$RESULTS/${tools[index]}.log" 2>&1 &
        jobs+=($!)
    done
    for index in "${!tools[@]}"; do
        log=$RESULTS/${tools[index]}.log
        { wait "${jobs[index]}" && ran_tests "$log"; } || failed+=("${tools[index]}")
        grep -oE '(test result|=========).*' "$log" | tail -n 12 | sed "s/^/${tools[index]}: /"
    done
    ((${#failed[@]} == 0)) || { echo "not clean under ${failed[*]}"; return 1; }
    echo "clean under ${tools[*]}"
}

part_conformance() {
    "$BUNDLE/bin/conformance" "$BUNDLE/conformance"
}

part_install() {
    "$BUNDLE/bin/consumer"
}

part_transformer() {
    if (($# > 0)); then "$TRANSFORMER" "$@"; return; fi
    local status=0
    "$TRANSFORMER" compare || status=1
    "$TRANSFORMER" time --workloads "$BUNDLE/workloads.txt" && return $status
}

part_finetune() {
    python3 "$BUNDLE/finetune.py" "$RESULTS/finetune.json" --examples "$BUNDLE/examples" \
        --text "$BUNDLE/data/opticks.txt" "$@"
}

part_examples() {
    local example status=0
    for example in "$BUNDLE"/examples/*; do
        [[ $example == */from_pytorch ]] || "$example" || status=1
    done
    return $status
}

part_pytorch() {
    python3 -c 'import numpy, safetensors, torch' || {
        echo "error: python3 lacks a package: run \`pip install numpy safetensors torch\`"
        return 1
    }
    python3 "$BUNDLE/from_pytorch/run_adamw.py" "$SCRATCH" &&
        "$BUNDLE/examples/from_pytorch" "$SCRATCH"
}

part_bench() {
    if (($# > 0)) && [[ $1 != -* ]]; then set -- --parts "$@"; fi
    "$BUNDLE/bin/compare" --script "$BUNDLE/peers.py" --out "$RESULTS" "$@"
}

# Runs a part, and sums it up by its last line.
run_part() {
    local start=$SECONDS verdict=ok last
    echo "== $*" | tee -a "$RESULTS/run.log"
    SCRATCH=$(mktemp -d) || exit
    "part_$1" "${@:2}" 2>&1 | tee -a "$RESULTS/run.log" || { verdict=FAILED; STATUS=1; }
    rm -r "$SCRATCH"
    last=$(grep . "$RESULTS/run.log" | tail -n 1 | cut -c 1-120)
    SUMMARY+=("$(printf '%-12s%-7s%4d s  %s' "$1" $verdict $((SECONDS - start)) "$last")")
}

is_part() {
    [[ " ${PARTS[*]} all " == *" $1 "* ]]
}

# Splits the words into parts and their arguments, and gives each to the command in $1.
each_part() {
    local action=$1 words
    shift
    while (($# > 0)); do
        words=("$1")
        shift
        while (($# > 0)) && ! is_part "$1"; do words+=("$1"); shift; done
        "$action" "${words[@]}"
    done
}

check_part() {
    if is_part "$1" && [[ $# == 1 || $1 =~ ^(test|sanitize|bench|transformer|finetune)$ ]]; then return; fi
    printf 'error: `%s` is not a part\n\n' "$*" >&2
    usage >&2
    exit 2
}

start_part() {
    if [[ $1 == all ]]; then each_part run_part "${PARTS[@]}"; else run_part "$@"; fi
}

(($# > 0)) || set -- all
[[ $1 != -h && $1 != --help ]] || { usage; exit; }
each_part check_part "$@"
mkdir -p "$RESULTS" && : >"$RESULTS/run.log" || exit
[[ ! -e $TRANSFORMER ]] || find_candle_libraries
[[ ! -e $TCH_EXAMPLE ]] || find_libtorch
STATUS=0 SUMMARY=()
each_part start_part "$@"
printf '%s\n' "== summary" "${SUMMARY[@]}" | tee -a "$RESULTS/run.log"
exit $STATUS
