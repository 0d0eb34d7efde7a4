"""What training learns about each photo beside the scene."""
