# Training on preferences. Name the model and the data on the command line.
base_config: base.yml

use_dpo: true
packing: false
per_device_batch_size: 2.0
max_target_length: 512
gradient_clipping_threshold: 10.0
learning_rate: 5.0e-7
