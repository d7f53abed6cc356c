"""What to look at: parameters, updates, the optimizer, activations and the dataset."""
