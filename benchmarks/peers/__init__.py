"""What fsjax is timed against. Nothing here imports JAX, so that a peer pays for none of it.

A peer is built from a `spec`: the settings and arrays of a model that fsjax has fitted. It has
`fit` and `decision_function`, and those in PyTorch score as that model does until they are fitted.
"""
