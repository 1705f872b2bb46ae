# docs/finetuning.md explains the settings.
_target_: pipelines.workloads.finetune.Finetune
_framework_: jax
_pretrained_: model
_corpus_:
  seq_len: ${workload.seq_len}
  examples: always
_check_: pipelines.workloads.hf_config.check_finetune
# The defaults of these train keys, in place of the model preset's.
_train_:
  batch_size: 16
  sharding: fsdp
  mesh: {fsdp: -1}
# The default of checkpoint.every.
_checkpoint_every_: 15m

# A name on the hub, a folder on the driver, or a gs:// folder.
model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: null
learning_rate: null
warmup_steps: null
decay_steps: null
weight_decay: 0.0
max_grad_norm: 1.0
compute_dtype: bfloat16
microbatches: 1
lora_rank: 0
lora_alpha: null
remat: null
