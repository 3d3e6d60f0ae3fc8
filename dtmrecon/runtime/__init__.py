"""JIT compilation and its cache, threads, memory limits and optional dependencies."""
