import inspect
import pickle
import traceback

import pytest

import safeloader
from safeloader._core.errors import OriginalError, sample_error

CLASSES = [name for name in safeloader.__all__ if isinstance(getattr(safeloader, name), type)]
FINDING = safeloader.Finding("schema", "is odd", index=3)


def last_line(error):
    return traceback.format_exception_only(type(error), error)[0].splitlines()[0]


@pytest.mark.parametrize("name", [name for name in safeloader.__all__ if callable(getattr(safeloader, name))])
def test_every_public_class_and_function_has_source(name):
    source = inspect.getsource(getattr(safeloader, name))
    assert f"class {name}" in source or f"def {name}(" in source


@pytest.mark.parametrize("name", CLASSES)
def test_a_pickle_that_names_a_class_by_its_public_path_loads(name):
    assert pickle.loads(f"csafeloader\n{name}\n.".encode()) is getattr(safeloader, name)


@pytest.mark.parametrize("name", ["SafeLoaderError", "SampleError", "BatchAxisError", "SafeLoaderWarning"])
def test_a_traceback_gives_the_public_name_and_its_text_gives_the_finding_again(name):
    cls = getattr(safeloader, name)
    assert last_line(cls(FINDING)) == f"safeloader.{name}: sample 3 is odd"
    rebuilt = cls("Caught in a worker.\n" + "".join(traceback.format_exception(cls(FINDING))))
    assert (rebuilt.finding.check, rebuilt.finding.problem) == ("schema", "sample 3 is odd")


def test_an_error_that_was_pickled_with_a_cause_loads_with_the_users_class():
    data = pickle.dumps(sample_error(FINDING, OriginalError.of(KeyError("label"), keep_class=True)), protocol=0)
    stored = data.replace(b"safeloader._core.findings\n", b"safeloader\n")
    assert stored != data
    error = pickle.loads(stored)
    assert isinstance(error, KeyError)
    assert error.finding == FINDING
    assert last_line(error) == "safeloader.SampleError: sample 3 is odd"
