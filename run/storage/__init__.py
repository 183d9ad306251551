"""A run's folder: its saves, snapshots and older formats."""
