"""A sweep's table as points: each network's measures, beside its neural similarity."""

import pandas as pd

from streams.errors import InputError

NETWORK = ["condition", "ratio", "seed"]
_NEURAL = {"similarity": "Ceiled CKA", "cka": "CKA", "rsa": "RSA"}
_NAMES = {**_NEURAL, "accuracy": "Probe accuracy", "adversarial accuracy": "PGD accuracy"}


def sweep_points(table: pd.DataFrame, by: str | None) -> pd.DataFrame:
    """The points that `draw_sweep` takes."""
    if by not in (None, "image_set", "animal", "categories"):
        raise InputError(f'by must be "image_set", "animal", "categories" or None, not {by!r}')
    whole = table[table["categories"] == "all"]
    neural = _neural_measure(whole)
    similarity = whole[whole["measure"] == neural]
    if by == "categories":
        table = table.assign(categories=_category_titles(table)).dropna(subset="categories")
    if by is None:
        parts = [""]
    else:
        parts = list(dict.fromkeys((similarity if by == "animal" else table)[by]))
    panels = []
    for part in parts:
        x, y, x_name = similarity, table if by == "categories" else whole, _NEURAL[neural]
        y = y[~y["measure"].isin(["similarity", "cka", neural])]
        if by in ("image_set", "animal") and (x[by] == part).any():
            x, x_name = x[x[by] == part], f"{x_name}, {part}"
        if by == "animal":
            # A measure with no row for this animal (the probe's, or behaviour) keeps all rows.
            own = y.loc[y["animal"] == part, "measure"]
            y = y[(y["animal"] == part) | ~y["measure"].isin(own)]
        elif by is not None:
            y = y[y[by] == part]
        across = _means(x).rename(columns={"value": "x"}).drop(columns="chance")
        for (measure, attack), rows in y.groupby(["measure", "attack"], sort=False):
            name = f"{_NAMES.get(measure, measure)}\n{attack}".strip()
            points = _means(rows).rename(columns={"value": "y"}).merge(across, on=NETWORK)
            panels.append(points.assign(part=part, y_name=name, x_name=x_name))
        if y.empty and by != "categories":
            # With nothing else measured, show what the ratio does to similarity itself.
            points = _means(x).rename(columns={"value": "y"})
            points = points.assign(x=points["ratio"].fillna(0), x_name="Neural loss ratio")
            panels.append(points.assign(part=part, y_name=_NEURAL[neural]))
    if not panels:
        raise InputError("no image set has labels, so nothing can be split by categories")
    return pd.concat(panels, ignore_index=True)


def _category_titles(table: pd.DataFrame) -> "pd.Series[str]":
    """Each set's categories are compared with its own: a mean over sets would compare the sets.

    Sets that lie wholly inside or outside have no title, unless no set is split.
    """
    parts = table.groupby("image_set")["categories"].transform("nunique")
    titles = table["categories"].str.title() + " categories"
    shown = parts == parts.max()
    if table["image_set"].nunique() > 1:
        titles = table["image_set"] + "\n" + titles
    return titles.where(shown)


def _means(rows: pd.DataFrame) -> pd.DataFrame:
    groups = rows.groupby(NETWORK, sort=False, dropna=False)
    return groups[["value", "chance"]].agg(lambda each: each.mean(skipna=False)).reset_index()


def _neural_measure(table: pd.DataFrame) -> str:
    """Ceiled CKA if every animal has a ceiling, or else the best that there is."""
    known = table.loc[table["value"].notna(), "measure"].value_counts()
    if not known.get("cka") and not known.get("rsa"):
        raise InputError("no image set has recordings, so there is no similarity to plot against")
    if not known.get("cka"):
        return "rsa"
    return "similarity" if known.get("similarity") == known["cka"] else "cka"
