"""XPs from a dataclass or a pydantic model."""
