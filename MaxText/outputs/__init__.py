"""The files that commands write, and the one guard that keeps them from replacing anything else."""
