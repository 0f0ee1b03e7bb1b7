#!/usr/bin/env bash
# Runs every linter, and fails at the end if any of them did. Start it with `make lint`.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

failed=()
check() {
  echo "== $1"
  "${@:2}" || failed+=("$1")
}

format_cpp() {
  find csrc examples tests -regextype posix-extended -regex '.*\.(cpp|h|cu|cuh)' -print0 |
    xargs -0 clang-format --dry-run --Werror
}

# Reads the files from its input. Takes clang-tidy's options, `--` and the compiler's.
tidy() {
  xargs -0 -P "${MAX_JOBS:-$(nproc)}" -I '{}' clang-tidy --quiet '{}' "$@" -std=c++20 -Icsrc
}

nvcc=$(realpath "$(command -v nvcc || echo /usr/local/cuda/bin/nvcc)")
cuda=${CUDA_HOME:-${nvcc%/bin/nvcc}}
torch=$(python -c 'from build_support.pytorch import importable_torch
print(importable_torch().include_folders()[0].parent)') || exit

# Kernels keep registers and shared memory in C arrays, which loads and inline PTX fill later.
cuda_exceptions=-modernize-avoid-c-arrays,-cppcoreguidelines-init-variables
cuda_exceptions+=,-cppcoreguidelines-pro-type-member-init
# nvcc may not unroll a range-for, and then moves its array from registers to local memory.
cuda_exceptions+=,-modernize-loop-convert

# Parsing PyTorch's headers takes most of a file's time, so they are parsed once, as a Clang module.
module=$(mktemp -d) || exit
trap 'rm -rf "$module"' EXIT
printf '#include <%s>\n' torch/csrc/autograd/custom_function.h torch/library.h >"$module/pytorch.h"
echo 'module pytorch [system] { header "pytorch.h" export * }' >"$module/module.modulemap"
with_module=(-fmodules -fno-implicit-module-maps -fmodule-map-file="$module/module.modulemap"
  -fmodules-cache-path="$module" -include "$module/pytorch.h")
headers=(-isystem "$cuda/include" -isystem "$torch/include"
  -isystem "$torch/include/torch/csrc/api/include")

check "ruff check" ruff check .
check "ruff format" ruff format --check .
check clang-format format_cpp
check "clang-tidy, ops" tidy -- "${headers[@]}" "${with_module[@]}" \
  < <(find csrc/ops -name '*.cpp' -print0)
check "clang-tidy, other C++" tidy -- "${headers[@]}" \
  < <(find csrc examples tests -name '*.cpp' -not -path 'csrc/ops/*' -print0)
check "clang-tidy, CUDA" tidy --checks="$cuda_exceptions" -- --cuda-path="$cuda" \
  --cuda-host-only -Wno-unknown-cuda-version < <(find csrc examples tests -name '*.cu' -print0)
check mypy python -m mypy

if ((${#failed[@]})); then
  printf 'FAILED: %s\n' "${failed[@]}" >&2
  exit 1
fi
echo "All linters passed."
