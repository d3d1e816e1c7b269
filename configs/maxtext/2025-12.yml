# MaxText's defaults of December 2025, where ours differ. They lie under a config that is named as MaxText/configs/NAME.yml.
max_prefill_predict_length: 64
decode_sampling_strategy: greedy

# These count only where the command leaves room for them: see docs/maxtext.md.
dataset_type: tfds
tokenizer_path: src/MaxText/assets/tokenizer.llama2
