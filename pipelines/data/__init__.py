"""Text in, token windows out. docs/data.md describes the formats and limits."""
