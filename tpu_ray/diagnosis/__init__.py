"""Facts in, findings out. Needs neither Ray nor a framework.

Before a start, `checks/` judges `facts.py`. After it, `failure.py` and `stall.py` judge the hosts' messages, and
`signatures.py` looks for `known_errors/` in what the hosts printed.
"""
