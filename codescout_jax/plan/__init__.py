"""`codescout plan`: compile a run's programs for hardware that is not attached, and add up their memory."""
