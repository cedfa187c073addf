"""What a user may set. Only the model modules import pydantic."""
