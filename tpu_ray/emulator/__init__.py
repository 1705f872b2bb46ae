"""A pod of real Ray nodes on this machine."""
