# MaxText's defaults of August 2026, where ours differ. They lie under a config that is named as maxtext/configs/NAME.yml.
max_prefill_predict_length: 64
decode_sampling_strategy: greedy
load_balance_loss_weight: 0.0
shared_experts: 0

# These count only where the command leaves room for them: see docs/maxtext.md.
dataset_type: tfds
dataset_name: "c4/en:3.1.0"
tokenizer_path: ""  # follows from model_name
