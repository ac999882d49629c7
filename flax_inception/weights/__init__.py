"""The stored formats, as plain trees of arrays."""
