"""Guard real architectures. As they are, nothing may be found or changed. With a faulty head, that must be caught."""

import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))

from architectures import ARCHITECTURES, catches_a_faulty_head, findings_on

LEAST_CAUGHT = 0.95
WAYS = {"as yielded": False, "changed in the loop, at a colliding size": True}


def main():
    failed, caught = 0, dict.fromkeys(WAYS, 0)
    names = sys.argv[1:] or list(ARCHITECTURES)
    for name in names:
        try:
            problems = [str(finding) for finding in findings_on(name)]
        except Exception as error:
            problems = [f"{type(error).__name__}: {error}"]
        failed += bool(problems)
        for way, changed in WAYS.items():
            caught[way] += (is_caught := catches_a_faulty_head(name, changed))
            problems += [] if is_caught else [f"missed {way}"]
        print(f"{name:40} {'; '.join(problems) or 'ok'}", flush=True)
    print(f"{len(names) - failed} of {len(names)} architectures have no finding and no change")
    for way, number in caught.items():
        print(f"A faulty head, with the batch {way}: caught in {number} of {len(names)} ({number / len(names):.0%})")
    return bool(failed) or min(caught.values()) < LEAST_CAUGHT * len(names)


if __name__ == "__main__":
    sys.exit(main())
