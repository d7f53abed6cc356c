"""Callbacks that map a framework's hooks onto an Observer. Each needs its framework: import it by its own name."""
