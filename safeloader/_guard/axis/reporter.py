"""Turning what the checks of the batch axis find into findings, and those into errors or warnings."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

from torch import nn

from ..._core.boundary import not_checked
from ..._core.checks import NOT_CHECKED, Check
from ..._core.errors import BatchAxisError
from ..._core.findings import Finding, amend
from ..._core.journal import Journal
from ..._core.options import Options
from .. import compat
from ..modules import layer_in_words
from ..stack import current_function, current_line
from .batch_axis import Origin
from .checks import Misread, batch_as_channels
from .layers import CONVOLUTIONS, SEQUENCE_LAYERS, has_convolutions
from .unseen_batch import UnseenBatchCounter, record_quietly

# The class of such a layer says what it computes, so a message need not name the function too.
_SELF_EXPLAINING_LAYERS = (*CONVOLUTIONS, *SEQUENCE_LAYERS, nn.Linear)


def add_notes(error: BaseException, findings: Iterable[Finding]) -> None:
    """Note on an exception the misreads that may have caused it. `add_note` is new in Python 3.11."""
    for finding in findings:
        vars(error).setdefault("__notes__", []).append(f"safeloader: {finding.check}: {finding}")


class AxisReporter:
    """Reports the misreads of one guard's model, and remembers what its earlier calls have shown."""

    def __init__(
        self, root: nn.Module, batch_size: int | None, checks: Sequence[Check], journal: Journal, options: Options
    ) -> None:
        self.batch_size = batch_size
        self.checks = checks
        self.channels_check = next(check for check in checks if check.function is batch_as_channels)
        self.has_taken_batches = False  # one of its convolutions has been given a proper batch
        self.takes_single_images = False  # under `torch.compile`, one has been given what seems to be one sample
        self._root = weakref.ref(root)
        self._journal = journal
        self._options = options
        self._has_convolutions = has_convolutions(root)
        self._is_enforced = any(check.id in options.enforce for check in (*checks, NOT_CHECKED))
        self.unseen_batches = UnseenBatchCounter(journal, options, batch_size, self._is_enforced)

    def misreads(self) -> list[Finding]:
        """Return the guard's findings so far that are about the batch axis."""
        ids = {check.id for check in self.checks}
        return [finding for finding in self._journal.findings if finding.check in ids]

    def report(self, misread: Misread, module: nn.Module, size: int) -> Finding | None:
        """Raise a misread that is an error in strict mode. Otherwise warn, and return its finding unless ignored."""
        if misread.check in self._options.ignore:
            return None
        self.unseen_batches.is_counting = False
        finding = self._options.enforced(self._finding(misread, module, size))
        key = (finding.check, finding.layer, finding.level)
        if finding.level != "error" or self._options.mode != "strict":
            self._journal.warn_once(amend(finding, action="delivered"), self._options, key)
            return finding

        finding = amend(finding, action="raised")
        if self._journal.add_if_absent(key):  # a program may catch the error at every step
            (finding,) = self._journal.record([finding], self._options)
        raise BatchAxisError(finding)

    def report_lost_axis(self, origin: Origin) -> None:
        """Put on record that the axis was lost. Right models do that, so it warns only under `enforce=`."""
        # Once the batch has been read as something else, or a part has not been checked, that is no news.
        if any(finding.check.startswith(("batch-as", NOT_CHECKED.id)) for finding in self._journal.findings):
            return
        finding = not_checked(
            f"the guard lost the batch axis in {origin.text}, so most of the model's weights are not checked",
            "to check the layers after it, guard that part of the model by itself and call it once on a batch",
        )
        finding = amend(finding, at=origin.line)
        if self._is_enforced:
            self._journal.warn_once(finding, self._options, "lost")
        else:
            record_quietly(finding, self._journal, self._options, "lost")

    def report_compiled_code(self) -> None:
        """Warn that the batch axis is not followed under `torch.compile`."""
        if self._has_convolutions:
            problem = "under torch.compile the guard checks only that convolution modules are given batches"
            advice = "for the other checks, call the uncompiled model once on a real batch"
        else:
            problem = "under torch.compile the guard cannot follow the batch axis"
            advice = "to check it, call the uncompiled module once on a real batch"
        self._journal.warn_once(not_checked(problem, advice), self._options)

    def _finding(self, misread: Misread, module: nn.Module, size: int) -> Finding:
        """Return the finding for a misread in the module that is running now."""
        layer = subject = type(module).__name__
        name = self._name_of(module)
        if name:
            layer = name
            subject = f"{layer_in_words(name)} ({subject})"
        function = current_function() or misread.function
        if function and not isinstance(module, _SELF_EXPLAINING_LAYERS):
            subject = f"{function} in {subject}"

        advice = list(misread.help)
        if misread.check == self.channels_check.id:
            advice[1:1] = self._advice_on_out_channels(module, size)
        advice.append(f'if this is meant, pass ignore="{misread.check}" to guard')
        return Finding(
            misread.check,
            f"{subject} {misread.problem}",
            misread.level,
            layer=layer,
            got=misread.got,
            at=current_line(),
            origin=_origin_in_words(misread.origin),
            help=tuple(advice),
        )

    def _named_modules(self) -> list[tuple[str, nn.Module]]:
        root = self._root()
        if root is None:
            return []
        return list(root.named_modules())

    def _name_of(self, module: nn.Module) -> str | None:
        """Return the module's path in the model, which is empty for the model itself, or None if it is no part."""
        names = {compat.identity(part): name for name, part in self._named_modules()}
        return names.get(compat.identity(module))

    def _advice_on_out_channels(self, module: nn.Module, size: int) -> list[str]:
        """Return a help line if the model was sized to take the batch as channels, and to give it back as channels."""
        convolutions = [(name, part) for name, part in self._named_modules() if isinstance(part, CONVOLUTIONS)]
        if size <= 1 or not convolutions:
            return []
        name, last = convolutions[-1]
        if last.out_channels != size or getattr(module, "in_channels", None) != size:
            return []
        layer = layer_in_words(name or type(module).__name__)
        return [f"{layer} has out_channels={size}, the batch size too; it likely needs 1"]


def _origin_in_words(origin: Origin | None) -> str | None:
    if origin is None:
        return None
    line = origin.line
    if not line:
        return origin.text
    return f"{origin.text} at {line}"
