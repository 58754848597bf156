"""The chat APIs that agents speak, on an episode's tree: a codec for each, and one way to match a history to turns."""
