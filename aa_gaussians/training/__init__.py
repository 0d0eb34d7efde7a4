"""The optimisation of Gaussians against images. Knows nothing of nerfstudio."""
