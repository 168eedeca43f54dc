from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import calcarine as cal
from streams.clock import Clock, exact
from streams.compute.devices import Device

RATES = st.sampled_from([Fraction(1, 2), Fraction(25, 18), Fraction(15), Fraction(30000, 1001)])
STARTS = st.fractions(-50, 50, max_denominator=100)
SEEDS = st.integers(0, 99)


def noise(seed, length, rate, start=0):
    values = np.random.default_rng(seed).standard_normal((length, 2))
    return cal.Stream.from_array(values, rate, start=start)


@given(st.integers(1, 60_000), st.sampled_from([1, 10, 1000, 1001]))
def test_a_typed_period_and_its_rate_are_exact(numerator, denominator):
    period = numerator / denominator
    assert exact(period) == 1 / exact(1 / period) == Fraction(numerator, denominator)


@given(RATES, STARTS, st.fractions(0, 10**5, max_denominator=1000))
def test_a_clock_ends_within_half_a_sample_of_what_it_covers(rate, start, duration):
    assert abs(Clock.covering(start, start + duration, rate).stop - start - duration) * rate <= 0.5


@given(RATES, STARTS, st.integers(0, 29), st.integers(0, 29))
def test_slices_of_slices_keep_their_times(rate, start, first, second):
    whole = noise(0, 60, rate, start)
    part = whole[first:][second:]
    assert (part.start, part.clock.stop) == (start + (first + second) / rate, whole.clock.stop)
    np.testing.assert_array_equal(part, np.asarray(whole)[first + second :])


@given(RATES, RATES, STARTS, st.fractions(0, 10**6, max_denominator=1000), SEEDS)
def test_resampling_does_not_depend_on_when_the_clocks_began(before, after, start, shift, seed):
    early, late = (
        cal.resample(noise(seed, 200, before, start + by), Clock(after, start + 1 + by, 20))
        for by in (0, shift)
    )
    np.testing.assert_allclose(late, early, atol=1e-9)


@given(RATES, RATES, STARTS, st.fractions(0, 1, max_denominator=100))
def test_resampling_delays_nothing(before, after, start, phase):
    """A ramp whose value is the time comes back as the time, to a tenth of the slower sample."""
    step = 1 / min(before, after)
    source = Clock(before, start, int(40 * step * before))
    ramp = cal.Stream.from_array(source.times + float(1 / before) / 2, before, start=start)
    clock = Clock(after, start + (10 + phase) * step, int(20 * step * after))
    errors = np.asarray(cal.resample(ramp, clock)) - clock.times - float(1 / after) / 2
    assert abs(errors.mean()) < 0.1 * step and np.abs(errors).max() <= 0.5 * step


@given(RATES, STARTS, st.integers(0, 20), st.integers(1, 30), SEEDS)
def test_a_trimmed_run_keeps_each_sample_with_its_flag_and_confound(rate, start, lead, kept, seed):
    response, valid = noise(seed, 50, rate, start), np.arange(50) % 7 != 3
    assume(valid[lead : lead + kept].any())
    stimulus = noise(seed, 3 * kept, 3 * rate, start + lead / rate)
    run = cal.Run(stimulus, response, valid=valid, confounds=np.asarray(response), trim=True)
    assert run.response.clock == Clock(rate, stimulus.start, kept)
    np.testing.assert_array_equal(run.response, np.asarray(response)[lead : lead + kept])
    flags = np.ones(kept, bool) if run.valid is None else run.valid
    np.testing.assert_array_equal(flags, valid[lead : lead + kept])
    np.testing.assert_array_equal(run.confounds[flags], np.asarray(run.response)[flags])


@given(RATES, STARTS, SEEDS)
def test_events_last_as_long_on_any_clock(rate, start, seed):
    onsets, durations = np.random.default_rng(seed).uniform(0.01, 10, (2, 8))
    events = cal.EventTable(float(start) + onsets, durations)
    clock = Clock.covering(start, start + 24, rate)
    covered = np.asarray(cal.Events().on_clock(events, clock, Device()))
    assert covered.sum() / rate == pytest.approx(durations.sum(), rel=1e-5)


@given(RATES, STARTS, SEEDS)
def test_every_spike_falls_in_one_frame_however_the_frames_jitter(rate, start, seed):
    rng, period = np.random.default_rng(seed), float(1 / rate)
    edges = 100 + period * (np.arange(41) + rng.uniform(-0.1, 0.1, 41))
    times = rng.uniform(edges[0] - period, edges[-1] + period, 300)
    spikes = cal.Spikes.from_times(times, span=(0, 200))
    counts = spikes.bin_frames(noise(0, 40, rate, start), edges)
    np.testing.assert_array_equal(np.ravel(counts), np.histogram(times, edges)[0])
