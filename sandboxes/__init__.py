"""Repository snapshots and isolated shells."""
