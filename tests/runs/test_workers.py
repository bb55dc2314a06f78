import itertools
import threading

import pytest

from vitscope.runs.workers import in_workers


def test_results_come_in_order_from_other_threads():
    results = [future.result() for _, future in in_workers(lambda n: (n, threading.get_ident()), range(20))]
    assert [number for number, _ in results] == list(range(20))
    assert threading.get_ident() not in {thread for _, thread in results}


def test_only_a_few_items_are_taken_ahead():
    items = itertools.count()
    next(in_workers(str, items, ahead=3))
    assert next(items) == 4


@pytest.mark.parametrize(
    ("error", "on_outputs", "handed_over"),
    [(KeyboardInterrupt, True, ["1", "2"]), (KeyboardInterrupt, False, []), (OSError, False, ["1", "2"])],
)
def test_work_that_was_begun_is_handed_over_but_ctrl_c_gives_the_model_no_more_inputs(error, on_outputs, handed_over):
    stopped = threading.Event()

    def items():
        yield from (1, 2)
        stopped.set()
        raise error

    finished = []
    with pytest.raises(error):
        for _, future in in_workers(lambda n: stopped.wait(5) and str(n), items(), ahead=5, promptly=on_outputs):
            finished.append(future.result())
    assert finished == handed_over
