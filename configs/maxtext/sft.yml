# The data of MaxText's sft.yml. It gives way to other data that the command names.
dataset_type: hf
hf_path: HuggingFaceH4/ultrachat_200k
train_split: train_sft
hf_eval_split: test_sft
train_data_columns: [messages]
