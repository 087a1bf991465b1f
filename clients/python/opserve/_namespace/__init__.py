"""The functions, dtypes and constants of the array API namespace."""
