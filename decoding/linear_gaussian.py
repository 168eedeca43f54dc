"""Linear-Gaussian reconstruction: a linear model, Gaussian noise, and a learnt Gaussian prior.

Features are x_t = μ + z_t A, where each component of z has unit variance and follows an AR(1)
process. Whitened responses are y = H z + noise, where H sums over the lags and takes out what
cleaning took. The most probable stimulus is ẑ = (Hᵀ N H + Q)⁻¹ Hᵀ N y, with Q the prior's
precision and N the noise's, over time. With one lag, that is one small matrix for every sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from decoding.decoder import Decoder
from decoding.likelihood.identification import Distractors, each_stimulus
from decoding.likelihood.likelihood import clock_of
from decoding.responses import Response, as_frames, as_run, fitted, flags
from decoding.saving import save_decoder
from streams.cleaning import nuisance_of
from streams.compute.algebra import add_to_diagonals, conjugate_gradients
from streams.compute.devices import Array, Device, add_up, to_host
from streams.compute.memory import with_room
from streams.compute.spool import spooled
from streams.errors import InputError, check_count
from streams.matrices import Matrix, row_blocks
from streams.run import Run
from streams.storage.files import PathLike
from streams.storage.records import storable
from streams.stream import Stream

_MOST_VALUES = 2**27
_MOST_PERSISTENCE = 0.98
# Conjugate gradients restart at each tolerance with a new allowance of steps, as clean data from
# many channels make an ill-conditioned system.
_TOLERANCES = (1e-3, 1e-4, 1e-5)
_BANDS = 32


@storable("gaussian prior")
@dataclass(frozen=True, eq=False)
class GaussianPrior:
    """`axes` are A, (components, features): principal directions times their spreads."""

    mean: NDArray[np.float64]
    axes: Matrix
    persistence: NDArray[np.float64]
    """Each component's correlation from one sample to the next."""

    @classmethod
    def learn(cls, examples: Sequence[Matrix], count: int, ordered: bool) -> "GaussianPrior":
        from sklearn.decomposition import PCA

        step = -(-sum(len(each) for each in examples) * examples[0].shape[1] // _MOST_VALUES)
        sample = np.concatenate([b[::step].copy() for each in examples for b in row_blocks(each)])
        if not np.isfinite(sample).all() or not np.ptp(sample, axis=0).any():
            raise InputError("the prior's stimuli must be finite, and not all the same")
        mean = sample.mean(axis=0, dtype=np.float64)
        sample = (sample - mean).astype(np.float32)
        pca = PCA(min(count, *sample.shape), random_state=0).fit(sample)
        real = pca.explained_variance_ > 1e-6 * pca.explained_variance_[0]
        directions = pca.components_[real]
        persistence = np.zeros(len(directions))
        if ordered:
            scores = [
                np.concatenate([(block - mean) @ directions.T for block in row_blocks(each)])
                for each in examples
            ]
            lagged = sum(np.sum(each[1:] * each[:-1], axis=0) for each in scores)
            persistence[:] = lagged / sum(np.sum(each**2, axis=0) for each in scores)
        axes = np.sqrt(pca.explained_variance_[real])[:, None] * directions
        return cls(mean, axes, np.clip(persistence, 0, _MOST_PERSISTENCE))


class LinearGaussian:
    """Reconstructs the features of a linear model, such as pixels, without a library of clips.

    With several lags a run is solved as a whole, as each response mixes several samples of the
    stimulus. With one lag, as for trials, each sample is reconstructed on its own.

    Parameters
    ----------
    decoder : a fitted Decoder
    n_components : int
        The prior keeps at most this many principal components of each feature space.
    """

    def __init__(self, decoder: Decoder, n_components: int = 256) -> None:
        if not isinstance(decoder, Decoder):
            raise TypeError(f"expected a fitted Decoder, not a {type(decoder).__name__}")
        check_count("n_components", n_components, 1)
        self.decoder, self.n_components = decoder, n_components
        bands = decoder.model.design.bands
        self.lags = range(min(b.first for b in bands), max(b.last for b in bands) + 1)
        self.priors: list[GaussianPrior] | None = None

    @spooled
    def fit(self, stimuli: Distractors) -> Self:
        """Learn the prior from stimuli like those to come: Streams, or the training Runs."""
        decoder, design = self.decoder, self.decoder.model.design
        examples = [
            design.features(each, clock_of(decoder, each), decoder.device)
            for each in each_stimulus(stimuli, decoder.model)
        ]
        if not examples:
            raise InputError("no stimuli were given to learn the prior from")
        return self._with(
            [
                GaussianPrior.learn(matrices, self.n_components, len(self.lags) > 1)
                for matrices in zip(*examples, strict=True)
            ]
        )

    def _with(self, priors: list[GaussianPrior]) -> Self:
        decoder, model, gains = self.decoder, self.decoder.model, []
        for (name, space), prior in zip(model.design.spaces.items(), priors, strict=True):
            margins = (space.band.first - self.lags[0], self.lags[-1] - space.band.last)
            through = decoder.whiten(np.asarray(prior.axes) @ decoder.linear_weights(name))
            gains.append(np.pad(through, (margins, (0, 0), (0, 0))))
        joined = np.concatenate(gains, axis=1)
        # The stimulus moves the responses along these directions only.
        self._span = np.linalg.qr(joined.reshape(-1, joined.shape[2]).T)[0]
        self._gains = joined @ self._span
        length = 2 * max(-self.lags[0], self.lags[-1]) + 1
        still = [np.broadcast_to(prior.mean, (length, len(prior.mean))) for prior in priors]
        self._offset = decoder.predict_features(still, length // 2, length // 2 + 1)
        self.priors = priors
        return self

    def reconstruct(self, response: Response, space: str | None = None) -> Stream:
        """The most probable features, on the response's clock. Pixels come back as images.

        A Run's stimulus is not looked at. `space` names one of several feature spaces.
        """
        priors, model = fitted(self.priors, self), self.decoder.model
        run, index = as_run(response), model.design.space_index(space)
        persistence = np.concatenate([prior.persistence for prior in priors])
        observed = (self.decoder.whitened(run) - self._offset) @ self._span
        system = _System(self._gains, persistence, run, self.decoder)
        # Row i of the solution is the stimulus at sample i − (the last lag).
        latent = system.solve(observed)
        before = max(0, -self.lags[-1])
        latent = np.pad(latent, ((before, max(0, self.lags[0])), (0, 0)))
        first = sum(len(prior.persistence) for prior in priors[:index])
        latent = latent[self.lags[-1] + before :, first:][: len(observed)]
        axes = np.asarray(priors[index].axes)
        values = (priors[index].mean + latent[:, : len(axes)] @ axes).astype(np.float32)
        return as_frames(values, list(model.design.spaces.values())[index].columns, run.response)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder for `load_decoder`, with the decoder and its model."""
        state = (self.decoder.calibration, fitted(self.priors, self))
        save_decoder(path, state, overwrite, self.decoder.model)


class _System:
    """(Hᵀ N H + Q) z = Hᵀ N y for one run. Neither matrix is ever built."""

    def __init__(
        self, gains: NDArray[Any], persistence: NDArray[Any], run: Run, decoder: Decoder
    ) -> None:
        (count, components, directions), length = gains.shape, len(run.response)
        size = 160 * length * (components + directions) + 32 * (_BANDS * components**2 + gains.size)
        device = self.device = with_room(decoder.device, size)
        valid, nuisance = flags(run), nuisance_of(decoder.model.design.cleaning, run)
        if nuisance is None:
            own_baseline = not decoder.calibration.shared
            nuisance = own_baseline * valid[:, None] / np.sqrt(valid.sum())
        self.length, self.n_lags = length, count
        self.gains = [device.put(gain, np.float64) for gain in gains[::-1]]
        self.valid, self.nuisance = device.put(valid[:, None], np.float64), device.put(nuisance)
        self.persistence = device.put(persistence[None, :])
        noise = np.clip(decoder.autocorrelation[1], 0, _MOST_PERSISTENCE) * (self.n_lags > 1)
        self.noise_persistence = device.put([[noise]], np.float64)
        self.inverses = _spectral_inverses(gains, persistence, noise, length, device)

    def _precondition(self, latent: Array) -> Array:
        """The solution if the run were endless, where each frequency is a system of its own."""
        xp, bands = self.device.xp, self.inverses.shape[0]
        each = -(-(latent.shape[0] // 2 + 2) // bands)
        padded = 2 * (bands * each - 1)
        spectrum = xp.reshape(xp.fft.rfft(latent, n=padded, axis=0), (bands, each, -1))
        solved = xp.reshape(spectrum @ self.inverses, (bands * each, -1))
        return xp.fft.irfft(solved, n=padded, axis=0)[: latent.shape[0], :]

    def _clean(self, values: Array) -> Array:
        return self.valid * values - self.nuisance @ (self.nuisance.T @ values)

    def _back(self, responses: Array) -> Array:
        """Hᵀ N responses."""
        weighted = _precision(self._clean(responses), self.noise_persistence, self.device)
        weighted = self._clean(weighted)
        shape = (self.length + self.n_lags - 1, self.gains[0].shape[0])
        latent = self.device.zeros(shape, np.float64)
        for shift, gain in enumerate(self.gains):
            latent[shift : shift + self.length, :] += weighted @ gain.T
        return latent

    def solve(self, observed: NDArray[Any]) -> NDArray[np.float64]:
        xp, right = self.device.xp, self._back(self.device.put(observed, np.float64))

        def apply(flat: Array) -> Array:
            z = xp.reshape(flat, right.shape)
            terms = (z[i : i + self.length, :] @ gain for i, gain in enumerate(self.gains))
            image = self._back(add_up(terms)) + _precision(z, self.persistence, self.device)
            return xp.reshape(image, (1, -1))

        def precondition(flat: Array) -> Array:
            return xp.reshape(self._precondition(xp.reshape(flat, right.shape)), (1, -1))

        flat, found = xp.reshape(right, (1, -1)), None
        for tolerance in _TOLERANCES:
            found = conjugate_gradients(apply, precondition, flat, found, tolerance, self.device)
        return to_host(xp.reshape(found, right.shape))


def _spectral_inverses(
    gains: NDArray[Any], persistence: NDArray[Any], noise: float, length: int, device: Device
) -> Array:
    """(Hᵀ N H + Q)⁻¹ in each of a few bands of frequency: (bands, components, components)."""
    count = 1 if len(gains) == 1 else min(_BANDS, length // 2 + 1)
    xp, inverses = device.xp, []
    flat = device.put(gains[::-1].reshape(len(gains), -1), np.complex128)
    for turn in np.exp(1j * np.pi * (np.arange(count) + 0.5) / count):
        through = xp.reshape(device.put(turn ** np.arange(len(gains))) @ flat, gains.shape[1:])
        block = through @ xp.conj(through).T * float(abs(1 - noise * turn) ** 2 / (1 - noise**2))
        prior = np.abs(1 - persistence * turn) ** 2 / (1 - persistence**2)
        block = add_to_diagonals(block, device.put(prior, np.complex128), device)
        inverses.append(device.inverses(block[None, ...]))
    return xp.concat(inverses)


def _precision(series: Array, persistence: Array, device: Device) -> Array:
    """The inverse covariance of unit-variance AR(1) processes, applied to each column."""
    surprise = (series[1:, :] - persistence * series[:-1, :]) / (1 - persistence**2)
    result = device.xp.concat([series[:1, :], surprise], axis=0)
    result[:-1, :] -= persistence * surprise
    return result
