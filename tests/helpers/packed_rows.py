"""Reads the examples back out of packed rows."""


def unpacked(features):
    for row in range(len(features["inputs"])):
        for number in range(1, features["inputs_segmentation"][row].max() + 1):
            example = []
            for name in ("inputs", "targets"):
                chosen = features[f"{name}_segmentation"][row] == number
                assert features[f"{name}_position"][row][chosen].tolist() == list(
                    range(chosen.sum())
                )
                example.append(tuple(features[name][row][chosen].tolist()))
            yield tuple(example)
