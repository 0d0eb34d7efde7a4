"""Picks the native module for a device, and hands tensors to it."""
