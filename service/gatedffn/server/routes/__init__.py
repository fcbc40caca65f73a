"""The HTTP interface: a file for each group of routes, and the plumbing that they share."""
