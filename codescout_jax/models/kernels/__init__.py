"""Attention and the experts' grouped product, for each kind of device."""
