CREATE OR REPLACE MACRO stored.run_start(position, width) AS
    if(width >= 1, position // width::BIGINT * width::BIGINT, error('a width is at least 1'));

CREATE OR REPLACE MACRO loss_by_position(scored, width := 1) AS TABLE
SELECT
    series, checkpoint, step, suite, protocol, setup, corpus,
    stored.run_start(position, width) AS first_position,
    count(*) AS tokens,
    sum(nll) AS nll_sum,
    perplexity(nll_sum, tokens) AS ppl
FROM stored.tokens_of(scored)
WHERE kind = 'text'
GROUP BY series, checkpoint, step, suite, protocol, setup, corpus, first_position;

CREATE OR REPLACE MACRO segments(scored, width) AS TABLE
SELECT
    series, checkpoint, step, suite, protocol, setup, corpus, doc_id, language, domain,
    stored.run_start(position, width) AS first_position,
    count(*) AS tokens,
    sum(nll) AS nll_sum,
    perplexity(nll_sum, tokens) AS ppl,
    -- A segment's edge can cut a character in two.
    decode(unhex(string_agg(hex(token_bytes), '' ORDER BY position)), 'replace') AS text
FROM stored.tokens_of(scored)
WHERE kind = 'text'
GROUP BY
    series, checkpoint, step, suite, protocol, setup, corpus, doc_id, language, domain, text_hash,
    occurrence, first_position;

-- A token is repeated if it ends a run of `length` tokens that its document has had before.
CREATE OR REPLACE MACRO repetition(scored, length := 8) AS TABLE
WITH runs AS (
    SELECT
        series, checkpoint, step, suite, protocol, setup, corpus, doc_id, language, domain,
        position, nll,
        hash(evaluation, corpus, text_hash, occurrence) AS document,
        hash(list(token_id) OVER (
            PARTITION BY document ORDER BY position ROWS length - 1 PRECEDING
        )) AS run
    FROM stored.tokens_of(scored)
    WHERE kind = 'text' AND if(length >= 1, true, error('a length is at least 1'))
),
marked AS (
    SELECT *, position > min(position) OVER (PARTITION BY document, run) AS repeated FROM runs
)
SELECT
    series, checkpoint, step, suite, protocol, setup, corpus, doc_id, language, domain,
    count(*) AS tokens,
    avg(repeated::INTEGER) AS repeated_share,
    exp(avg(nll)) AS ppl,
    exp(avg(nll) FILTER (NOT repeated)) AS fresh_ppl
FROM marked
GROUP BY
    series, checkpoint, step, suite, protocol, setup, corpus, doc_id, language, domain, document;
