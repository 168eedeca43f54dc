"""The public names. Type checkers import this file; `calcarine` only reads it, and loads lazily."""

from calcarine.datasets import fetch_dataset
from calcarine.jobs.fitting import fit_study, plan_study, update_study
from calcarine.jobs.report.update import update_report
from calcarine.jobs.results import StudyResult
from calcarine.jobs.scoring import compare_studies, score_study
from calcarine.jobs.watch import watch_study
from calcarine.reports.writing import report
from decoding.backward.live import LiveDecoder, LiveRun
from decoding.backward.model import BackwardModel, Decoded
from decoding.categories.decoder import CategoryDecoder, decode_categories
from decoding.categories.hierarchical.estimator import HierarchicalDecoder
from decoding.categories.scores import DecodedCategories
from decoding.classification.classifier import Classifier
from decoding.classification.held_out import Classification, TimeCourse, classify, decode_over_time
from decoding.decoder import Decoder
from decoding.likelihood.identification import Identification
from decoding.linear_gaussian import LinearGaussian
from decoding.loading import load_decoder
from decoding.prior.library import Prior
from decoding.reconstruction.result import Reconstruction
from decoding.retrieval.passages import retrieve_passages
from decoding.retrieval.words import WordRetrieval, decode_words, retrieve_words
from encoding.alignment.evaluation.attacks import Robustness, adversarial_accuracy
from encoding.alignment.evaluation.behaviour import Consistency, i2n
from encoding.alignment.evaluation.choices import Choices, read_choices
from encoding.alignment.evaluation.image_sets import ImageSet
from encoding.alignment.evaluation.measures import Evaluation, evaluate_network
from encoding.alignment.evaluation.pgd import PGD
from encoding.alignment.evaluation.probe import Probe, fit_probe
from encoding.alignment.evaluation.sweep.runs import Sweep, sweep_alignment
from encoding.alignment.networks.cornet import CORnetS
from encoding.alignment.networks.inference import activations
from encoding.alignment.networks.saving import load_network, save_network
from encoding.alignment.similarity.cka.measure import cka_value
from encoding.alignment.similarity.cka.streamed import cka
from encoding.alignment.similarity.neural import Similarity, neural_similarity
from encoding.alignment.similarity.rsa import compare_rdms, rdm, rsa
from encoding.alignment.training.loop import align_network
from encoding.cortex.drawing.composites import RGB, Bivariate
from encoding.cortex.flatmap import flatmap
from encoding.cortex.flattening.distortion import Distortion, flat_distortion
from encoding.cortex.flattening.hemisphere import flatten_hemisphere
from encoding.cortex.flattening.patch import flatten
from encoding.cortex.flattening.result import FlatHemisphere
from encoding.cortex.movie import flatmap_movie
from encoding.cortex.panels import flatmap_panels
from encoding.cortex.pycortex_views import to_pycortex
from encoding.cortex.summaries import roi_table
from encoding.cortex.surfaces.catalogue import read_surface
from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan, Step
from encoding.design.task import Task
from encoding.encoder import Encoder
from encoding.features.base import FeatureSpace
from encoding.features.bases.space import Basis
from encoding.features.categories.space import Categories
from encoding.features.categories.taxonomy import Taxonomy
from encoding.features.cochleagram import Cochleagram, Envelope
from encoding.features.events import Events
from encoding.features.function.space import Function
from encoding.features.gabors import Gabors
from encoding.features.language.space import LanguageModel
from encoding.features.motion_energy import MotionEnergy
from encoding.features.network.space import Network
from encoding.features.pixels import Lab, Pixels
from encoding.features.raw import Raw
from encoding.features.spectrogram import Spectrogram
from encoding.features.words.cooccurrence import Cooccurrence
from encoding.features.words.embedding import WordEmbedding
from encoding.features.words.space import WordRate, WordSpace
from encoding.lags import HRF, LagBasis, Lags
from encoding.loading import load
from encoding.model import Model, Weights
from encoding.nonlinearity.result import Nonlinearity
from encoding.quality.identity.days import Fingerprints, compare_days
from encoding.quality.sites import SiteQuality, site_quality
from encoding.results import Quantity, Result
from encoding.scores import Scores
from encoding.semantics.maps import ComponentMaps
from encoding.semantics.significance import ComponentTest
from encoding.semantics.space import SemanticSpace
from encoding.simulation import SpikeTrains
from encoding.solvers.contract import Fit, Regressor
from encoding.solvers.estimator import Estimator
from encoding.solvers.glm.estimator import PoissonGLM
from encoding.solvers.kernel.estimator import KernelRidgeCV
from encoding.solvers.polynomial import count_coefficients
from encoding.solvers.predictor import Predictor, PredictorFit
from encoding.solvers.readout.engine import GaussianReadout
from encoding.solvers.ridge.estimators import BandedRidgeCV, RidgeCV
from encoding.solvers.volterra.estimator import BoostedVolterra
from encoding.statistics.ceilings import NoiseCeiling, noise_ceiling
from encoding.statistics.intervals import Comparison, Intervals, bootstrap, compare
from encoding.statistics.partition import Partition, partition_variance
from encoding.statistics.permutation import Significance, permutation_test
from encoding.statistics.resampling import Estimate
from encoding.statistics.rescaling import TimeRescaling, time_rescaling
from encoding.statistics.validation import CrossValidation, cross_validate
from encoding.tuning.course import ScoresOverTime, scores_over_time
from encoding.tuning.curves import TuningCurves, tuning_curves
from encoding.tuning.directions import Directions, kernel_directions
from encoding.tuning.experiments.battery import Tuning, probe
from encoding.tuning.fields import ReceptiveFields, receptive_fields
from encoding.tuning.rasters import Rasters, rasters
from encoding.tuning.spectrotemporal import STRF, strf
from encoding.tuning.spike_filters import Coupling, SpikeFilters, spike_filters
from encoding.tuning.volterra.orders import OrderScores, score_orders
from encoding.tuning.volterra.series import Components, Volterra, volterra
from streams.channels import Columns
from streams.cleaning import Cleaning
from streams.compute.memory import OutOfMemoryError
from streams.compute.stages import JobPlan, Stage, plan
from streams.ephys.detection import bandpass, detect_spikes
from streams.ephys.factors import read_factors
from streams.ephys.frames import transfer_times
from streams.ephys.pulses import edge_times, find_frames
from streams.ephys.sessions import match_units
from streams.ephys.spike_files.nwb import read_trials
from streams.ephys.spike_files.reader import read_spikes
from streams.ephys.spikes import Spikes
from streams.ephys.trials import PSTH, Trials, stack_repeats
from streams.ephys.voltage.reader import read_voltage
from streams.errors import InputError
from streams.events import EventTable
from streams.geometry import Grayordinates, Vertices, Voxels
from streams.io.arrays import read_array
from streams.io.audio import read_audio
from streams.io.bids.confounds import read_censored, read_confounds
from streams.io.bids.runs import read_bids
from streams.io.brain.fmri import read_fmri
from streams.io.brain.maps import write_map, write_stream
from streams.io.events import read_events
from streams.io.images import read_images
from streams.io.labels.reader import read_labels
from streams.io.signals import read_signal
from streams.io.video.frames import read_video, write_video
from streams.io.words.reader import read_words
from streams.resampling import resample
from streams.run import Run
from streams.stream import Stream
