"""Takes the teacher from a graph by running it."""
