-- Views are bound when used, not when created, which keeps connecting quick.

-- Sums and counts are stored. They are divided here, once.
CREATE OR REPLACE MACRO mean_nll(nll_sum, units) AS nll_sum / nullif(units, 0);
CREATE OR REPLACE MACRO perplexity(nll_sum, units) AS exp(mean_nll(nll_sum, units));
CREATE OR REPLACE MACRO bits_per_byte(nll_sum, bytes) AS mean_nll(nll_sum, bytes) / ln(2);

-- The path of a file beside an evaluation's own, spelled as DuckDB spells it. Joining on it lets
-- DuckDB skip every other file unopened.
CREATE OR REPLACE MACRO stored.path(summary, folder, name) AS
    summary[:-len('evaluations/.parquet') - 49] || folder || '/' || name || '.parquet';

-- A commit's name is 48 characters: 32 for its series, checkpoint, suite and protocol, then its
-- revision.
CREATE OR REPLACE VIEW stored.current_ids WITH (DEFER_BINDING) AS
SELECT max(parse_filename(file, true)) AS evaluation
FROM glob(coalesce(getvariable('pplflow_store'), '.') || '/evaluations/*.parquet')
GROUP BY parse_filename(file)[:32];

CREATE OR REPLACE VIEW stored.current WITH (DEFER_BINDING) AS
FROM stored.evaluations SEMI JOIN stored.current_ids USING (evaluation);

CREATE OR REPLACE VIEW evaluations WITH (DEFER_BINDING) AS
SELECT
    series, checkpoint, step, suite, protocol, setup, evaluation,
    evaluation NOT IN (FROM stored.current_ids) AS superseded,
    totals.* EXCLUDE (evaluation),
    empty_documents, new_tokens, weights, tokenizer, window_length, stride, dtype, temperature,
    sample_size, source, hub_revision, device, scoring_path, versions::JSON AS versions,
    written_at, started_at, committed_at
FROM stored.evaluations
JOIN (
    SELECT
        evaluation, sum(documents)::BIGINT AS documents, sum(tokens)::BIGINT AS tokens,
        sum(altered)::BIGINT AS altered_documents, sum(cut)::BIGINT AS cut_documents
    FROM stored.evaluations
    GROUP BY evaluation
) AS totals USING (evaluation)
WHERE slice = 0;

-- A failure counts until the checkpoint is scored as it then was, or as it has become since.
CREATE OR REPLACE VIEW failures WITH (DEFER_BINDING) AS
SELECT series, checkpoint, step, suite, source, error, written_at, failed_at
FROM stored.failures
ANTI JOIN (FROM stored.evaluations WHERE slice = 0) AS scored
    ON scored.suite = failures.suite
    AND scored.series = failures.series
    AND starts_with(scored.checkpoint || '@', failures.checkpoint || '@')
    AND scored.committed_at >= if(
        failures.written_at IS NULL, scored.committed_at, least(failures.written_at, failed_at)
    )
QUALIFY row_number() OVER (PARTITION BY checkpoint, suite ORDER BY failed_at DESC) = 1;

-- After a rollback a step is logged twice, and the later entry holds.
CREATE OR REPLACE VIEW training_log WITH (DEFER_BINDING) AS
SELECT series, step, name, arg_max(value, written_at) AS value
FROM stored.logs
GROUP BY series, step, name;
