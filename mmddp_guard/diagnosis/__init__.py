"""Turns what the ranks recorded into words. Standard library only, and pure functions."""
