"""Problems that no constant was fitted to."""


def keys_of(model: str, topology: str, batch: float, length: int) -> str:
  return f"model_name={model} compile_topology={topology} per_device_batch_size={batch} max_target_length={length}"


# The planner's first plan for each is compiled.
FOR_GPUS = [
  keys_of("llama3.1-8b", "h100-8", 3, 4096),
  keys_of("llama3.1-8b", "h100-8", 8, 8192),
  keys_of("llama3.1-8b", "h100-8", 0.5, 65536),
  keys_of("llama3.1-8b", "h100-256", 1, 4096),
  keys_of("llama2-13b", "a100-16", 4, 4096),
  keys_of("llama3.3-70b", "h100-32", 2, 4096),
  keys_of("llama3.3-70b", "h200-128", 4, 8192),
  keys_of("llama3.3-70b", "gb200-64", 2, 8192),
  keys_of("llama3-405b", "b200-256", 1, 8192),
  keys_of("llama3-405b", "h100-256", 1, 4096),
  keys_of("llama3.1-70b", "h100-80", 2, 4096),
  keys_of("llama2-70b", "a100-160", 2, 4096),
  keys_of("llama3-405b", "h200-168", 2, 4096),
  keys_of("llama2-13b", "a100-pcie-32", 4, 4096),
  keys_of("mixtral-8x7b", "a100-pcie-40gb-32", 4, 4096),
  keys_of("mistral-7b", "a100-40gb-16", 2, 8192),
  keys_of("qwen2.5-14b", "h100-64", 0.25, 32768),
  keys_of("qwen3-0.6b", "h100-8", 32, 4096),
  keys_of("qwen3-4b", "h200-2", 8, 4096),
  keys_of("qwen3-14b", "b200-8", 4, 8192),
  keys_of("qwen3-32b", "h100-16", 2, 4096),
  keys_of("gemma-2b", "a100-8", 8, 2048),
  keys_of("gemma2-27b", "h100-64", 2, 4096),
  keys_of("mixtral-8x7b", "h100-16", 4, 4096),
  keys_of("mixtral-8x22b", "b200-32", 2, 8192),
  keys_of("qwen3-30b-a3b", "h100-64", 2, 4096),
  keys_of("qwen3-235b-a22b", "h200-128", 1, 8192),
  keys_of("deepseek2-16b", "h200-8", 8, 4096),
  keys_of("deepseek3-671b", "gb200-256", 2, 4096),
]

_SMALL = "compile_topology=h100-8 per_device_batch_size=4 max_target_length=2048 vocab_size=4096"
_STACK = f"{_SMALL} base_emb_dim=1024 base_num_decoder_layers=4"
_PARTS = "end_to_end.planner.own_parts"
OF_USERS = [
  f"decoder_block={_PARTS}:ScoresBlock {_STACK}",
  f"decoder_block={_PARTS}:ScoresBlock {_STACK} remat_policy=none",
  f"decoder_block={_PARTS}:WideBlock {_STACK}",
  f"decoder_block={_PARTS}:WideBlock {_STACK} ici_tensor_parallelism=2",
  f"decoder_block={_PARTS}:RecurrentBlock {_STACK}",
  f"model_class={_PARTS}:Model {_SMALL}",
]

LARGE_TOPOLOGIES = ["v5p-16384", "v6e-256 compile_topology_num_slices=32", "h100-8192"]  # of 8,192 chips
