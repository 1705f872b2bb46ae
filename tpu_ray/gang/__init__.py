"""The driver's side of a gang: calls, their outcome and the watchdog."""
