"""Metrics, comparison pictures and the report. Nothing here imports ComfyUI."""
