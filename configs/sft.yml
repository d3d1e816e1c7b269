# Fine-tuning on conversations. Name the model and the data on the command line.
base_config: base.yml

use_sft: true
sft_train_on_completion_only: true
packing: true
learning_rate: 2.0e-5
