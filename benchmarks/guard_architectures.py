"""Guard real architectures at several batch sizes, in train and eval. Nothing may be found, and nothing may change."""

import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))

from architectures import ARCHITECTURES, findings_on


def main():
    failed = 0
    names = sys.argv[1:] or list(ARCHITECTURES)
    for name in names:
        try:
            problems = [str(finding) for finding in findings_on(name)]
        except Exception as error:
            problems = [f"{type(error).__name__}: {error}"]
        failed += bool(problems)
        print(f"{name:40} {problems[0] if problems else 'ok'}", flush=True)
    print(f"{len(names) - failed} of {len(names)} architectures have no finding and no change")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
