"""Fixes a question's frames, sizes and boxes as a model saw them, so that no limit or entry decides them again."""

from dataclasses import replace

from qwen_vl_utils.vision_process import IMAGE_MIN_TOKEN_NUM

from mmsp_processors.conversation import Conversation, MediaFile, MediaOptions, Turn
from mmsp_processors.media.description import Media, MediaLimits, file_limits, probe
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.samples.stream import Stream
from mmsp_processors.text.grounding import THOUSAND, BoxStyle, Branch, Picture, Size, with_names


def pinned_prompt(
    question: Conversation, stream: Stream, boxes: BoxStyle | None, rules: VisionRules | None, limits: MediaLimits
) -> list[Turn]:
    """Returns the turns before the label, with their boxes in the model's coordinates.

    `stream` is the question as it was encoded with the other arguments.
    """
    (branch,) = question.branches
    (objects,) = question.objects
    turns = with_names(branch, objects, boxes.format) if boxes else list(branch)
    files = [file for turn in turns for file in turn.files]
    first_spans = [span for span in stream.media_spans if span.offset == 0]
    media = {file: span.media for file, span in zip(files, first_spans, strict=True)}
    if boxes and (boxes.units or objects.boxes):
        pictures = {file: _picture(file, item, rules) for file, item in media.items() if rules}
        turns = list(Branch(turns, objects, boxes, is_strict=False).placed(pictures))
    if not rules:
        return turns[:-1]
    pinned = {file: replace(file, options=_options(file, item, rules, limits)) for file, item in media.items()}
    return [_with_files(turn, pinned) for turn in turns[:-1]]


def _with_files(turn: Turn, files: dict[MediaFile, MediaFile]) -> Turn:
    return replace(turn, parts=tuple(part if isinstance(part, str) else files[part] for part in turn.parts))


def _resized(media: Media, rules: VisionRules) -> Size:
    return Size(media.columns * rules.token_side, media.rows * rules.token_side)


def _picture(file: MediaFile, media: Media, rules: VisionRules) -> Picture:
    probed = probe(MediaFile(file.kind, file.source))
    return Picture(Size(probed.width, probed.height), _resized(media, rules) if rules.pixel_boxes else THOUSAND)


def _size_options(file: MediaFile, media: Media, rules: VisionRules, limits: MediaLimits) -> MediaOptions:
    if media.frame_pair_tokens >= IMAGE_MIN_TOKEN_NUM:
        width, height = _resized(media, rules)
        return MediaOptions(resized_height=height, resized_width=width)
    # A stated size would be enlarged to that many tokens, so the limits that led to this one are stated instead.
    own = file_limits(replace(file, kind=media.kind), limits)
    least, most = own.image_min_pixels, own.image_max_pixels
    if media.frames:
        least, most = own.video_min_pixels, own.video_max_pixels
    return MediaOptions(min_pixels=min(least, most), max_pixels=most, total_pixels=file.options.total_pixels)


def _options(file: MediaFile, media: Media, rules: VisionRules, limits: MediaLimits) -> MediaOptions:
    """Returns the options under which any limits lay the file out as `media`."""
    sized = _size_options(file, media, rules, limits)
    if not media.frames:
        return sized
    stated = file.options
    count = len(media.frames)
    ranged = replace(sized, video_start=stated.video_start, video_end=stated.video_end)
    if stated.nframes and media.from_video_file:
        return replace(ranged, nframes=count)
    min_frames = min(stated.min_frames, count) if stated.min_frames else None
    return replace(ranged, fps=stated.fps or limits.video_fps, min_frames=min_frames, max_frames=count)
