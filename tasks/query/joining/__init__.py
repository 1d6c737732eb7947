"""Join two frames by key. `reader.py` tells how."""
