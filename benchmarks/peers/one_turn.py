"""A user's shortest program: `ENGINE_URL`."""

import sys

from tokengym import sdk

policy = sdk.Policy.vllm(sys.argv[1], thinking=False)
print(len(sdk.rollout("wordle", policy, [{"custom_target": "crane"}], max_steps=1)))
