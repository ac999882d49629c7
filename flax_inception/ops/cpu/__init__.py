"""The forms that are tuned for a CPU. XLA is quick there at two things: matrix products, and
copying whole pixels from a table of places. Everything here is built from those two."""
