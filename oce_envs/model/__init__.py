"""The sparse MDP, its builders and its files."""
