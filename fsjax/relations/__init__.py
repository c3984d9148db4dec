"""Finds the rules that nearly all rows of a table keep, although some rows may be faulty."""
