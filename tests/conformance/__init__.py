"""Runs PyTorch's OpInfo database through Ferrule. docs/operators.md describes the method."""
