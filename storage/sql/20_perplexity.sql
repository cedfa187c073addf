CREATE OR REPLACE MACRO stored.with_ratios(totals) AS TABLE
SELECT
    *,
    mean_nll(nll_sum, tokens) AS nll,
    perplexity(nll_sum, tokens) AS ppl,
    bits_per_byte(nll_sum, bytes) AS bpb,
    perplexity(nll_sum, words) AS word_ppl
FROM query_table(totals);

-- Pool slices by the named columns. Only plain text is pooled across corpora.
CREATE OR REPLACE MACRO stored.pooled(labels) AS TABLE
WITH totals AS (
    SELECT
        COLUMNS(['series', 'checkpoint', 'step', 'suite', 'protocol', 'setup'] || labels),
        sum(documents)::BIGINT AS documents,
        sum(tokens)::BIGINT AS tokens,
        sum(bytes)::BIGINT AS bytes,
        sum(words)::BIGINT AS words,
        sum(nll_sum) AS nll_sum
    FROM stored.current
    WHERE kind = 'text' OR list_contains(labels, 'corpus')
    GROUP BY ALL
)
FROM stored.with_ratios(totals);

CREATE OR REPLACE VIEW ppl_by_checkpoint WITH (DEFER_BINDING) AS FROM stored.pooled([]);
CREATE OR REPLACE VIEW ppl_by_corpus WITH (DEFER_BINDING) AS FROM stored.pooled(['corpus', 'kind']);
CREATE OR REPLACE VIEW ppl_by_language WITH (DEFER_BINDING) AS FROM stored.pooled(['language']);
CREATE OR REPLACE VIEW ppl_by_domain WITH (DEFER_BINDING) AS FROM stored.pooled(['domain']);

CREATE OR REPLACE VIEW slices WITH (DEFER_BINDING) AS
WITH totals AS (
    SELECT
        series, checkpoint, step, suite, protocol, setup, evaluation, corpus, kind, encoding,
        language, domain, documents, tokens, bytes, words, nll_sum
    FROM stored.current
)
FROM stored.with_ratios(totals);
