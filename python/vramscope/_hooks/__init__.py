"""Everything that vramscope hooks into a job: the import of PyTorch, its wrappers and the exit."""
