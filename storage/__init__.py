"""What is stored: column encodings, stores, parts, receipts and the manifest."""
