"""Image files, read as their headers declare them, in bounded memory."""
