_target_: pipelines.workloads.torch_lm.TorchLm
_framework_: torch_xla
_corpus_:
  seq_len: ${model.seq_len}
_check_: pipelines.workloads.lm_config.check_torch_arguments
model: ${model}
