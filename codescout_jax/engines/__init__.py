"""Samplers that take token ids and return token ids."""
