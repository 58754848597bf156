"""A GRPO loop over `sdk.rollout()`, and adapters for other trainers. Importing this package loads nothing heavy."""
