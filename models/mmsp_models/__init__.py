"""Stock `transformers` models: their families, layers and weights on disk. Knows no ranks and no datasets."""
