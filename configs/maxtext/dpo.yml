# What MaxText's dpo.yml of August 2026 adds to ours. Its data gives way to other data that the command names.
model_name: qwen3-0.6b
steps: 10
eval_interval: 5
eval_steps: 2

dataset_type: hf
hf_path: Anthropic/hh-rlhf
hf_eval_split: test
train_data_columns: [chosen, rejected]
