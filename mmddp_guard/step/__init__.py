"""Changes a training step: losses, gradients and the ranks' agreement."""
