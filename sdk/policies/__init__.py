"""Each kind of policy takes a query and returns a completion: a token engine, a hosted model, and the solver."""
