"""Makes the prompt path of the cifar10_text model."""
