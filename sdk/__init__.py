"""Play episodes, and get back exactly the tokens that the model saw and sampled."""
