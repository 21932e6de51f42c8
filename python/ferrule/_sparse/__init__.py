"""Captures torch's sparse tensors as their arrays, and their operators as Ferrule's own."""
