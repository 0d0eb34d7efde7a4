"""The nerfstudio plugin: the only code that imports nerfstudio."""
