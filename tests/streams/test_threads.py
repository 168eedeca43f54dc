import threading
import time
from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import calcarine as cal
from streams.compute.devices import Device
from streams.compute.threads import core_count, read_ahead, run_jobs, side_by_side, steady_rounding
from streams.frames import luminance
from streams.sources import spans


@pytest.fixture(autouse=True)
def two_cores():
    with threadpool_limits(2):
        yield


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def test_the_next_read_is_made_while_one_is_in_use_and_no_more():
    begun = [threading.Event() for _ in range(4)]

    def read(number):
        begun[number].set()
        return 1 / (3 - number)

    results = read_ahead(partial(read, number) for number in range(4))
    assert next(results) == 1 / 3
    assert begun[1].wait(10) and not begun[2].is_set()
    assert [next(results), next(results)] == [1 / 2, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_jobs_run_at_once_and_report_in_order():
    meeting, counts = threading.Barrier(2, timeout=10), []

    def job(number):
        meeting.wait()
        return number, core_count()

    results = side_by_side([partial(job, number) for number in range(4)], on_done=counts.append)
    assert (results, counts) == ([(0, 1), (1, 1), (2, 1), (3, 1)], [1, 2, 3, 4])


def test_the_thread_that_draws_batches_may_use_the_cores_too():
    meeting, arrivals = threading.Barrier(2, timeout=10), []

    def batches():
        yield [partial(arrivals.append, place) for place in side_by_side([meeting.wait] * 2)]

    run_jobs(batches(), Device())
    assert sorted(arrivals) == [0, 1]


def test_steady_rounding_keeps_blas_on_one_core_and_jobs_on_all():
    with steady_rounding():
        assert blas_threads() == {1}
        assert sorted(side_by_side([threading.Barrier(2, timeout=10).wait] * 2)) == [0, 1]
    assert blas_threads() == {2}


def test_a_failure_gives_the_cores_back():
    with pytest.raises(ZeroDivisionError):
        side_by_side([int, int], on_done=lambda count: 1 / 0)
    assert (core_count(), blas_threads()) == (2, {2})
    assert side_by_side([core_count] * 2) == [1, 1]


def test_an_interruption_does_not_wait_for_long_jobs():
    begun, pieces = threading.Event(), []

    def long():
        for piece in spans(0, 500, 1):
            begun.set()
            time.sleep(0.01)
            pieces.append(piece)

    def interrupt(count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        side_by_side([begun.wait, long], on_done=interrupt)
    assert 0 < len(pieces) < 500


def test_a_users_function_that_gives_responses_is_called_from_one_thread():
    callers = set()
    double = cal.Function(lambda block: callers.add(threading.current_thread()) or 2 * block)
    stimuli = [cal.Stream.from_array(x, 1) for x in np.random.default_rng(0).random((3, 50, 2))]
    model = cal.Encoder(cal.Raw()).fit([cal.Run(x[1:], double(x)[1:]) for x in stimuli])
    assert callers == {threading.current_thread()} and model.cv_r2.min() > 0.99


def test_threads_remember_the_luminance_that_the_formula_gives():
    frames = np.random.default_rng(0).integers(256, size=(4, 30, 30, 3), dtype=np.uint8)
    frames[0, 0, :2] = [[0, 0, 0], [255, 255, 255]]
    first, *others = side_by_side([partial(luminance, frames)] * 4)
    np.testing.assert_allclose(first, luminance(frames / 255), atol=1e-4)
    np.testing.assert_array_equal(others, [first] * 3)
    assert not np.signbit(first[0, 0, 0]) and first[0, 0, 1] == pytest.approx(100, abs=1e-4)
