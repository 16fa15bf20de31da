"""A run's folder: finding it, claiming it, and its weights, checkpoints and lineage."""
