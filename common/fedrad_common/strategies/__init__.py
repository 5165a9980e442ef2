"""The parts of the built-in strategies that both the server and the sites use."""
