"""The generator of random programs. `random_programs.py` is its command."""
