"""Turns the user's data into a token file that every host can read.

Start at `prepare.py`. It makes a `corpus.Corpus` or `examples.Examples`, which `delivery.py` gets to the hosts.
docs/data.md has the rest.
"""
