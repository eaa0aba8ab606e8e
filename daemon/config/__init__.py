"""What the user has asked for, validated whole before anything uses it."""
