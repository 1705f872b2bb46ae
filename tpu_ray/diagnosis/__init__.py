"""Facts in, findings out. Needs neither Ray nor a framework."""
