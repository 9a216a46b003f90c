"""Generative models: drawing outcomes from any state and action."""
