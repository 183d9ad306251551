"""The maths of sampling. Nothing here imports ComfyUI."""
