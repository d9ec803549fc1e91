"""The layer for node facts, rules and the live probe. It holds no code yet."""
