"""Outside the rank, and without torch: reads the journal, and gives warnings and verdicts."""
