"""From files as people keep them to batches of cached latents."""
