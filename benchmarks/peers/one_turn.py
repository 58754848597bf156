"""A user's shortest program, on whichever tokengym is on the path: `ENGINE_URL [TOKENIZER]`."""

import sys

from tokengym import sdk

policy = sdk.Policy.vllm(sys.argv[1], thinking=False, tokenizer=sys.argv[2] if sys.argv[2:] else None)
print(len(sdk.rollout("wordle", policy, [{"custom_target": "crane"}], max_steps=1)))
