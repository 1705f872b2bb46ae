_target_: quirky.Quirky
learning_rate: 0.05
