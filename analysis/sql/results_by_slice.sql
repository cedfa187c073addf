SELECT
    checkpoint,
    window_length || '/' || stride AS window,
    language,
    if(kind = 'chat', domain || ' (chat)', domain) AS domain,
    sum(tokens)::BIGINT AS tokens,
    bits_per_byte(sum(nll_sum), sum(bytes)) AS bpb,
    perplexity(sum(nll_sum), sum(tokens)) AS ppl
FROM stored.current
WHERE list_contains($contents, content) AND kind IN ('text', 'chat')
GROUP BY ALL
ORDER BY language, domain, checkpoint
