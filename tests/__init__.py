"""A package, or the `tests` that torch-fidelity installs would be imported in its place."""
