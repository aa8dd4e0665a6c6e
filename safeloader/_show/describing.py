"""From what has been loaded to a `Snapshot`: the words, pictures and tokens of each sample."""

from __future__ import annotations

from collections.abc import Collection

from .._core.fields import FieldPath, field_name
from .._core.text import clean
from .content import Context, Fields, Loaded, LoadedSample, LoadStep
from .drawing import figures_of
from .sequences import TokenSequence, agree_on_masking, sequences_of
from .snapshot import Card, FieldLine, Picture, Snapshot
from .tokens import notices_on, token_row
from .values import Tables, field_lines, summary_text
from .vocabulary import Vocabulary

NEEDS_PILLOW = "Pictures need Pillow: pip install pillow"

_NEEDS_A_TOKENIZER = "Tokens are shown as ids. To read them as text: safeloader.show(data, tokenizer=tokenizer)"
_ROOT_OF_A_STEP = "output"
_LONGEST_NOTE = 1200


def snapshot_of(loaded: Loaded) -> Snapshot:
    """Return all that a view shows of `loaded`."""
    tokenizers = (sample.context.tokenizer for sample in loaded.samples)
    tokenizer = next((each for each in tokenizers if each is not None), None)
    vocabulary = Vocabulary(tokenizer)
    sequences = [sequences_of(sample.fields, sample.context, vocabulary) for sample in loaded.samples]
    sequences = agree_on_masking(sequences)
    all_sequences = [sequence for of_a_sample in sequences for sequence in of_a_sample]

    tables = Tables(loaded.samples, sequences, loaded.root)
    maker = _CardMaker(loaded.root, vocabulary)
    cards = []
    for position, sample in enumerate(loaded.samples):
        in_a_table = tables.singles_of(position)
        card = maker.of_sample(sample, sequences[position], in_a_table)
        is_all_in_a_table = bool(in_a_table) and card == Card(card.title)
        if not is_all_in_a_table:
            cards.append(card)

    notes = [*loaded.notes, *maker.notes]
    if all_sequences and tokenizer is None:
        notes.append(_NEEDS_A_TOKENIZER)
    batch = [FieldLine(clean(field_name(path, loaded.root)), summary_text(each)) for path, each in loaded.batch.items()]
    return Snapshot(
        title=clean(loaded.title),
        notices=tuple(notices_on(all_sequences, vocabulary)),
        notes=tuple(clean(note, _LONGEST_NOTE) for note in dict.fromkeys(notes)),
        batch=tuple(batch),
        tables=tuple(tables.all()),
        cards=tuple(cards),
    )


class _CardMaker:
    """Makes the cards of one view, and notes why any picture is missing."""

    def __init__(self, root: str, vocabulary: Vocabulary) -> None:
        self._root = root
        self._vocabulary = vocabulary
        self.notes: list[str] = []

    def of_sample(
        self, sample: LoadedSample, sequences: list[TokenSequence], in_a_table: Collection[FieldPath]
    ) -> Card:
        return Card(
            title=clean(sample.title),
            files=tuple(map(clean, sample.files)),
            error=_cleaned(sample.error),
            fields=tuple(field_lines(sample.fields, sample.context, self._root, in_a_table)),
            pictures=self._pictures(sample.fields, sample.context, self._root),
            token_rows=tuple(token_row(sequence, self._root, self._vocabulary) for sequence in sequences),
            steps=tuple(map(self._of_step, sample.steps)),
        )

    def _of_step(self, step: LoadStep) -> Card:
        return Card(
            title=clean(step.name),
            error=_cleaned(step.error),
            fields=tuple(field_lines(step.fields, step.context, _ROOT_OF_A_STEP)),
            pictures=self._pictures(step.fields, step.context, _ROOT_OF_A_STEP),
        )

    def _pictures(self, fields: Fields, context: Context, root: str) -> tuple[Picture, ...]:
        if all(kind.name == "tokens" for kind in context.kinds.values()):
            return ()
        try:
            figures = figures_of(fields, context)
        except ImportError:
            self.notes.append(NEEDS_PILLOW)
            return ()

        pictures = []
        for figure in figures:
            title = " + ".join(field_name(path, root) for path in figure.paths)
            legend = tuple((colour, clean(name, 80)) for colour, name in figure.legend)
            pictures.append(Picture(clean(title), figure.png, clean(figure.caption), legend))
        return tuple(pictures)


def _cleaned(error: str | None) -> str | None:
    if error is None:
        return None
    return clean(error, _LONGEST_NOTE)
