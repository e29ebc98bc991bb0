"""Read task rows, label them from patches, and order them."""
