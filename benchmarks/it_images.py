"""What alignment does on the 92 images of Kriegeskorte et al. (2008) and Kiani et al. (2007).

Give the folders of aligned networks, such as one aligned on V4 and its shuffled control. Each is
compared with the network that it started from. Nothing here is tuned:

- agreement is Spearman's ρ between correlation distances and monkey or human IT's, in the aligned
  layer and in the final pooling;
- the probe reads the final pooling with Brain-Score's penalty, on six categories, in five folds;
- the attacks are the paper's, one four times as strong, and one under L2.

Intervals are 95% paired bootstraps over images. They do not cover the choice of a training seed,
or the fitting of the probe.
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from harness import Report, parser
from scipy.io import loadmat
from scipy.spatial.distance import squareform

import calcarine as cal
from encoding.alignment.evaluation.image_sets import resized_set
from encoding.alignment.evaluation.probe import final_pooling
from encoding.alignment.networks.saving import alignment_of, network_hash

FILE = "it_92images/Kriegeskorte_Neuron2008_supplementalData.mat"
ATTACKS = {
    "L∞ 1/1020": (1 / 1020, "linf"),
    "L∞ 1/255": (1 / 255, "linf"),
    "L2 1/8": (1 / 8, "l2"),
}


def read(path: Path) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    content = loadmat(path, simplify_cells=True)
    stimuli, (monkey, human) = content["stimuli_92objs"], content["RDMs_mIT_hIT_fig1"]
    assert monkey["name"].startswith("mIT") and human["name"].startswith("hIT")
    matrices = {"monkey IT": squareform(monkey["RDM"]), "human IT": squareform(human["RDM"])}
    images, labels = (np.array([each[key] for each in stimuli]) for key in ("image", "category"))
    return images, labels, matrices


def agreement(model: np.ndarray, brain: np.ndarray, rows: np.ndarray) -> float:
    # An image drawn twice is no pair.
    pairs = np.where(rows[:, None] == rows, np.nan, brain[np.ix_(rows, rows)])
    return cal.compare_rdms(model[np.ix_(rows, rows)], pairs)


def show(report: Report, title: str, draws: dict[str, np.ndarray], chance: str) -> None:
    """`draws` has each network's figure on all the images, and then on each resample."""
    report.row(title, f"chance: {chance}")
    for name, values in draws.items():
        figure = "{:.3f} [{:.3f}, {:.3f}]".format(
            values[0], *np.percentile(values[1:], [2.5, 97.5])
        )
        if name != "start":
            change = values - draws["start"]
            low, high = np.percentile(change[1:], [2.5, 97.5])
            figure += f", change {change[0]:+.3f} [{low:+.3f}, {high:+.3f}]"
        report.row(f"  {name}", figure)


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("networks", nargs="+", help="folders of aligned networks")
    arguments.add_argument("--start", default="microsoft/resnet-18", help="what they started from")
    arguments.add_argument("--data", default=os.environ.get("CALCARINE_DATA"), help=f"holds {FILE}")
    options = arguments.parse_args(argv)
    if not options.data or not (path := Path(options.data) / FILE).exists():
        print(f"Skipped: --data or CALCARINE_DATA must name the folder that holds {FILE}")
        return 0
    networks: dict[str, Any] = {"start": cal.load_network(options.start)}
    networks |= {folder: cal.load_network(folder) for folder in options.networks}
    records = [alignment_of(networks[folder]) for folder in options.networks]
    if any(
        each.get("start", {}).get("hash") != network_hash(networks["start"]) for each in records
    ):
        arguments.error(f"not every network was aligned from {options.start}; give --start")
    if len({(each["layer"], each["rows"]) for each in records}) > 1:
        arguments.error("the networks were aligned at different layers or sizes; run each alone")
    layer, size = records[0]["layer"], 32 if options.quick else records[0]["rows"]
    layers = [layer, final_pooling(networks["start"])]
    images, labels, brains = read(path)
    test = resized_set(cal.ImageSet("92 images", images, labels=labels), size)
    rng, resamples, count = np.random.default_rng(0), 20 if options.quick else 1000, len(images)
    samples = [np.arange(count), *rng.integers(count, size=(resamples, count))]
    report = Report(f"92 images at {size} pixels", options.quick)
    rho, r = (cal.compare_rdms(*brains.values(), method) for method in ("spearman", "pearson"))
    report.row("Monkey IT against human IT", f"{rho:.3f} (Pearson's r {r:.3f})")

    features = {
        name: cal.activations(network, layers, test.images, device=options.device)
        for name, network in networks.items()
    }
    for each in layers:
        models = {name: cal.rdm(found[each]) for name, found in features.items()}
        for area, brain in brains.items():
            orders = (rng.permutation(count) for _ in range(resamples))
            null = [cal.compare_rdms(models["start"][np.ix_(o, o)], brain) for o in orders]
            draws = {
                name: np.array([agreement(model, brain, rows) for rows in samples])
                for name, model in models.items()
            }
            show(
                report, f"{each} against {area}", draws, f"95% under {np.quantile(null, 0.95):.3f}"
            )

    chosen = list(ATTACKS)[: 1 if options.quick else None]
    attacks = {title: cal.PGD(*ATTACKS[title]) for title in chosen}
    outcomes = {
        name: cal.evaluate_network(
            network, layer, test, attacks=attacks.values(), device=options.device
        ).outcomes
        for name, network in networks.items()
    }
    shuffled = cal.ImageSet("shuffled", test.images, labels=rng.permutation(labels))
    control = cal.evaluate_network(networks["start"], layer, shuffled, attacks=()).table.iloc[0]
    chance = f"{control.chance:.3f}; with labels shuffled, {control.value:.3f}"
    for title, attack in {"no attack": "", **{k: v.name for k, v in attacks.items()}}.items():
        draws = {
            name: table.correct[table.attack == attack].to_numpy()[np.array(samples)].mean(axis=1)
            for name, table in outcomes.items()
        }
        show(report, f"Probe accuracy, {title}", draws, chance)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
