"""Families, loading and the built-in models: what both sampling and training need."""
