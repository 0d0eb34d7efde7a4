"""The native extension: one module for each back end, built from the sources here."""
