-- DuckDB binds a macro as it is created, at every connect, which takes up to 40 ms in a big store.
-- It gives up, at no cost, when the first table depends on an argument. So from here on every macro
-- starts from `query_table`.

-- One checkpoint's rows of a view. A misspelt name must not read as "no rows".
CREATE OR REPLACE MACRO stored.rows_of(view_name, wanted) AS TABLE
FROM query_table(if(wanted IS NULL, error('give the name of a checkpoint'), view_name))
ANTI JOIN (
    -- DuckDB may skip one side of a join when the other is empty, but never an aggregate's input.
    SELECT max(error(format('no checkpoint is named ''{}'': see the view evaluations', name))::TEXT)
    FROM (SELECT wanted AS name EXCEPT SELECT checkpoint FROM stored.evaluations WHERE slice = 0)
) AS guard(checkpoint) USING (checkpoint)
WHERE checkpoint = wanted;

-- Each series' checkpoints in the order that `check` judges them, without those that a rollback
-- abandoned. analysis/lineage.py gives the reasons, and a test holds the two to one answer.
CREATE OR REPLACE MACRO stored.lineage(commits) AS TABLE
WITH RECURSIVE seen AS (
    SELECT
        series, checkpoint, arg_min(step, committed_at) AS step,
        arg_min(written_at, committed_at) AS written_at, min(committed_at) AS seen_at
    FROM query_table(commits)
    WHERE slice = 0
    GROUP BY series, checkpoint
),
suspects AS (
    SELECT
        series, back.written_at, back.seen_at,
        list(seen.checkpoint) AS behind,
        list(seen.checkpoint) FILTER (
            back.written_at >= seen.written_at + INTERVAL 1 HOUR OR back.written_at > seen.seen_at
        ) AS undone
    FROM (
        FROM seen
        WINDOW before AS (
            PARTITION BY series ORDER BY written_at, seen_at
            ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        )
        QUALIFY step BETWEEN min(step) OVER before AND max(step) OVER before
    ) AS back
    JOIN seen USING (series)
    WHERE back.step <= seen.step AND back.written_at > seen.written_at
    GROUP BY series, back.checkpoint, back.written_at, back.seen_at
),
-- Each round takes the first suspect that undoes a checkpoint which is still kept.
rollbacks(series, abandoned) AS (
    SELECT DISTINCT series, []::TEXT[] FROM suspects
    UNION ALL
    SELECT series, arg_min(abandoned || behind, (written_at, seen_at))
    FROM rollbacks
    JOIN suspects USING (series)
    WHERE NOT list_has_all(abandoned, undone)
    GROUP BY series
),
kept AS (
    SELECT
        *, coalesce(step, max(step) OVER (PARTITION BY series ORDER BY written_at), -1) AS follows
    FROM seen
    ANTI JOIN (SELECT unnest(abandoned) AS checkpoint FROM rollbacks) USING (checkpoint)
)
SELECT
    series, checkpoint,
    row_number() OVER (
        PARTITION BY series
        ORDER BY follows, step IS NULL, if(step IS NULL, seen_at, written_at), seen_at
    ) AS place
FROM kept;

-- The rows of a view. Those of one `curve` share setup and labels, or are of one document.
CREATE OR REPLACE MACRO stored.curves(figures) AS TABLE
SELECT
    *,
    struct_pack(
        *COLUMNS('^(series|suite|protocol|setup|corpus|language|domain|text_hash|occurrence)$')
    ) AS curve
FROM (
    FROM query_table(figures) JOIN stored.lineage('stored.evaluations') USING (series, checkpoint)
);

CREATE OR REPLACE MACRO changes(figures) AS TABLE
SELECT
    * EXCLUDE (curve, place),
    lag(checkpoint) OVER along AS previous,
    lag(step) OVER along AS previous_step,
    lag(ppl) OVER along AS previous_ppl,
    nll - lag(nll) OVER along AS nll_change,
    exp(nll_change) - 1 AS ppl_change
FROM stored.curves(figures)
WINDOW along AS (PARTITION BY curve ORDER BY place);

