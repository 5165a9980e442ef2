"""A site's Flower app, request handlers, state directory and connection."""
