_target_: torch_spirals.Spirals
_framework_: torch_xla
width: 64
learning_rate: 0.05
