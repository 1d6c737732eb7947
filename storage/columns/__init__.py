"""Column types, and exact conversions between NumPy, Arrow and wider types."""
