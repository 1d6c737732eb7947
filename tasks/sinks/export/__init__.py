"""What all sinks of other programs' formats share: save modes, exact types, constants and the commit."""
