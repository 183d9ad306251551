"""Any of ComfyUI's models as a network that can be trained."""
