"""A reward for a model with random weights. It differs between completions, so no row is spared its update."""


def even_share(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [sum(token % 2 == 0 for token in tokens) / len(tokens) for tokens in completion_ids]
