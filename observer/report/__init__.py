"""The HTML report, its figures in W&B, and the W&B workspace. Nothing here imports torch."""
