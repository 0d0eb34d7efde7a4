"""Handing a trained scene over: filters baked in, coordinates restored, viewers allowed for."""
