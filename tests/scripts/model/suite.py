"""Runs every test of rdma-core that docs/internals/model.md does not excuse. Each must pass, not skip.

usage: suite.py FOLDER_THAT_HOLDS_TESTS MODEL_MD
"""

import fnmatch
import importlib
import os
import random
import re
import sys
import unittest
from pathlib import Path

from pyverbs.device import get_device_list
from pyverbs.enums import IBV_QP_INIT_ATTR_PD
from pyverbs.qp import QPCap


def load(folder):
    sys.path[:0] = [folder, f"{folder}/tests"]
    # Left to choose, the suite takes an iWARP GID for an empty one.
    sys.argv[1:] = ["--dev", get_device_list()[0].name.decode(), "--gid", "0"]
    tests = importlib.import_module("tests")
    tests.parser.parse_args()
    # It draws SGE counts from 1 to half the device's limit, and erdma's limit is 1.
    tests.utils.random_qp_cap = lambda device: QPCap(
        *(random.randint(1, device.max_qp_wr // 8) for _ in range(2)), 1, 1
    )
    # It may draw creation flags too, and then skips, since erdma takes none.
    tests.utils.random_qp_create_mask = lambda *_: IBV_QP_INIT_ATTR_PD
    return list(flatten(unittest.defaultTestLoader.loadTestsFromModule(tests)))


def flatten(suite):
    for member in suite:
        if isinstance(member, unittest.TestSuite):
            yield from flatten(member)
        else:
            yield member


def excuses(page):
    table = Path(page).read_text().split("### Tests that do not apply")[1].split("\n#")[0]
    first_cells = re.findall(r"^\|([^|]*)\|", table, re.MULTILINE)
    return re.findall(r"`([^`]+)`", "".join(first_cells))


def covers(excuse, test):
    _, module, _, method = test.id().split(".")
    return fnmatch.fnmatch(f"{module}.{method}".replace("test_", ""), excuse)


def passes(test):
    """Each test gets a process, since some leave objects that crash a later collection."""
    if os.fork() == 0:
        random.seed(test.id())
        result = unittest.TestResult()
        test.run(result)
        problems = result.errors + result.failures + result.skipped
        for _, problem in problems:
            print(test.id(), problem, file=sys.stderr, flush=True)
        os._exit(len(problems))
    return os.wait()[1] == 0


def main(folder, page):
    tests, excused = load(folder), excuses(page)
    stale = [excuse for excuse in excused if not any(covers(excuse, test) for test in tests)]
    assert not stale, f"these name no test: {stale}"
    chosen = [test for test in tests if not any(covers(excuse, test) for excuse in excused)]
    failed = [test.id() for test in chosen if not passes(test)]
    assert chosen and not failed, f"these did not pass: {failed}"
    print(f"{len(chosen)} of rdma-core's {len(tests)} tests apply, and pass")


main(*sys.argv[1:])
