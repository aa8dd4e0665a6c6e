"""The public loader, the fetcher that makes its batches, and the iterator that hands them to the training loop."""
