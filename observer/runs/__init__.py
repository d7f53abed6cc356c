"""Saved runs. Nothing here imports torch."""
