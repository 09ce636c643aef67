"""Makes a row with images or videos fit `cutoff_len`, first with fewer frames and then with smaller pictures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from mmsp_processors.conversation import MediaFile, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.media.description import Media, MediaLimits, Probe, file_limits, lay_out, notes_on
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.notes import Note
from mmsp_processors.samples.stream import Fit, Record, Stream
from mmsp_processors.text.cutting import Piece
from mmsp_processors.text.grounding import THOUSAND, Branch, Picture, Size
from mmsp_processors.text.streams import media_stream, spell_media
from mmsp_processors.text.subtitles import spell_with_subtitles
from mmsp_processors.text.truncation import fit_limits, narrowest, widest

Marks = Mapping[MediaFile, str]  # The text that stands for each file in a prompt.
Tokenise = Callable[[Sequence[Turn], Marks], list[Piece]]
_MediaByFile = dict[MediaFile, Media]


@dataclass(frozen=True)
class MediaRow:
    """A row with media, which can be tokenised for any choice of frames and sizes."""

    branches: Sequence[Branch]
    tokenise: Tokenise
    escape: Callable[[str], str]  # It makes the control tokens in a subtitle plain text.
    probes: Mapping[MediaFile, Probe]  # The files are in the order of the text.
    rules: VisionRules
    limits: MediaLimits
    is_question: bool

    @property
    def first_file(self) -> MediaFile:
        return next(iter(self.probes))

    def lay_out(self, ceiling: MediaLimits, shared: MediaLimits | None = None) -> _MediaByFile:
        """Chooses each file's frames and size under the `ceiling`. The first file is under `shared` too."""
        ceilings = dict.fromkeys(self.probes, ceiling)
        if shared:
            ceilings[self.first_file] = narrowest([ceiling, shared])
        return {file: lay_out(probed, self.limits, self.rules, ceilings[file]) for file, probed in self.probes.items()}

    def pictures(self, media: _MediaByFile) -> dict[MediaFile, Picture]:
        pictures = {}
        side = self.rules.token_side
        for file, item in media.items():
            probed = self.probes[file]
            in_model = Size(item.columns * side, item.rows * side) if self.rules.pixel_boxes else THOUSAND
            pictures[file] = Picture(file=Size(probed.width, probed.height), model=in_model)
        return pictures

    def streams(self, media: _MediaByFile) -> tuple[Stream, ...]:
        marks = {}
        spans_by_file = {}
        for file, item in media.items():
            if file.subtitles and item.frames:
                marks[file], spans_by_file[file] = spell_with_subtitles(item, self.rules, file.subtitles, self.escape)
            else:
                marks[file], spans_by_file[file] = spell_media(item, self.rules)
        pictures = self.pictures(media)
        streams = []
        for branch in self.branches:
            pieces = self.tokenise(branch.placed(pictures), marks)
            spans = [span for file in branch.files for span in spans_by_file[file]]
            streams.append(media_stream(pieces, spans, self.rules))
        return tuple(streams)

    def length(self, streams: Sequence[Stream]) -> int:
        """Returns the length that counts against `cutoff_len`."""
        if self.is_question:  # Its label is hidden from the model, so it takes no room from the frames.
            return max(len(stream) - stream.targets for stream in streams)
        return max(map(len, streams))


def fit_media(record: Record, row: MediaRow, cutoff: int, shared: MediaLimits | None, notes: set[Note]) -> Record:
    """Returns the record with the row's streams. `shared` limits the row's first image or video."""
    no_ceiling = widest([file_limits(probed.shown, row.limits) for probed in row.probes.values()])
    whole = row.lay_out(no_ceiling)
    for file, probed in row.probes.items():
        notes.update(notes_on(probed, whole[file]))
    record = replace(record, streams=row.streams(whole))
    whole_length = row.length(record.streams)
    group = record.prefix_key

    is_too_long = whole_length > cutoff
    if shared and not is_too_long:  # Fewer frames may meet longer subtitles.
        is_too_long = row.length(row.streams(row.lay_out(no_ceiling, shared))) > cutoff
    ceiling = _fitting_ceiling(row, no_ceiling, cutoff, shared) if is_too_long else None
    media = row.lay_out(ceiling or no_ceiling, shared) if ceiling or shared else whole
    first = media[row.first_file]
    if media != whole:
        is_smaller = any(item.frame_pair_tokens < whole[file].frame_pair_tokens for file, item in media.items())
        shortened = f"{'smaller pictures' if is_smaller else 'fewer frames'}, from {whole_length} tokens"
        if shared:
            shortened += f", as for the other rows on its {first.kind}"
        record = replace(record, streams=row.streams(media), shortened=shortened)
    if first.frames and first.frame_pair_tokens < whole[row.first_file].frame_pair_tokens:
        group += " at its least"  # A row with room for only one small frame pair must not take that from others.

    box_scale = None
    if row.is_question:
        box_scale = row.branches[0].way_back(row.pictures(media), row.rules.pixel_boxes)
    return replace(record, box_scale=box_scale, fit=Fit(group, first.key, ceiling))


def _fitting_ceiling(row: MediaRow, no_ceiling: MediaLimits, cutoff: int, shared: MediaLimits | None) -> MediaLimits:
    def fits(ceiling: MediaLimits) -> bool:
        return row.length(row.streams(row.lay_out(ceiling, shared))) <= cutoff

    ceiling = fit_limits(no_ceiling, fits)
    if ceiling is None:
        raise RowError(f"it exceeds cutoff_len {cutoff} even with its media at their smallest; raise cutoff_len")
    return ceiling
