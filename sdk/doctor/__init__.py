"""Checks a chat template and a server before any GPU time is spent."""
