"""The experimental torch device "ferrule", which runs eager PyTorch through OpenCL."""
