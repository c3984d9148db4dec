from beartype import beartype


def checked(function):
    """Not constructors: JAX rebuilds a method with tracers and placeholders for its fields."""
    return function if function.__name__ == "__init__" else beartype(function)
