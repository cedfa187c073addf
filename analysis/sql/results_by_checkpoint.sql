SELECT
    checkpoint,
    window_length || '/' || stride AS window,
    sum(documents)::BIGINT AS documents,
    sum(tokens)::BIGINT AS tokens,
    bits_per_byte(sum(nll_sum), sum(bytes)) AS bpb,
    perplexity(sum(nll_sum), sum(tokens)) AS ppl
FROM stored.current
WHERE list_contains($contents, content) AND kind = 'text'
GROUP BY checkpoint, series, step, window_length, stride
ORDER BY series, step, checkpoint
