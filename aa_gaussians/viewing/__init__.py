"""Looking at a scene: any lens, the live controls, and the viewer for files."""
