"""Prefill and decode in different processes, with a prompt's pages moved between them by key."""
