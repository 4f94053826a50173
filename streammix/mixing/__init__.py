"""How many samples each source gives to each batch. Arithmetic alone."""
