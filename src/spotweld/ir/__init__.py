"""The intermediate representations. Nothing here imports the rest of spotweld, or torch."""
