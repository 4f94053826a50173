"""What a mix is asked to be, from Python's arguments or a mix file. It needs no torch."""
