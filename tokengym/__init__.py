"""Multi-turn, tool-calling rollouts with exactly the tokens that the model saw and sampled.

Start from `tokengym.sdk` to play episodes, or from `tokengym.environments` to write an environment.
"""

from pathlib import Path

__version__ = "0.2.0"

# In a clone's top folder, Python finds this folder before any installed copy. There `sdk` and the rest lie beside it.
_folder = Path(__file__).parent
if not (_folder / "sdk").exists():
    __path__.append(str(_folder.parent))
