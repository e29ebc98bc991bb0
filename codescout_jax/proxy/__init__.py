"""Serve outside agents an OpenAI-style endpoint, record their calls, and group their reports."""
