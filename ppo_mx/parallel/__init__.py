"""Workers, starting them, and the hardware that they share."""
