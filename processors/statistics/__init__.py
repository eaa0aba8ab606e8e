"""The series of a run, and the statistics that its rules share."""
