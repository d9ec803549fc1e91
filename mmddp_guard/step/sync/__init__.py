"""Keeps the gradients in step between ranks: one ``GradientSync`` for each kind of wrapper."""
