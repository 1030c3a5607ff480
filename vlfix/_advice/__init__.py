"""What the records and the measurements say about one user's model, or about their log."""
