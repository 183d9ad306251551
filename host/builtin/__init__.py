"""The built-in models, and all that only they need."""
