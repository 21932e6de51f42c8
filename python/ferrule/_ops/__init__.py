"""Operator schemas across torch releases. Only `installed` imports torch."""
