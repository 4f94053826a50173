"""The work of `streammix check`."""
