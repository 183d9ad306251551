class FewStepError(ValueError):
    """A problem that the user can fix. The message names the cause and the cure."""

    def __init__(self, message: str, *, key: str | None = None, node: str | None = None) -> None:
        """`key` is the config key that the cure sets, and `node` the id of the graph's node that is at fault."""
        super().__init__(message)
        self.key, self.node = key, node
