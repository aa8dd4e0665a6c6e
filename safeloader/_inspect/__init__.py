"""What `show` and `profile` share, to run a loader's parts without changing them. Training never imports it.

`given` takes a loader apart, and `untouched` puts back the state of its parts.
"""
