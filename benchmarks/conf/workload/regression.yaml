_target_: benchmarks.regression.Regression
state_mib: 48
