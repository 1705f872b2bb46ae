stages: [preflight, init, memory]
