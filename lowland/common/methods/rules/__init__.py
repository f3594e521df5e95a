"""Update rules: each picks where the gradient of the loss is taken."""
