"""The closed sets of names that settings, scoring and the store share."""

from typing import Literal

ProtocolName = Literal["sliding", "lm-eval", "transformers", "llama.cpp"]
DTypeName = Literal["float32", "bfloat16", "float16"]

# What counts in a document: all its text, each of its endings, its one ending, or the
# assistant's turns.
Kind = Literal["text", "choice", "completion", "chat"]
