"""Rollouts from SGLang servers, which run as separate processes and are only ever reached over HTTP."""
