"""Runs a model on the batches that make ranks diverge, in one process, and compares."""
