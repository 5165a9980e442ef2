"""Other software doing the same work, each set up as its own docs advise."""
