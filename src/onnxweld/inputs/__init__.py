"""Model inputs: synthetic data, text, images, audio and arrays."""
