"""Whether a job fits a slice, from the TPU compiler alone: no TPU, no cluster, and nothing allocated."""
