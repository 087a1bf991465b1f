"""Size thresholds that both the ops and the compiler's cost model use."""

# A loop with fewer iterations gains nothing from a formulation or a kernel variant that is
# specialized for its shape, so it shares the general one and avoids a compilation.
MIN_SPECIALIZED_ITERATIONS = 1 << 15

# The compiler avoids storing a larger temporary tensor, by computing it in tiles of rows.
MAX_TEMPORARY_BYTES = 128 << 20
