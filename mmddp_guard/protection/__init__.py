"""Joins the step to the watch: bad steps, checks of the weights, the emergency checkpoint."""
