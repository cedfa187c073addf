CREATE OR REPLACE VIEW stored.documents WITH (DEFER_BINDING) AS
SELECT
    slices.series, slices.checkpoint, slices.step, slices.suite, slices.protocol, slices.setup,
    slices.evaluation, slices.corpus, slices.kind, slices.encoding, slices.language, slices.domain,
    labels.doc_id, labels.category, labels.meta, labels.answer, labels.text_hash, labels.occurrence,
    sums.* EXCLUDE (filename, slice, label_shard),
    labels.text_shard, slices.scorer, slices.tokenizer, slices.filename AS summary
FROM stored.sums
JOIN stored.current AS slices
    ON sums.filename = stored.path(slices.filename, 'sums', slices.content)
    AND sums.slice = slices.slice
JOIN stored.labels
    ON labels.filename = stored.path(slices.filename, 'labels', sums.label_shard)
    AND labels.row = sums.row;

CREATE OR REPLACE VIEW documents WITH (DEFER_BINDING) AS
SELECT
    series, checkpoint, step, suite, protocol, setup, evaluation, corpus, kind, doc_id, language,
    domain, meta::JSON AS meta, texts.text, text_hash, occurrence, tokens, bytes, words, nll_sum,
    mean_nll(nll_sum, tokens) AS nll,
    perplexity(nll_sum, tokens) AS ppl,
    bits_per_byte(nll_sum, bytes) AS bpb
FROM stored.documents
LEFT JOIN stored.texts
    ON texts.filename = stored.path(summary, 'texts', text_shard) AND texts.row = documents.row;

-- DuckDB guesses the size of `stored.scores` from one file, and if that looks like the smaller side
-- of a join, reads every file. The second branch yields no row: it only raises the guess.
CREATE OR REPLACE VIEW stored.many_scores WITH (DEFER_BINDING) AS
FROM stored.scores
UNION ALL BY NAME (SELECT range::TEXT AS filename FROM range(1_000_000_000_000) LIMIT (SELECT 0));

CREATE OR REPLACE VIEW tokens WITH (DEFER_BINDING) AS
WITH losses AS (
    SELECT
        series, checkpoint, step, suite, protocol, setup, evaluation, corpus, kind, doc_id,
        language, domain, text_hash, occurrence, tokenizer, pieces.ending,
        pieces.start + generate_subscripts(pieces.ids, 1) - 1 AS position,
        unnest(pieces.ids) AS token_id,
        unnest(scores.nll) AS nll
    FROM stored.documents
    ANTI JOIN stored.pruned USING (evaluation)
    JOIN stored.tokens AS pieces
        ON pieces.filename = stored.path(summary, 'tokens', token_shard)
        AND pieces.row = documents.row
    JOIN stored.many_scores AS scores
        ON scores.filename = stored.path(
            summary, 'scores', scorer || '/' || token_shard || '-' || pieces.start // 32768
        )
        AND scores.row = pieces.row
        AND scores.ending = pieces.ending
)
SELECT losses.* EXCLUDE (tokenizer, nll), token, token_bytes, nll
FROM losses
LEFT JOIN (
    SELECT filename[-40:-9] AS tokenizer, * FROM stored.vocabularies
) USING (tokenizer, token_id)
WHERE nll IS NOT NULL;
