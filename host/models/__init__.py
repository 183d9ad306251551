"""Families, schedules and loading: what both sampling and training need."""
