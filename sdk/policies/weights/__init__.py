"""Reads a folder of weights, and checks that it fits the served model."""
