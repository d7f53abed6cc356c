"""Where charts and alerts go: W&B, TensorBoard and the user's own sinks."""
