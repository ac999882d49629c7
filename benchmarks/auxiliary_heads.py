"""Do auxiliary heads speed up early training? LeNet, and GoogLeNet with and without them.

python benchmarks/auxiliary_heads.py FASHION_MNIST_FOLDER

Each network compiles once, and trains from each seed. The table gives the mean test accuracy, and
the standard deviation over the seeds.
"""

import argparse
import sys
from contextlib import closing
from itertools import islice

import numpy as np

import flax_inception as fi
from flax_inception.data.augmentation import Augmentation
from flax_inception.data.batches import eval_batches, train_batches
from flax_inception.data.datasets import open_dataset
from flax_inception.training.loop import STATISTICS_BATCHES
from flax_inception.training.plan import fit_to_devices, make_plan
from flax_inception.training.recipes import RECIPES
from flax_inception.training.replicas import Replicas
from flax_inception.training.statistics import settled_variables
from flax_inception.training.step import Learner

NETWORKS = {
    "LeNet": ("lenet", {}),
    "GoogLeNet": ("googlenet_bn", {"aux_heads": False}),
    "GoogLeNet with auxiliary heads": ("googlenet_bn", {"aux_heads": True}),
}


def accuracies(plan, replicas, seed, stops):
    """One run's test accuracy after each of the steps in `stops`."""
    learner, recipe, dataset = replicas.learner, plan.recipe, plan.dataset

    def training():
        return train_batches(
            dataset.train, plan.preprocessing, recipe.augmentation, recipe.batch_size, seed
        )

    state = replicas.replicate(learner.first_state(learner.initialise(seed), seed))
    with closing(training()) as first, closing(training()) as batches:
        sample = list(islice(first, STATISTICS_BATCHES))
        for steps in np.diff(stops, prepend=0):
            stretch = islice(batches, steps)
            while call := list(islice(stretch, replicas.capacity)):
                state, _ = replicas.train(state, replicas.stage(call))
            variables = settled_variables(replicas, replicas.fetch(state), sample)
            tests = eval_batches(dataset.held_out, plan.preprocessing, recipe.batch_size)
            yield replicas.evaluate(variables, tests).summary()["top1"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    arguments = parser.parse_args()
    fi.setup()

    dataset, steps = open_dataset(arguments.data), arguments.steps
    recipe = RECIPES["fashion_mnist"].override(
        steps=steps,
        batch_size=64,
        learning_rate=5e-3,
        augmentation=Augmentation(flip=True),
        options={"width": 0.25},
    )
    stops = [steps // 6, steps]
    print("| Network |", " | ".join(f"After {stop} steps" for stop in stops), "|")
    print("|---" * (len(stops) + 1) + "|")
    for title in arguments.networks:
        name, options = NETWORKS[title]
        plan = make_plan(name, dataset, recipe, None, options)
        learner = Learner(plan.module, recipe, plan.preprocessing, len(dataset.train))
        replicas = Replicas(learner, fit_to_devices(recipe, None, chosen=True)[1])
        runs = []
        for seed in range(arguments.seeds):
            runs.append(list(accuracies(plan, replicas, seed, stops)))
            print(f"{title}, seed {seed}: {runs[-1]}", file=sys.stderr)
        cells = (f"{c.mean():.1f}% ± {c.std(ddof=1):.1f}" for c in 100 * np.transpose(runs))
        print(f"| {title} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
