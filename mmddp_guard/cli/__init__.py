"""The ``mmddp-guard`` command."""
