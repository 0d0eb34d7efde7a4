"""Ways to add and remove Gaussians during training."""
