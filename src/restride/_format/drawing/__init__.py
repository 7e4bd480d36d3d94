"""A format at given sizes as a picture, for the terminal and for notebooks."""
