"""The op set of a CPU: C kernels, which are built when Paddock is installed."""