-- A loss that is not finite is never the best, and never a gain.
CREATE OR REPLACE MACRO early_stopping(figures, patience, min_gain := 0) AS TABLE
WITH judged AS (
    SELECT
        curve, checkpoint, step, ppl,
        if(isfinite(nll), nll, NULL) AS loss,
        row_number() OVER along AS number,
        loss < coalesce(
            min(loss) OVER (along ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 'inf'
        ) + ln(1 - min_gain) AS gained
    FROM stored.curves(figures)
    WINDOW along AS (PARTITION BY curve ORDER BY place)
)
SELECT
    unnest(curve),
    unnest(
        arg_min({best: checkpoint, best_step: step, best_ppl: ppl}, (loss, number))
        FILTER (loss IS NOT NULL)
    ),
    unnest(arg_max({newest: checkpoint, newest_step: step, newest_ppl: ppl}, number)),
    max(number) - coalesce(max(number) FILTER (gained), 0) AS without_gain,
    without_gain >= patience AS stop
FROM judged
GROUP BY curve;

-- Each row of the view counts the same, however many tokens it has. Losses are averaged, never
-- perplexities.
CREATE OR REPLACE MACRO macro_average(figures) AS TABLE
SELECT
    series, checkpoint, step, suite, protocol, setup,
    count(nll) AS members,
    avg(nll) AS macro_nll,
    exp(macro_nll) AS macro_ppl,
    avg(bpb) AS macro_bpb,
    perplexity(sum(nll_sum), sum(tokens)) AS micro_ppl
-- The empty row gives `kind` to the views that hold plain text only.
FROM (FROM query_table(figures) UNION ALL BY NAME SELECT 'text' AS kind WHERE false)
WHERE coalesce(kind, 'text') = 'text'
GROUP BY series, checkpoint, step, suite, protocol, setup;

CREATE OR REPLACE MACRO domain_adaptation(general, threshold := 1.2) AS TABLE
SELECT
    series, checkpoint, step, suite, protocol, setup, domain, ppl,
    max(ppl) FILTER (domain = general)
        OVER (PARTITION BY checkpoint, suite, protocol, setup) AS general_ppl,
    ppl / general_ppl AS ratio,
    if(ratio IS NULL, NULL, isfinite(general_ppl) AND ratio <= threshold) AS adapted
FROM query_table(if(general IS NULL, error('give the name of a domain'), 'ppl_by_domain'))
QUALIFY if(
    bool_or(domain = general) OVER (),
    domain != general,
    error(format('no plain text has the domain ''{}'': see the view ppl_by_domain', general))
);

-- What was logged after the baseline's step, up to the candidate's.
CREATE OR REPLACE MACRO training_between(baseline, candidate) AS TABLE
WITH span AS (
    SELECT
        any_value(series) AS series, min(step) AS first_step, max(step) AS last_step,
        arg_max(checkpoint, step) AS later, arg_max(written_at, step) AS later_written_at
    FROM (
        FROM stored.rows_of('stored.current', baseline)
        UNION ALL FROM stored.rows_of('stored.current', candidate)
    )
    HAVING if(
        count(DISTINCT checkpoint) FILTER (step IS NOT NULL) = 2 AND count(DISTINCT series) = 1,
        true,
        error(format(
            '''{}'' and ''{}'' are not two steps of one series', baseline, candidate
        ))
    )
),
-- If a rollback abandoned the later one, the same steps of the second attempt are not its past.
cutoff AS (
    SELECT coalesce(min(written_at), 'infinity') AS abandoned_at
    FROM span
    JOIN stored.evaluations USING (series)
    WHERE slice = 0 AND step <= last_step AND written_at > later_written_at
        AND later NOT IN (SELECT checkpoint FROM stored.lineage('stored.evaluations'))
),
logged AS (
    SELECT series, name, step, arg_max(value, written_at) AS value
    FROM span JOIN stored.logs USING (series), cutoff
    WHERE step > first_step AND step <= last_step AND written_at < abandoned_at
    GROUP BY series, name, step
)
SELECT
    series, name, count(*) AS entries,
    arg_min(value, step) AS first, arg_max(value, step) AS last,
    min(value) AS lowest, max(value) AS highest, arg_max(step, (value, -step)) AS highest_step
FROM logged
GROUP BY series, name;
