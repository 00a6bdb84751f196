"""The op set of a GPU: CUDA sources, which a worker compiles when it starts, and their launches."""
