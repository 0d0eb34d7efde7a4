"""Photos with poses, as people bring them. `reading.read_capture` is the way in.

A reader (`colmap`, `transforms`) turns a dataset into a `Listing`. `reading` finds its files,
splits it, places it in the model's frame, and returns a `Capture`.
"""
