"""Stock `transformers` models: one adapter per family, and their weights on disk. Knows no ranks and no datasets."""
