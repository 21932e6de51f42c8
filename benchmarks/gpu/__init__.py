"""The GPU targets and the torch device."""
