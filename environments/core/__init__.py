"""What an environment is, and how one episode of it is run. Start reading at `messages.py`."""
