"""Gaussians and a camera to an image."""
