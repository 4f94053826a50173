"""The work of `streammix plan`."""
