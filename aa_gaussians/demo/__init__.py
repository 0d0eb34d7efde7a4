"""The demo: a ray-traced scene, and a short run that shows what anti-aliasing does."""
