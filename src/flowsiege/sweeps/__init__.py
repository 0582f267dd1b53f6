"""Grids of commands: planning their jobs, and running them locally or on Slurm."""
