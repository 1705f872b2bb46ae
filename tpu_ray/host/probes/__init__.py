"""What a host can find out about itself, without Ray and without a framework.

Start at `gather.py`, which collects preflight's facts.
"""
