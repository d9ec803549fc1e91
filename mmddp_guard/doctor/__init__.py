"""Can this node run collectives? Its facts, the rules that they match, and a live probe."""
