# docs/finetuning.md explains the settings.
_target_: pipelines.workloads.hf_causal_lm.HfCausalLm
_framework_: torch_xla
# This argument names a Hugging Face model. The hosts get its files, and the corpus is made with its tokenizer.
_pretrained_: model
_corpus_:
  seq_len: ${workload.seq_len}
  examples: unless_text
_check_: pipelines.workloads.hf_config.check_arguments

# A name on the hub, or a folder on the driver.
model: distilbert/distilgpt2
seq_len: ${model.seq_len}
learning_rate: 5.0e-5
warmup_steps: 2
weight_decay: 0.01
max_grad_norm: 1.0
# Null, which a resume takes to be the same as unset, is no decay, float32, one microbatch and no LoRA.
decay_steps: null
compute_dtype: null
microbatches: null
lora_rank: null
lora_alpha: null
