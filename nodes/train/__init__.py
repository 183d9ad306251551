"""FewStep Train: the node, its child process and the server's routes."""
