"""Single kernels against the machine's limits, the cost of a call, threads and tuning."""
