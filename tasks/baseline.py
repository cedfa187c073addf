"""Fit the n-gram baseline on corpora."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from pplflow.config.corpus import CorpusConfig
from pplflow.config.errors import InputError
from pplflow.corpora.reader import check_corpus, read_corpus
from pplflow.scoring.sources import locate_tokenizer


def fit_baseline(corpora: Sequence[CorpusConfig], tokenizer: str, folder: Path, order: int) -> None:
    for config in corpora:
        check_corpus(config)
    tokenizer_folder = locate_tokenizer(tokenizer)

    # Slow to import, so only once the input is known to be good.
    from pplflow.scoring.encoder import load_tokenizer
    from pplflow.scoring.ngram import fit_ngram

    fit_ngram(_texts(corpora), load_tokenizer(tokenizer_folder), folder, order)


def _texts(corpora: Sequence[CorpusConfig]) -> Iterator[str]:
    for config in corpora:
        corpus = read_corpus(config)
        if corpus.kind != "text":
            raise InputError(f"{config.origin} is a {corpus.kind} corpus: fit on plain text")
        yield from (document.text for document in corpus.documents)
