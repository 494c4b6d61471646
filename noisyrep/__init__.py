"""Learn from noisy labels."""
