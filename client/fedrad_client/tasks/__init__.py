"""The site side of the tasks: the `Task` interface, and one subpackage per built-in task."""
