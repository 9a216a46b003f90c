"""The one Bellman backup, and what is built on it: `solve`, `evaluate` and `simulate`."""
