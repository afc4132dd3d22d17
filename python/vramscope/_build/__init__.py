"""Compiles the C++ adapter for the installed PyTorch, caches it and loads it."""
