"""The work of `streammix bench`."""
