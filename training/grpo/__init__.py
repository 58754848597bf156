"""Our own GRPO trainer, which `tokengym train` runs. Start reading at `loop.py`."""
