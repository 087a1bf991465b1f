"""The loop IR: scalar instructions, loops over buffers, and the plans that sequence them."""
