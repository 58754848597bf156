"""Multi-turn, tool-calling rollouts with exactly the tokens that the model saw and sampled.

Start from `tokengym.sdk` to play episodes, or from `tokengym.environments` to write an environment.
"""

__version__ = "0.2.0"
