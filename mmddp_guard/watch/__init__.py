"""Observes a rank. Nothing here changes what is computed."""
