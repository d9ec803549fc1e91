"""One training step. ``controller`` has the protocol, and the other modules are its parts."""
