-- Where two checkpoints cut and scored text alike, so that the documents they share compare.
CREATE OR REPLACE MACRO stored.common_ground(baseline, candidate) AS TABLE
WITH ground AS (
    SELECT suite, protocol, corpus, encoding FROM stored.rows_of('stored.current', baseline)
    INTERSECT
    SELECT suite, protocol, corpus, encoding FROM stored.rows_of('stored.current', candidate)
)
SELECT unnest(
    coalesce(list(ground), error(format(
        '''{}'' and ''{}'' share no corpus under one suite, tokenizer and protocol: '
        || 'see the view evaluations', baseline, candidate
    ))),
    recursive := true
)
FROM ground;

-- A multiple-choice item's totals follow its label, which can change, so those are left out.
CREATE OR REPLACE MACRO document_changes(baseline, candidate) AS TABLE
SELECT
    suite, protocol, corpus, later.kind, later.doc_id, later.language, later.domain, later.meta,
    later.text, tokens, earlier.ppl AS baseline_ppl, later.ppl,
    later.nll_sum - earlier.nll_sum AS nll_sum_change,
    perplexity(nll_sum_change, tokens) - 1 AS ppl_change
FROM stored.rows_of('documents', candidate) AS later
JOIN stored.rows_of('documents', baseline) AS earlier
    USING (suite, protocol, corpus, text_hash, occurrence, tokens, bytes)
JOIN stored.common_ground(baseline, candidate) USING (suite, protocol, corpus)
WHERE later.kind != 'choice';

-- One checkpoint's tokens. If some were pruned, a figure from the rest would pass for the whole.
CREATE OR REPLACE MACRO stored.tokens_of(wanted) AS TABLE
FROM stored.rows_of('tokens', wanted)
ANTI JOIN (
    SELECT max(error(
        format('the token losses of ''{}'' were pruned: use the view documents', checkpoint)
    )::TEXT)
    FROM (FROM stored.current WHERE slice = 0 AND checkpoint = wanted)
    SEMI JOIN stored.pruned USING (evaluation)
) AS guard(checkpoint) USING (checkpoint);

CREATE OR REPLACE MACRO token_changes(baseline, candidate) AS TABLE
SELECT
    suite, protocol, corpus, later.kind, later.doc_id, later.language, later.domain, ending,
    position, token_id, later.token, earlier.nll AS baseline_nll, later.nll,
    later.nll::DOUBLE - earlier.nll AS nll_change
FROM stored.tokens_of(candidate) AS later
JOIN stored.tokens_of(baseline) AS earlier
    USING (suite, protocol, corpus, text_hash, occurrence, ending, position, token_id)
JOIN stored.common_ground(baseline, candidate) USING (suite, protocol, corpus);
