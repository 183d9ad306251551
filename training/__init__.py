"""Configs, data, objectives and the training loop. Nothing here imports ComfyUI."""
