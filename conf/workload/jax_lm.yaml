_target_: pipelines.workloads.jax_lm.JaxLm
_framework_: jax
_corpus_:
  seq_len: ${model.seq_len}
_check_: pipelines.workloads.lm_config.check_arguments
model: ${model}
