"""`ferrule.kernel`: a function that writes into its arguments, and the operator made from it."""
