"""Data structures that all layers share."""
