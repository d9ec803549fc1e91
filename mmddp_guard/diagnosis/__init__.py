"""Diagnoses faults from the ranks' records. Pure functions, standard library only."""
