-- One ensemble for each setup that all its members have. A broken member gets no weight.
CREATE OR REPLACE MACRO ensemble_weights(members) AS TABLE
WITH complete AS (
    SELECT suite, protocol, setup, checkpoint, tokens, ppl
    FROM query_table(if(len(members) > 0, 'ppl_by_checkpoint', error('give a list of checkpoints')))
    WHERE list_contains(members, checkpoint)
    QUALIFY count(*) OVER (PARTITION BY suite, protocol, setup) = list_unique(members)
),
checked AS (
    SELECT unnest(
        coalesce(list(complete), error(format(
            '{} were not all scored on plain text with one setup: see the view ppl_by_checkpoint',
            members::VARCHAR
        ))),
        recursive := true
    )
    FROM complete
)
SELECT
    *,
    if(isfinite(ppl), 1 / ppl, 0) / coalesce(
        sum(1 / ppl) FILTER (isfinite(ppl)) OVER (PARTITION BY suite, protocol, setup),
        error('every member is broken: see the view ppl_by_checkpoint')
    ) AS weight
FROM checked;

-- The members' probabilities are mixed token by token. The lowest loss is factored out of the sum,
-- so that no probability rounds to zero.
CREATE OR REPLACE MACRO ensemble_perplexity(members) AS TABLE
WITH weights AS (FROM ensemble_weights(members) WHERE weight > 0),
expected AS (
    SELECT suite, protocol, setup, min(ppl) AS best_member_ppl, sum(tokens) AS losses
    FROM weights
    GROUP BY ALL
),
terms AS (
    SELECT suite, protocol, setup, list(nll - ln(weight)) AS terms
    FROM weights
    JOIN tokens USING (suite, protocol, setup, checkpoint)
    WHERE kind = 'text' AND list_contains(members, checkpoint)
    GROUP BY suite, protocol, setup, corpus, text_hash, occurrence, position
),
mixed AS (
    SELECT
        suite, protocol, setup, count(*) AS tokens, sum(len(terms)) AS losses,
        sum(
            list_min(terms) - ln(list_sum([exp(list_min(terms) - term) FOR term IN terms]))
        ) AS nll_sum
    FROM terms
    GROUP BY ALL
)
SELECT suite, protocol, setup, tokens, nll_sum, perplexity(nll_sum, tokens) AS ppl, best_member_ppl
FROM expected
LEFT JOIN mixed USING (suite, protocol, setup)
WHERE if(
    mixed.losses = expected.losses, true, error('the token losses of a member were pruned')
);
