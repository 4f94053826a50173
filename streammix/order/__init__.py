"""Which samples each lane serves, and in which order. Arithmetic alone."""
