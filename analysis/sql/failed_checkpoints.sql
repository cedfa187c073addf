SELECT
    series, suite, checkpoint, step, error, coalesce(written_at, failed_at) AS written_at, failed_at
FROM failures
WHERE $series IS NULL OR series = $series
