"""From a training step that fails, or turns NaN, back to its sample."""
