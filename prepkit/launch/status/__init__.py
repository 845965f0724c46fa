"""What a run's files and the scheduler say of it."""
