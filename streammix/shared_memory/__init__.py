"""Memory that a trainer shares with its workers: for batches, and for the few numbers that both must see."""
