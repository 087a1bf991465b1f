"""Scalar code generation that both backends share: opcodes, math functions and combiners."""
