"""Private. Turns run snapshots into metrics, JSON, reports, pages and chat messages."""
