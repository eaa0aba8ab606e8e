"""What a log's keys mean: by a table for known trainers, and by their words for everyone else."""
