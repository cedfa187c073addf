"""Tokens, windows, batches, the model and per-token losses."""

from typing import TYPE_CHECKING

from pplflow.config.exports import lazy_exports

if TYPE_CHECKING:
    from pplflow.scoring.ngram import fit_ngram
    from pplflow.scoring.scorer import Score, Scorer
    from pplflow.scoring.textbook import ensemble_weights, perplexity, segment_perplexity

__all__ = ["Score", "Scorer", "ensemble_weights", "fit_ngram", "perplexity", "segment_perplexity"]

__getattr__ = lazy_exports(
    __name__,
    {
        "Score": "scorer",
        "Scorer": "scorer",
        "ensemble_weights": "textbook",
        "fit_ngram": "ngram",
        "perplexity": "textbook",
        "segment_perplexity": "textbook",
    },
)
