"""Typed options of the commands. Nothing here imports torch, so that `--help` is instant."""
