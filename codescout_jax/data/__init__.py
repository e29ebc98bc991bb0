"""What a run trains on: task sources, their order, and SFT rows."""
