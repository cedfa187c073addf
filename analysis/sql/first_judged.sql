SELECT series, suite, checkpoint, epoch(min(judged_at)) AS judged_at
FROM stored.verdicts
GROUP BY ALL
