"""Train language-model agents that work in code repositories."""
