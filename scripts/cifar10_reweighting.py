"""Fine-tune a CIFAR-10 classifier for a target in which one class makes up half of the images.

python scripts/cifar10_reweighting.py                    # a small CNN, for a CPU
python scripts/cifar10_reweighting.py --network resnet   # ResNet-9, for a GPU
"""

import argparse
import copy
import time

import lightning as L
import torch
import torch.nn.functional as F

import labelshift_torch as ls
from labelshift_torch.experiments import datasets, networks, splits, tweak_one
from labelshift_torch.experiments.batches import Batches

# epochs, batch size, learning rate
RECIPES = {"cnn": (6, 128, 0.005), "resnet": (32, 512, 0.006)}


class Classifier(L.LightningModule):
    """An ordinary module: nothing here knows about label shift."""

    def __init__(self, network, learning_rate):
        super().__init__()
        self.network, self.learning_rate = network, learning_rate

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_index):
        x, y = batch
        return F.cross_entropy(self(x), y)

    def validation_step(self, batch, batch_index):
        x, y = batch
        self.log("val_accuracy", (self(x).argmax(1) == y).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.4)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.learning_rate, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--network", choices=RECIPES, default="cnn")
    parser.add_argument("--folder", help="images in {train,test}/CLASS/, in place of the download")
    parser.add_argument("--seed", type=int, default=0, help="also picks the common class")
    args = parser.parse_args()
    epochs, batch_size, learning_rate = RECIPES[args.network]
    device = "cuda" if torch.cuda.is_available() else "cpu"

    started = time.perf_counter()
    try:
        data = (
            datasets.load_folder(args.folder)
            if args.folder
            else datasets.load_torchvision("cifar10")
        )
    except ValueError as error:
        parser.error(str(error) if args.folder else "could not download CIFAR-10; pass --folder")
    rows = splits.split(data, args.seed)
    true_mix = tweak_one(data.num_classes, 0.5, label=args.seed % data.num_classes).numpy()
    target_rows = rows.draw_target(data, true_mix, 10_000, args.seed)
    train = Batches(data, rows.train, device, batch_size, shuffle=True, augment=True)
    validation = Batches(data, rows.validation, device)
    unlabelled = Batches(data, target_rows, device, labelled=False)

    def fit(network, epochs, learning_rate, callbacks=()):
        L.seed_everything(args.seed + epochs, verbose=False)
        model = Classifier(copy.deepcopy(network).train(), learning_rate)
        trainer = L.Trainer(
            max_epochs=epochs,
            callbacks=list(callbacks),
            accelerator=device,
            devices=1,
            precision="bf16-mixed" if device == "cuda" else "32-true",
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
        )
        trainer.fit(model, train, validation)
        return model.network

    @torch.no_grad()
    def accuracy(network, test_rows, mix):
        network.to(device).eval()
        logits = torch.cat([network(x) for x, _ in Batches(data, test_rows, device)])
        return splits.accuracy_under(mix, logits.argmax(1).cpu().numpy(), data.labels[test_rows])

    L.seed_everything(args.seed, verbose=False)
    network = networks.NETWORKS[args.network](data.inputs.shape[1:], data.num_classes)
    base = fit(network, epochs, learning_rate)
    source_mix = splits.class_mix(data, rows.train)
    unshifted = accuracy(base, data.is_test, source_mix)
    seconds = time.perf_counter() - started

    callback = ls.LabelShiftCallback(target=unlabelled)  # the added line
    true_weights = ls.FixedWeights(true_mix / source_mix)
    results = {
        "before fine-tuning": base,
        "without weights": fit(base, 1, learning_rate / 5),
        "with LabelShiftCallback": fit(base, 1, learning_rate / 5, [callback]),
        "with the true weights": fit(base, 1, learning_rate / 5, [true_weights]),
    }

    error = abs(callback.estimate.target_prior.cpu().numpy() - true_mix).sum() / 2
    print(f"\nTest accuracy with no shift: {unshifted:.1%}, after {seconds:.0f} s")
    print(f"Total variation between the estimated and the true mix: {error:.3f}")
    print("Target accuracy, on images that neither training nor the estimate saw:")
    for name, network in results.items():
        print(f"  {name:25}{accuracy(network, rows.held_out, true_mix):.1%}")


if __name__ == "__main__":
    main()
