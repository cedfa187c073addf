SELECT series, step, source FROM stored.evaluations WHERE slice = 0 AND suite = $suite
UNION
SELECT series, step, source FROM stored.failures WHERE suite = $suite
