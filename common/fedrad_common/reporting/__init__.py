"""Self-contained HTML pages, for the coordinator and for a site."""
