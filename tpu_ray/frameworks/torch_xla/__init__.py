"""torch_xla behind the framework protocol."""
