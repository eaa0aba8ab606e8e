"""Private. Events in, verdicts out: windows, rules and incidents, with no I/O and no clock."""
