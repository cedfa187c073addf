# An example for `pplflow serve`. Paths are relative to this file.
name: pretrain
store: store
report: pretrain.html

corpora:
  - {name: news, path: data/news/*.jsonl.gz, language_field: meta.lang}
  - {name: wiki, dataset: Salesforce/wikitext, subset: wikitext-2-raw-v1, split: test, language: en}

series:
  - name: run-7
    checkpoints: runs/7/checkpoint-*
    max_age_hours: 36 # a night fails when the newest checkpoint is older

scoring: {window: 1024, stride: 512}
schedule: {cron: "0 2 * * *", timezone: Europe/Berlin}
