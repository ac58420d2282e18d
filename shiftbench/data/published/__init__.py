"""The field's datasets, read from their official files."""
