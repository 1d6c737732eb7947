"""The queue and its live view, in Redis. Storage is the truth: all that is here can be lost and restored."""
