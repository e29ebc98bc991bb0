"""`codescout bench`: check and time this machine's first device, with random weights."""
