"""What the guard costs, beside its peers. ``python -m benchmarks.cost`` runs it."""
