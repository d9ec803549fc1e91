"""What follows a bad step: dropping it on every rank, or a verdict and an emergency checkpoint."""
