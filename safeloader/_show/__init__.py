"""`show`: what a loader or a dataset hands over, as numbers, pictures and text. Training never imports this package."""
