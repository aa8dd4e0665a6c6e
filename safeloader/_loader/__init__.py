"""The loader. A sample flows one way: fetch, check, collate, transport, delivery."""
