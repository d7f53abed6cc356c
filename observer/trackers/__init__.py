"""The services that chart a run and keep its files."""
