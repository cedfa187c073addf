SELECT series, suite, checkpoint, error FROM failures ORDER BY failed_at DESC
