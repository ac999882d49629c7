"""How to build each network in PyTorch, with the models that no library has."""
