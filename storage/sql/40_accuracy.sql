CREATE OR REPLACE MACRO share_stderr(hits, items) AS
    sqrt(hits / items * (1 - hits / items) / nullif(items - 1, 0));

-- `item_ppl` is per right ending rather than per token, as LAMBADA's is published.
CREATE OR REPLACE MACRO stored.with_shares(totals) AS TABLE
SELECT
    * EXCLUDE (correct, correct_norm, correct_ppl, tokens, nll_sum),
    correct / nullif(labelled, 0) AS acc,
    correct_norm / nullif(labelled, 0) AS acc_norm,
    correct_ppl / nullif(labelled, 0) AS acc_ppl,
    share_stderr(correct, labelled) AS acc_stderr,
    share_stderr(correct_norm, labelled) AS acc_norm_stderr,
    share_stderr(correct_ppl, labelled) AS acc_ppl_stderr,
    perplexity(nll_sum, tokens) AS ppl,
    perplexity(nll_sum, labelled) AS item_ppl
FROM query_table(totals);

CREATE OR REPLACE VIEW accuracy WITH (DEFER_BINDING) AS
WITH totals AS (
    SELECT
        series, checkpoint, step, suite, protocol, setup, corpus, kind,
        sum(documents)::BIGINT AS items,
        sum(COLUMNS(['labelled', 'cut', 'correct', 'correct_norm', 'correct_ppl', 'tokens']))::BIGINT,
        sum(nll_sum) AS nll_sum
    FROM stored.current
    WHERE kind IN ('choice', 'completion')
    GROUP BY ALL
)
FROM stored.with_shares(totals);

CREATE OR REPLACE VIEW accuracy_by_category WITH (DEFER_BINDING) AS
WITH totals AS (
    SELECT
        series, checkpoint, step, suite, protocol, setup, corpus, kind, category,
        count(*) AS items,
        count(correct) AS labelled,
        sum(COLUMNS(['cut', 'correct', 'correct_norm', 'correct_ppl', 'tokens'])::BIGINT)::BIGINT,
        sum(nll_sum) AS nll_sum
    FROM stored.documents
    WHERE kind IN ('choice', 'completion')
    GROUP BY ALL
)
FROM stored.with_shares(totals);

CREATE OR REPLACE VIEW predictions WITH (DEFER_BINDING) AS
SELECT
    series, checkpoint, step, suite, protocol, setup, evaluation, corpus, kind, doc_id, language,
    domain, category, meta::JSON AS meta, text_hash, occurrence, answer, ending_nll, ending_tokens,
    prediction, prediction_norm, prediction_ppl, correct, correct_norm, correct_ppl, cut
FROM stored.documents
WHERE kind IN ('choice', 'completion');
