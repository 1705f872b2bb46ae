"""Running an unmodified script on every host."""
