"""Serve outside agents an OpenAI-style endpoint, record their calls, and turn their reports into groups."""
