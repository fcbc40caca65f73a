"""Testing, tuning and measuring on a GPU."""
