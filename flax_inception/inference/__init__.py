"""The loaded model, and all that is done with it."""
