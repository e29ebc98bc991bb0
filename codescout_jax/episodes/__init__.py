"""What was sampled, how it is stored, and how it becomes training rows. NumPy only."""
