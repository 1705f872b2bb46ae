"""Text in, token windows out. docs/data.md describes the formats and limits.

Start at `prepare.py`. It makes a `corpus.Corpus`, which `delivery.py` gets to the hosts.
`shipping.py` copies files to them: a corpus, or a model.
"""
