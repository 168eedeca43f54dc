"""What a boosted fit costs, and how many targets it takes at a time."""

from encoding.design.plan import Plan, Step
from encoding.design.task import Task
from encoding.solvers.volterra.descent import GATHERED
from encoding.solvers.volterra.network import batch_bytes, sample_operations
from encoding.solvers.volterra.nuisance import most_signals
from encoding.solvers.volterra.rounds import Settings
from encoding.solvers.volterra.samples import BATCH, READ_ROWS, RowLayout
from encoding.solvers.volterra.whitening import COMPONENTS, whitened_width, whitening_bytes
from streams.compute.threads import core_count

_BYTES_A_RESPONSE, _BYTES_A_COUNT, _BYTES_A_ROW = 44, 84, 16
_HOST_GROUP = 4  # targets on one minibatch: more would overflow the processor's cache
# Of a card's room, for the whitened frames and a group of targets. Of that, for the frames.
_CARD_SHARE, _CARD_FRAMES_SHARE = 0.7, 0.75
_MOST_THREADS = 8  # beyond which they mostly wait for the interpreter
# Of the budget that one group leaves: for the whitened frames, and for more groups at once.
FRAMES_SHARE, _THREADS_SHARE = 0.6, 0.3
# Networks for each order, and looks at the stopping set for each network.
_TYPICAL_ROUNDS, _TYPICAL_CHECKS = 3, 15
_TYPICALLY_ALONE = 0.25  # the share of a population that needs networks of its own
_BATCH_OVERHEAD = 1e7  # the interpreter's time on a batch, in operations of a matrix product
# Targets that share networks: the fewest that repay it, the most, and the most values in a series.
_FEWEST_SHARING, _MOST_SHARING, _SHARED_VALUES = 8, 128, 2**22
_HOST_SCREENED = 40
# With fewer samples a column than this, the prior matters, and so does what the stopping set takes.
_SCARCE = 100
SCOUT_UNITS = 4


def shared_units(settings: Settings) -> int:
    return 2 * settings.units


