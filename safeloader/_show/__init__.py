"""`show`: what a loader or a dataset hands over, as numbers, pictures and text. Training never imports this package.

`api` runs three stages. `content` holds the values that the first two share, and `snapshot` those of the last two.

Loading, in `loading`: `given` reads the arguments, `choosing` picks the samples, and `fetching` loads them while
`watching` traces them. `collating` makes the batch, and `splitting` takes it apart into rows. `row_kinds` says what
each field is, and `dataset_facts` finds the normalizations and class names. So that nothing changes, `copies` copies
the samples, and `_inspect` puts back the state of the loader's parts.

Describing, in `describing`: `values` words the numbers. `sequences` finds the token ids, `vocabulary` reads them, and
`tokens` marks them. `drawing` chooses the pictures, which `images`, `masks`, `boxes` and `plots` draw with `planes`,
`brightness` and `palette`.

Laying out: `terminal` makes the text, `html` the page, and `sheet` the `.png`.
"""
