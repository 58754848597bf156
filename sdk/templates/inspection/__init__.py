"""Finds out how a chat template behaves, by rendering small conversations with it."""
