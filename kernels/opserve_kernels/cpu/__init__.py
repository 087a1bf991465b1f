"""The CPU backend: compiles loops through LLVM IR to machine code, and runs it on a thread pool."""
