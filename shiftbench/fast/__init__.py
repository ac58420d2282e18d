"""Running any model faster, with the same answers."""
