"""The paper's bounds on sample complexity, and confidence from the data."""
