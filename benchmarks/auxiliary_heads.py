"""Do auxiliary heads speed up early training? LeNet, and GoogLeNet with and without them.

python benchmarks/auxiliary_heads.py FASHION_MNIST_FOLDER

Each network compiles once, and trains from each seed. The table gives the mean test accuracy, and
the standard deviation over the seeds.
"""

import argparse
import sys
from contextlib import closing
from itertools import islice

import jax
import numpy as np

import flax_inception as fi
from flax_inception.data.augmentation import Augmentation
from flax_inception.data.batches import eval_batches, train_batches
from flax_inception.data.datasets import open_dataset
from flax_inception.training.batch_stats import recompute_batch_stats
from flax_inception.training.data_parallel import DataParallel
from flax_inception.training.devices import fit_to_devices
from flax_inception.training.evaluation import evaluate
from flax_inception.training.inputs import BATCH_STATS_BATCHES
from flax_inception.training.planning import make_plan
from flax_inception.training.recipes import RECIPES

NETWORKS = {
    "LeNet": ("lenet", {}),
    "GoogLeNet": ("googlenet_bn", {"aux_heads": False}),
    "GoogLeNet with auxiliary heads": ("googlenet_bn", {"aux_heads": True}),
}


def accuracies(plan, parallel, state, seed, stops):
    """One run's test accuracy after each of the steps in `stops`."""
    recipe, dataset = plan.recipe, plan.dataset

    def training():
        return train_batches(
            dataset.train, plan.preprocessing, recipe.augmentation, recipe.batch_size, seed
        )

    state = parallel.replicate(state)
    with closing(training()) as first, closing(training()) as batches:
        sample = [batch.images for batch in islice(first, BATCH_STATS_BATCHES)]
        for steps in np.diff(stops, prepend=0):
            for batch in islice(batches, steps):
                state, metrics, _ = parallel.train_step(state, parallel.shard(batch[:2]))
                jax.block_until_ready(metrics)  # many queued collectives deadlock XLA's CPU runtime
            model = recompute_batch_stats(parallel, state, sample)
            tests = eval_batches(dataset.held_out, plan.preprocessing, recipe.batch_size)
            yield evaluate(parallel, model, tests).summary()["top1"]


def first_states(plan, seeds):
    """They share their functions, so that one compiled step serves them all."""
    states = [
        plan.create_state(plan.initialise(seed)).replace(seed=np.int32(seed)) for seed in seeds
    ]
    return [jax.tree.structure(states[0]).unflatten(jax.tree.leaves(state)) for state in states]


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
        devices = fit_to_devices(recipe, None, chosen=True)[1]
        parallel = DataParallel(recipe, plan.preprocessing, devices)
        runs = []
        for seed, state in enumerate(first_states(plan, range(arguments.seeds))):
            runs.append(list(accuracies(plan, parallel, state, seed, stops)))
            print(f"{title}, seed {seed}: {runs[-1]}", file=sys.stderr)
        cells = (f"{c.mean():.1f}% ± {c.std(ddof=1):.1f}" for c in 100 * np.transpose(runs))
        print(f"| {title} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
