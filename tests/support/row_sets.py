import copy

import datasets


def as_a_dataset(rows):
    """Hands out these rows with the very cells that they hold, which Arrow would convert. `row` is each one's place."""

    def columns(batch):
        chosen = [rows[place] | {"prompt": copy.deepcopy(rows[place]["prompt"])} for place in batch["row"]]
        return {name: [row[name] for row in chosen] for name in chosen[0]}

    return datasets.Dataset.from_dict({"row": range(len(rows))}).with_transform(columns)
