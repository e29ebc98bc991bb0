"""The decoder, its attention, its sharding, and Hugging Face weights in and out."""
