_target_: benchmarks.sleeping.Sleeping
step_ms: 50
library: ???
