"""Times bf16 and int8 beside the peers at those precisions, and measures what each loses."""
