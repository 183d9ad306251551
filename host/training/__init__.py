"""The denoiser, its LoRA roles and conditioning, and a run from start to end."""
