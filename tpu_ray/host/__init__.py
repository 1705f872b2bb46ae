"""The actor on each host, its runtime process and its probes. Never imports a framework."""
