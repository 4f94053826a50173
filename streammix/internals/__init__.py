"""Every private name of another library that we use, so that an upgrade has one place to break."""
