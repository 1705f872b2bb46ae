"""JAX behind the framework protocol."""
