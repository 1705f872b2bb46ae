_target_: benchmarks.dense.Dense
width: 128
repeats: 1
linked: true
