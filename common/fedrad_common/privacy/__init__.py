"""Privacy accounting, and the statement of what a study discloses."""
