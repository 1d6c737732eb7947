"""The stored form of a dataset: its parts, receipts and manifest, and how they are committed."""
