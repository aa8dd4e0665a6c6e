"""Reading samples, and what a worker shares with the main process: its status, its buffers and its batches."""
