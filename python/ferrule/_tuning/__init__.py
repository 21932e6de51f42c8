"""Tuning: measuring the alternatives to the compiler's default schedules on this machine."""
