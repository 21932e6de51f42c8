"""The `ferrule` command. Importing any of these modules must not import torch."""
