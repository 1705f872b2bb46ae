# Needs no cluster.
stages: [fit]
