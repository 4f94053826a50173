"""The rules that choose a batch's samples, and collation."""
