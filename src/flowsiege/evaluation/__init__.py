"""Metrics of models and attacks over pairs and datasets."""
