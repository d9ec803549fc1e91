"""Dropping a step on all ranks, for ``on_bad_step='skip'``."""
