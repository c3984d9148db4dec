"""Files, frames and arrays as sources that are read a part at a time. Imports no JAX."""
