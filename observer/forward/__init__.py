"""Hooks that show signals the forward and backward passes of a snapshot."""
