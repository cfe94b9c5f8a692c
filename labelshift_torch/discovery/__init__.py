"""Finding a step's logits and labels, and reading batches through them."""
