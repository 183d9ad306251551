"""Adapters, the step-size patch and the samplers. Nothing here imports training."""
