"""The work of `streammix peek`."""
