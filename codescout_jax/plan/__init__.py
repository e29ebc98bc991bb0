"""`codescout plan`: compile a run for hardware that is not attached, and add up its memory."""
