#!/usr/bin/env bash
# Runs our kernels under three tools of compute-sanitizer at once, and fails on any report.
# The logs go to the folder given as the first argument, by default build/sanitizer.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

logs=${1:-build/sanitizer}
mkdir -p "$logs" || exit
sanitizer=$(command -v compute-sanitizer || echo "${CUDA_HOME:-/usr/local/cuda}/bin/compute-sanitizer")

# Inside the caching allocator's large blocks, an overrun or a stale value would pass unseen.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
export PYTHONPATH=.${PYTHONPATH:+:$PYTHONPATH}

declare -A jobs
start() {
  "$sanitizer" --tool "$1" --error-exitcode 1 --print-limit 20 --show-backtrace device "${@:2}" \
    >"$logs/$1.log" 2>&1 &
  jobs[$1]=$!
}

cases=("${PYTHON:-python}" -m tests.support.sanitizer_cases)
ours=(--kernel-name kns=ltmatmul)
# cuBLASLt and PyTorch probe for features with calls that fail, which memcheck would report.
start memcheck "${ours[@]}" --report-api-errors no --padding 256 "${cases[@]}"
# This one crashes in cuBLASLt's and PyTorch's Hopper GEMMs, even with them filtered out.
start racecheck "${ours[@]}" "${cases[@]}" --no-gemms
# This one must see every write, so it takes no filter, and no GEMM whose TMA stores it may miss.
start initcheck "${cases[@]}" --no-gemms --no-bulk_stores

status=0
for tool in memcheck racecheck initcheck; do
  # The count of results shows that the cases ran to their end.
  if wait "${jobs[$tool]}" && grep -q '^[0-9]* results$' "$logs/$tool.log" &&
    grep -Eq 'SUMMARY: 0 (errors|hazards)' "$logs/$tool.log"; then
    echo "$tool is clean: $(grep ' results$' "$logs/$tool.log")"
  else
    echo "== $tool FAILED; $logs/$tool.log begins:" >&2
    head -n 60 "$logs/$tool.log" >&2
    status=1
  fi
done
exit "$status"