class Needs:
    """The memory of a fit of so many `targets`, whose whitened frames have these `widths`."""

    def __init__(self, task: Task, settings: Settings, widths: list[int], targets: int) -> None:
        lengths = [len(each.response) for each in task.inputs]
        self.layout = layout = RowLayout(task.bands, lengths, task.shape.new_samples)
        rows, signals = len(layout), most_signals(each.nuisance for each in task.inputs)
        device, budget = task.resources.device, task.resources.budget

        each = _BYTES_A_COUNT if settings.poisson else _BYTES_A_RESPONSE
        groups = -(-targets // max(1, min(_MOST_SHARING, _SHARED_VALUES // rows)))
        shares = settings.share and not task.earlier.predictor
        self.sharing = -(-targets // groups) * (shares and targets // groups >= _FEWEST_SHARING)
        """Targets that share networks, or 0."""
        self.scarce = task.shape.new_samples < _SCARCE * task.shape.columns
        """Whether they make four fits, and not two."""
        halves = min(-(-self.sharing // 2), _HOST_SCREENED)  # so that two cores have work
        self.screened = halves if device.is_host else self.sharing
        """Those of them that are screened at once."""

        def held(count: int, units: int, networks: int) -> int:
            """What a thread holds: its targets' series, and a batch in the networks."""
            size = rows * (count * each + _BYTES_A_ROW)
            size += (count - networks) * each * layout.largest_batch
            size += batch_bytes(layout, widths, units, settings.order, networks)
            return size + 8 * min(rows, READ_ROWS) * signals + 4 * GATHERED

        def group(count: int) -> int:
            alone = held(count, settings.units, count)
            if not self.sharing:
                return alone
            together = held(self.sharing, shared_units(settings), 1) + 4 * rows * signals
            return max(alone, together, held(self.screened, SCOUT_UNITS, self.screened))

        shared = rows * (_BYTES_A_ROW + 8 * signals)
        shared += sum(whitening_bytes(band.width, settings.components) for band in task.bands)
        free = max(0, int(_CARD_SHARE * device.room) - shared)
        cut = 4 * rows * sum(whitened_width(band.width, settings.components) for band in task.bands)
        spare = min(int(_CARD_FRAMES_SHARE * free), free - group(1))
        self.card_room = min(4 * rows * task.shape.features, spare) if cut <= spare else 0
        """For the whitened frames, which may turn out to keep their width."""
        # The host's budget has no say, so that it cannot change the arithmetic.
        most = min(_HOST_GROUP, max(1, 2**23 // rows)) if device.is_host else 1
        while most < targets and group(2 * most) <= free - self.card_room:
            most *= 2
        self.together = min(targets, most)
        """Targets in a group."""
        self.on_card = shared + self.card_room + group(self.together)
        self.group = group(self.together if device.is_host else 1)
        self.least = self.group + shared
        self.room = max(0, budget - self.least)
        cores = min(core_count(device), _MOST_THREADS, -(-targets // self.together))
        self.threads = min(cores, 1 + int(_THREADS_SHARE * self.room) // self.group)


def plan(task: Task, settings: Settings) -> Plan:
    """The stopping set ends each descent, so the operations are those of a typical fit."""
    shape, bands = task.shape, task.bands
    widths = [whitened_width(band.width, settings.components) for band in bands]
    needs = Needs(task, settings, widths, shape.targets)
    if not needs.room:  # a refusal must name a budget that does even if no frames are cut
        needs = Needs(task, settings, [band.width for band in bands], shape.targets)
    rows, rank = len(needs.layout), settings.components or COMPONENTS
    projecting = sum(2.0 * band.width * whitened_width(band.width, rank) for band in bands)
    batches = (
        min(settings.max_rounds, _TYPICAL_ROUNDS) * _TYPICAL_CHECKS * max(30, rows / BATCH / 2)
    )
    orders = range(1, settings.order + 1)
    a_sample = sum(sample_operations(bands, widths, settings.units, order) for order in orders)
    a_target = min(BATCH, rows) * a_sample + settings.order * _BATCH_OVERHEAD / needs.together
    steps = [
        Step("Finding components", 4 * min(rows, 2**14) * projecting),
        Step("Whitening", rows * projecting),
        Step("Boosting", shape.targets * batches * a_target),
    ]
    blocks = f"{needs.together} of the targets at a time"
    if needs.sharing:
        steps[-1:] = _shared_steps(task, settings, needs, widths, steps[-1])
        blocks = f"{needs.sharing} of the targets share networks; then {needs.together} at a time"
    predicted = 0
    if task.earlier.predictor:
        predicted = 4 * rows * shape.targets * settings.order
        steps.insert(0, Step("Predicting", rows * shape.targets * a_sample))
    # Frames may turn out to keep their width, and are held twice while their runs are joined.
    spills = 8 * rows * shape.features + predicted > FRAMES_SHARE * needs.room
    frames = 4 * rows * sum(widths)
    held = 2 * frames + predicted if not spills else frames * (frames <= FRAMES_SHARE * needs.room)
    return Plan.of(
        task,
        "boosting",
        steps,
        needs.least + (needs.threads - 1) * needs.group + held,
        method=f"polynomial kernel networks, up to order {settings.order}",
        disk=frames + predicted,
        working=needs.on_card,
        spills=spills,
        seed=settings.seed,
        details={"blocks": blocks},
        remedy="or use fewer features or lags" + ", or share=False" * bool(needs.sharing),
    )


def _shared_steps(
    task: Task, settings: Settings, needs: Needs, widths: list[int], alone: Step
) -> list[Step]:
    """It cannot be known how many targets will need networks of their own."""
    rows, targets, units = len(needs.layout), task.shape.targets, shared_units(settings)
    batches, size = _TYPICAL_CHECKS * max(30, rows / BATCH / 2), min(BATCH, rows)
    a_batch = sum(
        size * (sample_operations(task.bands, widths, units, k) + 6 * k * units * needs.sharing)
        + _BATCH_OVERHEAD
        for k in range(1, settings.order + 1)
    )
    a_scout = size * sample_operations(task.bands, widths, SCOUT_UNITS, settings.order)
    a_pair = 2 * -(-targets // needs.sharing) * batches * a_batch
    return [
        *[Step("Choosing a prior", a_pair)] * needs.scarce,
        Step("Sharing", a_pair),
        Step("Screening", targets * batches * (a_scout + _BATCH_OVERHEAD / needs.screened)),
        Step(alone.name, _TYPICALLY_ALONE * alone.operations),
    ]
