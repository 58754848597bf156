"""Agents: what an agent is handed, how one is run, and those that we provide. Start reading at `episode.py`."""
