"""Typed settings. An unknown key is an error."""
