"""What tpu_ray assumes about real TPUs, tried on a slice. docs/assumptions.md has the sources.

Start at `trials.py`, which collects what `judgements/` judges.
"""
