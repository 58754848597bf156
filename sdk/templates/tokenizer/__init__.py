"""Loads a tokenizer and its chat template."""
