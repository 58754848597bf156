"""One file for each back end, behind one call: token IDs in, token IDs and logprobs out."""
