"""The change in accuracy, mAP and descriptors from float32 to int8, on training shapes."""

import argparse

from gluon_car import Model
from gluon_car.data.loader import load_dataset
from gluon_car.data.selection import DatasetSource, Selection
from gluon_car.evaluation.calibration import compare_predictions
from gluon_car.evaluation.classification import predict_dataset


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--params", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--shapes", type=int, default=1000)
    arguments = parser.parse_args()
    dataset = load_dataset(DatasetSource(arguments.data), Selection())
    samples = dataset.get_split("train")
    samples = samples[:: max(len(samples) // arguments.shapes, 1)]
    predictions = [
        predict_dataset(Model(arguments.params, precision=precision), dataset, samples)
        for precision in ("int8", "float32")
    ]
    metrics = compare_predictions(*predictions)
    print(f"{len(samples)} shapes:", {name: round(value, 5) for name, value in metrics.items()})


if __name__ == "__main__":
    main()
