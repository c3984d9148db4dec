"""The archive format, its schema types, and the migrations from earlier formats."""
