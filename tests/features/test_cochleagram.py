"""Gammatone bands, the envelope, and receptive fields over them, on synthetic sounds."""

import numpy as np
import pytest
from scipy.signal import gammatone, hilbert, lfilter

import calcarine as cal

RATE = 8000
BANK = cal.Cochleagram(8, 300, 3000, compression=1)


def sound(values):
    return cal.Stream.from_array(values, RATE)


def bursts(seed, seconds=12):
    """Tones of 20 ms, at random frequencies and levels."""
    rng, count = np.random.default_rng(seed), 50 * seconds
    pitch, level = np.geomspace(300, 3000, 50)[rng.integers(50, size=count)], rng.random(count)
    return level.repeat(160) * np.sin(2 * np.pi * np.cumsum(pitch.repeat(160)) / RATE)


def test_bands_agree_with_scipys_gammatones():
    noise = np.random.default_rng(0).standard_normal(2 * RATE)
    found = BANK(sound(noise))
    for band, centre in enumerate(found.channels.describe()["frequency"][:6]):
        envelope = abs(hilbert(lfilter(*gammatone(centre, "iir", fs=RATE), noise)))
        expected = np.sqrt(np.mean(envelope.reshape(-1, 80) ** 2, axis=1))
        np.testing.assert_allclose(np.asarray(found)[2:-2, band], expected[2:-2], rtol=0.05)


def test_a_tone_has_its_amplitude_and_does_not_come_early():
    tone = 0.5 * np.sin(2 * np.pi * 3000 * np.arange(RATE) / RATE) * (np.arange(RATE) >= 4000)
    found = np.asarray(BANK(sound(tone)))
    assert found[:50].max() < 1e-12
    np.testing.assert_allclose(found[55:, -1], 0.5, rtol=0.01)
    whole = np.asarray(BANK(sound(np.int16(tone * 2**15))))
    np.testing.assert_allclose(whole, found, atol=1e-4)


def test_chunks_do_not_change_it_and_the_envelope_is_its_mean():
    given = sound(bursts(0, 2))
    bands = cal.Cochleagram(16, compression=0.6)(given)
    pieces = [bands.source._compute(start, start + 25) for start in range(0, 200, 25)]
    np.testing.assert_allclose(np.concatenate(pieces), bands, rtol=1e-4)
    np.testing.assert_allclose(cal.Envelope()(given), np.mean(bands, 1, keepdims=True), rtol=1e-5)


def test_bad_settings_are_refused():
    with pytest.raises(cal.InputError, match="too slow"):
        cal.Cochleagram(high=6000)(sound(np.zeros(RATE)))
    with pytest.raises(cal.InputError, match="compression must be from 0 to 1"):
        cal.Cochleagram(compression=3)


@pytest.mark.parametrize("regressor", [None, cal.KernelRidgeCV(kernel="rbf", n_centers=200)])
def test_a_planted_receptive_field_is_found(regressor, tmp_path):
    given, rng = sound(bursts(0)), np.random.default_rng(1)
    bands = np.asarray(BANK(given))
    y = np.c_[np.roll(bands[:, 2], 1), np.roll(bands[:, 6], 3)] + 0.02 * rng.normal(size=(1200, 2))
    run = cal.Run(given, cal.Stream.from_array(y, 100))
    cal.Encoder(BANK, cal.Lags(0, 0.04), regressor).fit(run).save(tmp_path / "model")
    fields = cal.strf(cal.load(tmp_path / "model"))
    np.testing.assert_allclose(fields.best_frequency, fields.frequencies[[2, 6]])
    np.testing.assert_allclose(fields.latency, [0.01, 0.03])
    assert len(fields.plot().axes) == 3
    with pytest.raises(cal.InputError, match="the model has none"):
        cal.strf(cal.Encoder(cal.Envelope(), cal.Lags(0, 0)).fit(run))
