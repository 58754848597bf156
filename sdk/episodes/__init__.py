"""The state of an episode in play: a tree of turns for each seat, and its environment. Start reading at `tree.py`."""
