-- `judged` is what the rule says now. Only what it did not say last time is news.
FROM judged
WHERE NOT EXISTS (
    FROM stored.latest_verdicts AS said
    WHERE (said.series, said.suite, said.checkpoint) = (judged.series, judged.suite, judged.checkpoint)
        AND (said.corpus, said.language, said.domain) = (judged.corpus, judged.language, judged.domain)
        AND (said.metric, said.evaluation) = (judged.metric, judged.evaluation)
        AND said.verdict = judged.verdict
        AND said.change IS NOT DISTINCT FROM judged.change
)
