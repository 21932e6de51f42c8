"""What saved files and checkpoints hold. Nothing here imports torch until it must."""
