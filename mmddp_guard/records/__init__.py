"""What is recorded about a rank: its types, in shared memory, as JSON and on disk."""
