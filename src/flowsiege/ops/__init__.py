"""Differentiable operations on tensors: convolution, correlation, warping and derivatives."""
