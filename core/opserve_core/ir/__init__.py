"""The graph IR: types, nodes, functions and traversals, with a printer and a verifier."""
