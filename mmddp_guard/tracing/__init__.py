"""Inside the rank: writes the journal, and answers the monitor."""
