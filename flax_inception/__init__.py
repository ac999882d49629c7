"""The Inception family for JAX and Flax.

    import flax_inception as fi

    model = fi.load("inception_v3.tv_in1k")
    model.predict(["cat.jpg"])

To do this                 Use
-------------------------  ---------------------------------------------------------------
open and run a model       load, Model, Ensemble, Preprocessing
build a network            create, GoogLeNet, Network, activations
build your own from parts  Conv, BatchNorm, InceptionBlock, NaiveInceptionBlock, Stack,
                           GridReduction, ScaledResidual, conv, bottleneck, two_threes,
                           asymmetric, halve
make any Flax CNN faster   accelerate, plain, setup
train or fine-tune         train, TrainingResult, Recipe, RECIPES, Augmentation,
                           open_dataset, Dataset
write your own loop        TrainState, train_step, classification_loss, across_devices
port, check and export     from_torch, to_torch, compare, Comparison, export
count and look inside      count, Cost, diagram, explain, grad_cam, activation_maps
score generated images     fid, generative_metrics, FIDFeatures, FIDStatistics
catch a mistake            UserError, UnreadableImage

`help(fi.load)`, and so on, gives each one's arguments and an example. Names load on first use, so
importing the package is instant and has no side effects.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
