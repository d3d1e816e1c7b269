#!/usr/bin/env bash
# Usage: end_to_end/shakespeare.sh TRAIN.txt VALIDATION.txt
# A dense model at the size and budget of nanoGPT's CPU recipe must reach a validation loss of 1.80 on Tiny Shakespeare
# (collected by Andrej Karpathy for char-rnn), split 90/10.
set -euo pipefail
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

"$(dirname "$0")/../setup.sh" python -m MaxText.train \
  dataset_path="${1:?name the training text}" eval_dataset_path="${2:?name the validation text}" \
  base_emb_dim=128 base_mlp_dim=344 base_num_query_heads=4 base_num_kv_heads=4 head_dim=32 base_num_decoder_layers=4 \
  vocab_size=256 max_target_length=64 per_device_batch_size=12 steps=2000 num_epoch=2 learning_rate=1e-3 \
  warmup_steps_fraction=0.05 eval_interval=500 dtype=float32 remat_policy=none hardware=cpu log_config=false \
  base_output_directory="$out" | grep -v "^completed step" | tee "$out/log"
grep "^eval metrics after step: 1999" "$out/log" | sed 's/.* loss=\([0-9.]*\).*/\1/' | awk '{ exit !($1 <= 1.80) }'
