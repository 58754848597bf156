"""Makes environments from plain functions (`functions.py`) and from other libraries' (`schemes.py`)."""
