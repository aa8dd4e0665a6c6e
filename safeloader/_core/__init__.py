"""What every other package shares: findings, errors, options, the journal, and what samples and datasets look like."""
