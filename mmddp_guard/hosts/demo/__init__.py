"""Small models that diverge on purpose, for the demo and the example configs."""
