"""Spikes from the folders that Kilosort writes and Phy edits."""

import re
from pathlib import Path

import numpy as np

from streams.ephys.spikes import Spikes
from streams.ephys.store import SpikeStore
from streams.errors import InputError
from streams.io.arrays import read_array
from streams.io.tables.table import read_table

_SAMPLE_RATE = re.compile(r"^sample_rate[ \t]*=([^#\n]*)", re.MULTILINE)
_UNLABELLED = "unsorted"


def read_phy(folder: Path, sample_rate: float | None) -> Spikes:
    """Every cluster, with its `label`: the curator's if there is one, and otherwise Kilosort's."""
    if not (folder / "spike_times.npy").exists():
        raise InputError(f"{folder} has no spike_times.npy; give the folder that Kilosort wrote")
    # Curation splits and merges clusters, and leaves the templates as they were.
    curated = folder / "spike_clusters.npy"
    clusters = curated if curated.exists() else folder / "spike_templates.npy"
    times, codes = (read_array(path, 1) for path in (folder / "spike_times.npy", clusters))
    if len(times) != len(codes) or times.width != 1 or codes.width != 1:
        raise InputError(
            f"{folder}: spike_times.npy has shape {times.shape} but {clusters.name} has "
            f"{codes.shape}; they must come from one sorting"
        )
    if times.dtype.kind == "f" and (times.read(0, min(len(times), 1000)) % 1).any():
        if sample_rate != 1:
            raise InputError(
                f"{times.name} holds fractions, where Phy has whole samples; pass sample_rate=1 "
                "if they are seconds"
            )
    elif sample_rate is not None and sample_rate < 1000:
        raise InputError(f"{folder}: sample_rate is in Hz, such as 30000, and not {sample_rate:g}")
    store = SpikeStore.scan(times.source, codes.source, sample_rate or _stated_rate(folder))
    labels = _labels(folder / "cluster_KSLabel.tsv") | _labels(folder / "cluster_group.tsv")
    properties = {"label": np.array([labels.get(int(code), _UNLABELLED) for code in store.known])}
    return Spikes(store, store.known, tuple(map(str, store.known)), str(folder), None, properties)


def _stated_rate(folder: Path) -> float:
    """params.py is Python, and so could do anything. It is only ever searched as text."""
    path = folder / "params.py"
    if not path.is_file():
        raise InputError(f"{folder} has no params.py to give its sampling rate; pass sample_rate=")
    try:
        # Only a number is wanted, and MATLAB writes the paths beside it in any encoding.
        rate = float(_SAMPLE_RATE.findall(path.read_text("utf-8-sig", "replace"))[-1])
    except (IndexError, ValueError):
        rate = np.nan
    if not 1000 <= rate < np.inf:
        raise InputError(
            f"{path} has no line like `sample_rate = 30000.0`, with a plain number in Hz, and it "
            "is never run; pass sample_rate="
        )
    return rate


def _labels(path: Path) -> dict[int, str]:
    if not path.exists():
        return {}
    table = read_table(path, "table of clusters", header=True)
    at = table.column("cluster_id")
    clusters = table.numbers(at)
    table.require_finite(clusters, at, "give the cluster's number")
    # Kilosort writes its own labels as cluster_group.tsv too, under their own heading.
    named = next((name for name in ("group", "KSLabel") if table.find(name) is not None), "group")
    labels = zip(clusters, table.texts(table.column(named)), strict=True)
    return {int(cluster): label.casefold() for cluster, label in labels if label}
