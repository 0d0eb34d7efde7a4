"""Looking at a scene: what both viewers share, the viewer for files, and the fly-through."""
