-- Superseded commits too: they tie the history before a change of corpus to the history after it.
SELECT
    evaluation, content, revision, series, checkpoint, step, suite, protocol, setup, tokenizer,
    scorer, written_at, committed_at, slice, corpus, language, domain, kind, encoding, documents,
    tokens, nll_sum, labelled, correct, correct_norm, correct_ppl
FROM stored.evaluations
WHERE ($series IS NULL AND $checkpoints IS NULL)
    OR series = $series
    OR list_contains($checkpoints, checkpoint)
