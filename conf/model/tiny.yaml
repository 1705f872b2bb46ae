# Learns within a minute on an emulated slice. pipelines/workloads/lm_config.py explains every key.
num_layers: 2
width: 64
num_heads: 4
num_kv_heads: 2
mlp_width: 128
vocab_size: null
seq_len: 64
batch_size: 32
sharding: replicated

learning_rate: 0.01
warmup_steps: 5
decay_steps: 200

compute_dtype: float32
remat: false
scan_layers: true
