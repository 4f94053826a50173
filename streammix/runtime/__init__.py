"""A run: lanes, batch making, collation, and the way from a worker to the trainer."""
