SELECT checkpoint, corpus, items, acc, acc_norm, acc_ppl, ppl, item_ppl
FROM accuracy
SEMI JOIN (FROM stored.current WHERE list_contains($contents, content))
    USING (checkpoint, suite, protocol)
ORDER BY corpus, series, step, checkpoint
