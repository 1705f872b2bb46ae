"""The pipeline's stages. Each takes the job and makes gang calls."""
