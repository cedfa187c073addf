-- A checkpoint is judged again when its history changes, and the later verdict holds.
CREATE OR REPLACE VIEW stored.latest_verdicts WITH (DEFER_BINDING) AS
FROM stored.verdicts
QUALIFY row_number() OVER (
    PARTITION BY series, suite, checkpoint, corpus, language, domain, metric
    ORDER BY judged_at DESC
) = 1;

CREATE OR REPLACE VIEW verdicts WITH (DEFER_BINDING) AS
SELECT
    series, checkpoint, step, suite, protocol, setup, evaluation, corpus, language, domain, metric,
    verdict, reason, change, detectable, last_good, last_good_step, judged_at
FROM stored.latest_verdicts;
