import numpy as np
import pytest
from scipy import signal

import calcarine as cal


def tone(rate, frequency=1000, seconds=1):
    values = 0.5 * np.sin(2 * np.pi * frequency * np.arange(seconds * rate) / rate)
    return cal.Stream.from_array(values, rate)


@pytest.mark.parametrize("rate", [16000, 22050, 44100])
def test_a_tone_has_its_power_in_its_band_at_any_rate(rate):
    features = cal.Spectrogram()(tone(rate))
    values, centres = np.asarray(features)[50], features.channels.table.frequency
    assert features.shape == (100, 40) and features.rate == 100
    assert values.argmax() == np.abs(centres - 1000).argmin()
    assert np.sum(10 ** (values / 10)) == pytest.approx(0.5**2 / 2, rel=0.01)


def test_a_frame_agrees_with_scipy():
    noise = np.random.default_rng(0).normal(size=8000)
    space = cal.Spectrogram(bands=8, low=100, high=4000, window=0.05)
    window = np.sin(np.pi * (np.arange(400) + 0.5) / 400) ** 2
    frequencies, density = signal.periodogram(noise[640:1040], 8000, window, detrend=False)
    mels = np.linspace(*(2595 * np.log10(1 + np.array([100, 4000]) / 700)), 10)
    edges = 700 * (10 ** (mels / 2595) - 1)
    bands = [np.interp(frequencies, edges[k : k + 3], [0, 1, 0]) for k in range(8)]
    found = np.asarray(space(cal.Stream.from_array(noise, 8000)))[10]
    np.testing.assert_allclose(found, 10 * np.log10(bands @ density * 20), atol=1e-3)


def test_chunks_devices_and_integers_change_nothing(other_device):
    stored = np.random.default_rng(0).integers(-9000, 9000, (11025, 2)).astype(np.int16)
    sound = cal.Stream.from_array(stored.mean(axis=1) / 2**15, 11025)
    whole = np.asarray(cal.Spectrogram()(sound))
    for features in (
        cal.Spectrogram()(sound.rechunk(100)).rechunk(7),
        cal.Spectrogram()(sound, device=other_device),
        cal.Spectrogram()(cal.Stream.from_array(stored, 11025)),
        cal.Spectrogram()(cal.Stream.from_array(stored, 11025), device=other_device).rechunk(30),
    ):
        np.testing.assert_allclose(features, whole, atol=1e-3)


def test_a_saved_model_finds_the_band_that_drives_a_channel(tmp_path):
    random = np.random.default_rng(0)
    levels = random.uniform(0.05, 1, (2, 120))
    waves = [
        np.asarray(tone(2000, f, 60)) * np.repeat(levels[k], 1000) for k, f in enumerate((200, 800))
    ]
    sound = cal.Stream.from_array(sum(waves), 2000)
    run = cal.Run(sound, cal.Stream.from_array(np.log(levels.T), 2))
    cal.Encoder(cal.Spectrogram(bands=6), cal.Lags(0, 0)).fit(run).save(tmp_path / "m")
    assert cal.load(tmp_path / "m").score(run, allow_fitted=True).r.min() > 0.95


def test_errors():
    with pytest.raises(cal.InputError, match="half the rate"):
        cal.Spectrogram(high=8000)(tone(8000))
    with pytest.raises(cal.InputError, match="read_audio"):
        cal.Spectrogram()(cal.Stream.from_array(np.zeros((5, 4, 4, 3)), 25))
    with pytest.raises(cal.InputError, match="seconds"):
        cal.Spectrogram(window=25)
    with pytest.raises(cal.InputError, match="skip"):
        cal.Spectrogram(rate=0.5)
