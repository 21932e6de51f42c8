"""`ferrule.accelerate`: compiles a model behind its own `forward`."""
