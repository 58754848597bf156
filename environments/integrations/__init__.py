"""Other libraries' environments as ours, and ours under gymnasium. Start reading at `schemes.py`."""
