"""Tensors in, plain numbers out. Nothing here knows about modules."""
