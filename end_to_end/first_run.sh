#!/usr/bin/env bash
# The README's first command, then the same with axis sizes given. Each must print its table and learn.
set -euo pipefail
cd "$(dirname "$0")/.."
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
export M_BASE_OUTPUT_DIRECTORY=$out

check() {
  grep -q "^params/token_embedder/embedding.* PartitionSpec(" "$out/log"
  grep "^completed step" "$out/log" | sed 's/.* loss: \([0-9.]*\).*/\1/' |
    awk 'NR == 1 { first = $1 } END { print "loss:", first, "to", $1; exit !(first > 5 && $1 < 3) }'
}

time ./setup.sh python -m MaxText.train configs/base.yml debug_sharding=true | tee "$out/log"
check
time ./setup.sh python -m MaxText.train configs/base.yml debug_sharding=true ici_tensor_parallelism=2 \
  ici_expert_parallelism=2 | tee "$out/log"
check
