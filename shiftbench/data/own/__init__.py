"""A user's own images: folders, manifests, arrays and torch datasets."""
