_target_: classifier.Classifier
width: 256
learning_rate: 0.01
microbatches: 2
