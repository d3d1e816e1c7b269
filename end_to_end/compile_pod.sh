#!/usr/bin/env bash
# Compiles the default model and DeepSeek-V3 for a v5p-1024, on a CPU.
set -euo pipefail
cd "$(dirname "$0")/.."

time ./setup.sh python -m MaxText.train_compile compile_topology=v5p-1024
time ./setup.sh python -m MaxText.train_compile MaxText/configs/base.yml compile_topology=v5p-1024 \
  compile_topology_num_slices=1 model_name=deepseek3-671b per_device_batch_size=1 ici_tensor_parallelism=8 \
  ici_expert_parallelism=8 log_config=false debug_sharding=true
