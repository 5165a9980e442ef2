"""Message delivery between the server and the sites, independent of the messages' content."""
