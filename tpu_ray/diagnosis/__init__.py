"""Facts in, findings out. Needs neither Ray nor a framework.

Start at `finding.py`. Before a start, `checks/` judges `facts.py`. After it, `failure.py` and `stall.py` judge
`evidence.py`, and `signatures.py` looks for `known_errors/` in what the hosts printed.
"""
