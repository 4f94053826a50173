"""Stages as frozen data, and the operators that run them."""
