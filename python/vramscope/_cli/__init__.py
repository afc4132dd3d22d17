"""The child processes of the `vramscope` command, for the work that needs PyTorch."""
