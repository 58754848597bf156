"""Runs a chat template once with holes for the texts, and replays that run on other texts."""
