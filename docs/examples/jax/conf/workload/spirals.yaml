_target_: spirals.Spirals
width: 64
learning_rate: 0.05
