"""Carries out one call of `rollout` or `stream`. Start with run.py, which puts the other files together."""
