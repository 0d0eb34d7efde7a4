"""What the photos tell before training: where surfaces are, where the sky is, and how to start."""
