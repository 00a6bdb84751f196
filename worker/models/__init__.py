"""The built-in models: what their configs say, how their checkpoints are loaded, and their forward passes."""
