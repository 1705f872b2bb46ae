# Tries what tpu_ray assumes about real TPUs: docs/assumptions.md.
stages: [assumptions]
