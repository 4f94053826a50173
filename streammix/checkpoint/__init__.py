"""The state of a run, its stored forms, and what a resume makes of it."""
