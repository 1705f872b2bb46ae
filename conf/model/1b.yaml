# 1.2 billion parameters. pipelines/workloads/lm_config.py explains every key.
num_layers: 16
width: 2048
num_heads: 16
num_kv_heads: 4
mlp_width: 8192
vocab_size: 128256
tie_embeddings: true
rope_base: 500000.0
seq_len: 2048
batch_size: 64
sharding: fsdp
# The default of train.mesh. The state is split within a slice, and only gradients cross between slices.
_mesh_: {fsdp: -1}
# The default of checkpoint.every.
_checkpoint_every_: 15m

learning_rate: 0.0004
warmup_steps: 2000
decay_steps: 200000

compute_dtype: bfloat16
remat: true
scan_layers: true
