# A stage is one of pipelines.stages, or the dotted path of your own function.
stages: [preflight, init, memory, train, evaluate, register]
