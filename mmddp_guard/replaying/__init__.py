"""Runs a captured step again in one process, and finds the module and the sample that broke it."""
