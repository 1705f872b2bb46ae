# 8.0 billion parameters, in the shape of Llama 3 8B. pipelines/workloads/lm_config.py explains every key.
num_layers: 32
width: 4096
num_heads: 32
num_kv_heads: 8
mlp_width: 14336
vocab_size: 128256
rope_base: 500000.0
seq_len: 2048
batch_size: 64
sharding: fsdp
# The default of train.mesh. The state is split within a slice, and only gradients cross between slices.
_mesh_: {fsdp: -1}
# The default of checkpoint.every.
_checkpoint_every_: 15m

learning_rate: 0.0003
warmup_steps: 2000
decay_steps: 1200000

compute_dtype: bfloat16
remat: true
scan_layers: true
