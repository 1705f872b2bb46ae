slice: v4-16
num_slices: 1
cluster: emulate
pipeline:
  stages:
  - train
  - register
workload:
  _target_: pipelines.workloads.torch_lm.TorchLm
  _framework_: torch_xla
  _corpus_:
    seq_len: 16
  _check_: pipelines.workloads.lm_config.check_arguments
  model:
    num_layers: 1
    width: 8
    num_heads: 2
    num_kv_heads: 1
    mlp_width: 16
    vocab_size: null
    seq_len: 16
    batch_size: 32
    sharding: replicated
    learning_rate: 0.05
    warmup_steps: 5
    decay_steps: 200
    compute_dtype: float32
    remat: false
    scan_layers: true
model:
  num_layers: 1
  width: 8
  num_heads: 2
  num_kv_heads: 1
  mlp_width: 16
  vocab_size: null
  seq_len: 16
  batch_size: 32
  sharding: replicated
  learning_rate: 0.05
  warmup_steps: 5
  decay_steps: 200
  compute_dtype: float32
  remat: false
  scan_layers: true
data:
  path: corpus.txt
  text_field: text
  cache_dir: null
train:
  steps: 30
  seed: 0
  batch_size: 32
  sharding: fsdp
  compile_cache: true
  eval_batches: 4
  check_every: 100
checkpoint:
  dir: null
  every: 20
  keep: 1
resume: null
recovery:
  max_failures: 10
  max_preemptions: 100
  max_without_progress: 3
  max_per_slice: 3
stall_timeout_s: 120.0
timeouts: {}
skip_checks: []
fault: null
runtime:
  env: {}
  python: null
mlflow:
  tracking_uri: null
  experiment: tpu_ray
  run_name: null
register:
  name: null
  max_gib: 8.0
memory:
  probe: 1MiB
  every_s: 30.0
fit:
  search: null
verbose: false
extra: {}
