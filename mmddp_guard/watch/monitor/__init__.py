"""The process beside each rank, which outlives it. Standard library only."""
