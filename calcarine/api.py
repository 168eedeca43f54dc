"""The public names. Type checkers import this file; `calcarine` only reads it, and loads lazily."""

from calcarine.datasets import fetch_dataset
from calcarine.jobs.fitting import fit_study, plan_study, update_study
from calcarine.jobs.report_update import update_report
from calcarine.jobs.results import StudyResult
from calcarine.jobs.scoring import compare_studies, score_study
from calcarine.jobs.watch import watch_study
from calcarine.reports.writing import report
from decoding.backward import BackwardModel, Decoded
from decoding.categories import CategoryDecoder, decode_categories
from decoding.categories_scores import DecodedCategories
from decoding.classification import Classification, TimeCourse, classify, decode_over_time
from decoding.classifier import Classifier
from decoding.decoder import Decoder
from decoding.gaussian import LinearGaussian
from decoding.hierarchical import HierarchicalDecoder
from decoding.identification import Identification
from decoding.live import LiveDecoder, LiveRun
from decoding.loading import load_decoder
from decoding.prior.library import Prior
from decoding.reconstruction import Reconstruction
from decoding.retrieval import retrieve_passages
from decoding.retrieval_words import WordRetrieval, decode_words, retrieve_words
from encoding.alignment.attacks import Robustness, adversarial_accuracy
from encoding.alignment.behaviour import Consistency, i2n
from encoding.alignment.choices import Choices, read_choices
from encoding.alignment.cka import cka_value
from encoding.alignment.cka_streamed import cka
from encoding.alignment.cornet import CORnetS
from encoding.alignment.evaluation import Evaluation, evaluate_network
from encoding.alignment.image_sets import ImageSet
from encoding.alignment.inference import activations
from encoding.alignment.networks import load_network, save_network
from encoding.alignment.pgd import PGD
from encoding.alignment.probe import Probe, fit_probe
from encoding.alignment.rsa import compare_rdms, rdm, rsa
from encoding.alignment.similarity import Similarity, neural_similarity
from encoding.alignment.sweep import Sweep, sweep_alignment
from encoding.alignment.training import align_network
from encoding.cortex.catalogue import read_surface
from encoding.cortex.composites import RGB, Bivariate
from encoding.cortex.flatmap import flatmap
from encoding.cortex.flattening.distortion import Distortion, flat_distortion
from encoding.cortex.flattening.hemisphere import flatten_hemisphere
from encoding.cortex.flattening.patch import flatten
from encoding.cortex.flattening.result import FlatHemisphere
from encoding.cortex.movie import flatmap_movie
from encoding.cortex.panels import flatmap_panels
from encoding.cortex.pycortex_views import to_pycortex
from encoding.cortex.summaries import roi_table
from encoding.encoder import Encoder
from encoding.features.base import FeatureSpace
from encoding.features.categories import Categories
from encoding.features.cooccurrence import Cooccurrence
from encoding.features.events import Events
from encoding.features.function import Function
from encoding.features.gabors import Gabors
from encoding.features.language_model import LanguageModel
from encoding.features.motion_energy import MotionEnergy
from encoding.features.network import Network
from encoding.features.pixels import Lab, Pixels
from encoding.features.raw import Raw
from encoding.features.spectrogram import Spectrogram
from encoding.features.taxonomy import Taxonomy
from encoding.features.word_embedding import WordEmbedding
from encoding.features.words import WordRate, WordSpace
from encoding.lags import HRF, Lags
from encoding.loading import load
from encoding.model import Model, Weights
from encoding.quality.identity import Fingerprints, compare_days
from encoding.quality.sites import SiteQuality, site_quality
from encoding.scores import Scores
from encoding.semantics.maps import ComponentMaps
from encoding.semantics.significance import ComponentTest
from encoding.semantics.space import SemanticSpace
from encoding.solvers.boosting import BoostedVolterra
from encoding.solvers.kernel_ridge import KernelRidgeCV
from encoding.solvers.plan import Plan
from encoding.solvers.polynomial import count_coefficients
from encoding.solvers.ridge import BandedRidgeCV, RidgeCV
from encoding.statistics.ceilings import NoiseCeiling, noise_ceiling
from encoding.statistics.intervals import Comparison, Intervals, bootstrap, compare
from encoding.statistics.partition import Partition, partition_variance
from encoding.statistics.permutation import Significance, permutation_test
from encoding.statistics.resampling import Estimate
from encoding.statistics.validation import CrossValidation, cross_validate
from encoding.tuning.experiments import Tuning, probe
from encoding.tuning.fields import ReceptiveFields, receptive_fields
from encoding.tuning.volterra_orders import OrderScores, score_orders
from encoding.tuning.volterra_series import Components, Volterra, volterra
from streams.channels import Columns
from streams.cleaning import Cleaning
from streams.ephys.detection import bandpass, detect_spikes
from streams.ephys.frames import transfer_times
from streams.ephys.spikes import Spikes
from streams.ephys.trials import PSTH, Trials, stack_repeats
from streams.errors import InputError
from streams.events import EventTable
from streams.geometry import Grayordinates, Vertices, Voxels
from streams.io.arrays import read_array
from streams.io.audio import read_audio
from streams.io.bids import read_bids
from streams.io.confounds import read_censored, read_confounds
from streams.io.events import read_events
from streams.io.fmri import read_fmri
from streams.io.images import read_images
from streams.io.labels import read_labels
from streams.io.maps import write_map, write_stream
from streams.io.spikes import read_spikes
from streams.io.spikes_nwb import read_trials
from streams.io.video import read_video, write_video
from streams.io.voltage import read_voltage
from streams.io.words import read_words
from streams.memory import OutOfMemoryError
from streams.resampling import resample
from streams.run import Run
from streams.stream import Stream
