"""Rollouts from SGLang servers, which run as separate processes and are reached only over HTTP."""
