"""Scores of a scene against photos."""
