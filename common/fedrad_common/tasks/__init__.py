"""`TaskDefinition`, and one subpackage for each built-in task."""
