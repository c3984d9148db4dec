"""`fsjax serve`: one model behind HTTP. It needs the `serve` extra."""
