"""Supervised and adversarial training steps, on tensors and numbers."""
