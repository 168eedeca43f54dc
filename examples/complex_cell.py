"""Fit a Volterra model to a macaque complex cell, and draw the filters that it finds.

    python examples/complex_cell.py [--out complex-cell]

The stimulus is 24 flickering bars. A complex cell answers to bright and dark bars alike, so order 1
predicts little and order 2 much. The first 14 blocks are fitted and the last 4 held out, once
through Python and once from complex_cell.toml. As a control, each held-out block of spikes is set
against another block's bars.

Data: Rust et al. (2005), through the Pillow lab's repository subunit_mele.
"""

import argparse
import shutil
from pathlib import Path

import pandas as pd

import calcarine as cal

RATE, BLOCKS, FITTED = 100, 18, 14


def read_blocks(path: Path) -> list[cal.Run]:
    bars = cal.read_array(path, RATE, key="stim")
    spikes = cal.read_array(path, RATE, key="spikes_per_frm", time_axis=1, kind="counts")
    size = len(bars) // BLOCKS
    blocks = [slice(size * block, size * (block + 1)) for block in range(BLOCKS)]
    return [cal.Run(bars[block], spikes[block]) for block in blocks]


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("complex-cell"))
    (out := parser.parse_args(argv).out).mkdir(parents=True)
    runs = read_blocks(cal.fetch_dataset("v1_rust2005", out) / "544l029.p21_stc.mat")
    train, test = runs[:FITTED], runs[FITTED:]

    model = cal.Encoder(cal.Raw(), cal.Lags(0, 0.13), cal.BoostedVolterra(order=2)).fit(train)
    orders = cal.score_orders(model, test)
    orders.plot().savefig(out / "orders.png")
    cal.volterra(model).components(2).plot().savefig(out / "filters.png")

    cal.fit_study(shutil.copy(Path(__file__).with_suffix(".toml"), out))
    table = pd.read_csv(out / "complex_cell-results/scores.tsv", sep="\t")

    def from_zero(stream: cal.Stream) -> cal.Stream:
        return cal.Stream.from_array(stream.read(), RATE, kind=stream.kind)

    others = [
        cal.Run(from_zero(test[k - 1].stimulus), from_zero(test[k].response))
        for k in range(len(test))
    ]
    figures = {
        "order 1": float(orders.r[0, 0]),
        "order 2": float(orders.r[1, 0]),
        "study file": float(table.r[0]),
        "other bars": float(model.score(others).r[0]),
    }
    print("\nHeld-out r of the complex cell of Rust et al. (2005):")
    for name, r in figures.items():
        print(f"  {name:<12}{r:6.3f}")
    return figures


if __name__ == "__main__":
    main()
