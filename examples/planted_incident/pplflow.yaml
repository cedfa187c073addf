# demo.py copies this file beside the text and the checkpoints that it makes.
name: five-languages
store: store
corpora:
  - {name: held-out, path: held-out.jsonl}
series:
  - {name: tiny, checkpoints: tiny/checkpoint-*}
