"""Versioned tables: Delta, Iceberg, Lance and Hudi, and the catalogs that find them."""
