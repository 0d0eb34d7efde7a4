"""Photos with poses, as people bring them."""
