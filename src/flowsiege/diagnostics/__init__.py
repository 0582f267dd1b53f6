"""Checks of models, defenses, attacks and results."""
