"""Whatever is given as a video has the frames, colours, shape and times that a player shows."""

import hashlib
import json
import struct
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pytest
from av.stream import Disposition
from PIL import Image

from mmsp_processors.errors import RowError
from mmsp_processors.media.description import Media
from mmsp_processors.media.video import Frame
from mmsp_processors.store.tables import from_batch, to_batch
from support.data import chat
from support.players import Track, flat, frames_of, greys, insert_box, media_of, remux, seen, write_tracks

RED, GREEN, BLUE, WHITE = (200, 40, 40), (40, 160, 60), (40, 60, 200), (255, 255, 255)
CORNER = flat(RED)
CORNER[:16, :16] = BLUE
# Transfer functions and primaries, by their numbers in H.273.
PQ, HLG, SDR = 16, 18, 1
BT2020, DISPLAY_P3 = 9, 12
BT709_TO = {
    BT2020: [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]],
    DISPLAY_P3: [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]],
}


def numbers_seen(media):
    """The numbers of the pictures from `greys` that the model gets."""
    return (seen(media).mean((1, 2, 3)) / 8).round().astype(int).tolist()


def film(**fields):
    return Track(frames_of(greys(20)), **fields)


def other(count, height, width, **fields):
    return Track(frames_of([flat(RED, height, width)] * count), **fields)


def cover(**fields):
    return Track(frames_of([flat(RED, 96, 96)], "yuvj420p"), "mjpeg", {}, **fields)


STREAMS = {
    "cover first": lambda: [cover(), film()],
    "default cover": lambda: [cover(disposition=Disposition.default), film()],
    "H.264 cover": lambda: [other(1, 96, 96), film()],
    "cover last": lambda: [film(), cover()],
    "both default": lambda: [other(20, 16, 16, disposition=Disposition.default), film(disposition=Disposition.default)],
    "smaller default": lambda: [other(20, 96, 96), film(disposition=Disposition.default)],
    "equal": lambda: [film(), other(20, 32, 48)],
}


@pytest.mark.parametrize("suffix", ["mkv", "mp4"])
@pytest.mark.parametrize("name", STREAMS)
def test_the_stream_that_a_player_shows(name, suffix, tmp_path):
    media = media_of(write_tracks(tmp_path / f"a.{suffix}", *STREAMS[name]()))
    assert (media.rows, media.columns, media.plain) == (2, 3, False)
    assert numbers_seen(media) == [0, 6, 13, 19]


@pytest.mark.parametrize("suffix", ["mkv", "ts"])
def test_the_largest_stream_if_none_is_the_default(suffix, tmp_path):
    path = write_tracks(tmp_path / f"a.{suffix}", other(20, 16, 16), film())
    assert numbers_seen(media_of(path)) == [0, 6, 13, 19]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_frame_is_stretched_and_then_rotated_and_mirrored(degrees, mirrored, suffix, tmp_path):
    wide_pixels = {"sample_aspect_ratio": Fraction(2)}
    track = Track(frames_of([CORNER[:, ::2].copy()] * 2), settings=wide_pixels, rotation=(degrees, mirrored))
    shown = np.rot90(CORNER, degrees // 90)[:, :: -1 if mirrored else 1]
    picture = seen(media_of(write_tracks(tmp_path / f"a.{suffix}", track)))[0]
    assert picture.shape == shown.shape
    assert np.abs(picture - shown).mean() < 4


def test_the_containers_pixel_shape_overrides_the_streams(tmp_path):
    path = write_tracks(tmp_path / "a.mp4", film(settings={"sample_aspect_ratio": Fraction(2)}))
    path.write_bytes(path.read_bytes().replace(b"pasp" + struct.pack(">2I", 2, 1), b"pasp" + struct.pack(">2I", 2, 3)))
    assert seen(media_of(path)).shape == (4, 32, 32, 3)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("degrees", [0, 90])
def test_the_containers_crop(degrees, suffix, tmp_path):
    framed = flat(GREEN, 64, 64)
    framed[4:36, 12:60] = CORNER
    path = write_tracks(tmp_path / "framed.mp4", Track(frames_of([framed] * 2, "yuv444p"), rotation=(degrees,)))
    clean_aperture = struct.pack(">I4s8i", 40, b"clap", 48, 1, 32, 1, 4, 1, -12, 1)
    insert_box(path, [b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"], clean_aperture)
    media = media_of(path if suffix == "mp4" else remux(path, tmp_path / "framed.mkv"))
    assert np.abs(seen(media) - np.rot90(CORNER, degrees // 90)).max() <= 3
    assert not media.plain


@pytest.mark.parametrize(("name", "number"), [("ITU601", 6), ("ITU709", 1), ("BT2020", 9)])
@pytest.mark.parametrize("colour_range", [1, 2], ids=["limited", "full"])
@pytest.mark.parametrize("backend", ["pyav", "decord"])
def test_matrices_and_ranges(name, number, colour_range, backend, tmp_path):
    if backend == "decord":
        pytest.importorskip("decord")
    frames = frames_of([flat(RED, 64, 96), flat(GREEN, 64, 96)], dst_colorspace=name, dst_color_range=colour_range)
    settings = {"colorspace": number, "color_range": colour_range}
    for file, track in {"a.mp4": Track(frames), "a.webm": Track(frames, "libvpx-vp9", {"lossless": "1"})}.items():
        media = media_of(write_tracks(tmp_path / file, replace(track, settings=settings)))
        assert np.abs(seen(media, backend)[:, 8, 8] - [RED, GREEN]).max() <= 3, file


def graded(light, transfer, primaries):
    """The signal, by BT.2100, for linear BT.709 light [colours, 3] in which white paper is 1."""
    light = light @ np.transpose(BT709_TO[primaries])
    if transfer == PQ:
        power = (light * 203 / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == HLG:
        shown = light * 203 / 1000
        scene = shown * (shown @ [0.2627, 0.6780, 0.0593]).clip(1e-9)[:, None] ** (-1 / 6)
        bright = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    return light ** (1 / 2.4)


def write_graded(path, light, transfer, primaries):
    """Writes a 10-bit clip with one stripe of 16 columns for each colour."""
    signal = graded(np.array(light), transfer, primaries)
    luma = signal @ [0.2627, 0.6780, 0.0593]
    blue = (signal[:, 2] - luma) / 1.8814
    red = (signal[:, 0] - luma) / 1.4746
    planes = np.stack([64 + 876 * luma, 512 + 896 * blue, 512 + 896 * red]).round().astype(np.uint16)
    frame = av.VideoFrame(16 * len(signal), 16, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        np.frombuffer(plane, np.uint16).reshape(16, -1)[:, : frame.width] = values.repeat(16)
    tags = {"colorspace": BT2020, "color_range": 1, "color_trc": transfer, "color_primaries": primaries}
    return write_tracks(path, Track([frame] * 2, options={"qp": "0"}, settings=tags))


@pytest.mark.parametrize(
    ("transfer", "primaries"), [(PQ, BT2020), (HLG, BT2020), (PQ, DISPLAY_P3), (SDR, BT2020), (SDR, DISPLAY_P3)]
)
def test_hdr_and_wide_gamuts_keep_their_shadows_and_midtones(transfer, primaries, tmp_path):
    colours = np.array([(0, 0, 0), (32, 32, 32), (128, 128, 128), (170, 60, 60), (60, 160, 70), (60, 70, 170)])
    media = media_of(write_graded(tmp_path / "a.mp4", (colours / 255) ** 2.4, transfer, primaries))
    assert np.abs(seen(media)[0, 8, 8::16] - colours).mean() < 1.5
    assert not media.plain


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_highlights_stay_apart(transfer, tmp_path):
    light = [[nits / 203] * 3 for nits in (100, 203, 400, 1000)]
    levels = seen(media_of(write_graded(tmp_path / "a.mkv", light, transfer, BT2020)))[0, 8, 8::16, 1]
    assert levels.tolist() == pytest.approx([189, 230, 250, 255], abs=2)  # By the curve of BT.2390.


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.ts", "mpeg2video"), ("a.mov", "qtrle")])
def test_an_interlaced_frame_shows_one_moment(name, codec, tmp_path):
    first, second = flat((30, 30, 30), 64, 96), flat((30, 30, 30), 64, 96)
    first[:, 16:32] = second[:, 48:64] = 220
    woven = first.copy()
    woven[1::2] = second[1::2]
    graph = av.filter.Graph()
    (frame,) = frames_of([woven], "rgb24" if codec == "qtrle" else "yuv420p")
    source = graph.add_buffer(frame, time_base=Fraction(1, 10))
    graph.link_nodes(source, graph.add("setfield", "tff"), graph.add("buffersink")).configure()
    graph.push(frame)
    options = {"field_order": "tt"} if codec == "qtrle" else {"flags": "+ildct+ilme", "qmax": "2"}
    track = Track([graph.pull()] * 4, codec, options)
    media = media_of(write_tracks(tmp_path / name, track))
    assert np.abs(seen(media) - first).mean() < 3
    assert not media.plain


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("b.mov", "qtrle", "argb"),
        ("a.mkv", "ffv1", "yuva420p"),
        ("vp9.webm", "libvpx-vp9", "yuva420p"),
        ("vp8.webm", "libvpx", "yuva420p"),
    ],
)
def test_transparency_is_laid_over_white_as_in_an_image(name, codec, pixel_format, tmp_path):
    pictures = [flat((8 * number,) * 3 + (255,)) for number in range(20)]
    for picture in pictures:
        picture[:, 16:32] = 0, 0, 0, 128
        picture[:, 32:] = *RED, 0
    options = {"g": "8", "auto-alt-ref": "0", "crf": "4", "b": "1M"} if "vpx" in codec else {}
    track = Track(frames_of(pictures, pixel_format), codec, options)
    frames = seen(media_of(write_tracks(tmp_path / name, track)))
    wanted = [[[8 * number] * 3, [127] * 3, WHITE] for number in (0, 6, 13, 19)]
    assert np.abs(frames[:, 8, 8::16] - wanted).max() <= 3


def test_the_padding_of_a_screen_recording_is_not_transparency(tmp_path):
    track = Track(frames_of([flat((*RED, 0))] * 2, "bgra"), "rawvideo", {})
    assert tuple(seen(media_of(write_tracks(tmp_path / "a.avi", track)))[0, 8, 8]) == RED


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv"])
def test_times_count_from_the_start_of_the_sound(suffix, tmp_path):
    path = write_tracks(tmp_path / f"a.{suffix}", film(ticks=range(20, 40)), sound_seconds=4)
    assert [frame.seconds for frame in media_of(path).frames] == pytest.approx([2, 2.6, 3.3, 3.9])
    assert numbers_seen(media_of(path, video_start=2.3, video_end=3.3, nframes=2)) == [3, 13]
    assert numbers_seen(media_of(path, video_start=1, video_end=2.5, nframes=2)) == [0, 5]
    with pytest.raises(RowError, match=r"from 0 s to 1.5 s; it is 4.0 s long, and its picture begins at 2.0 s"):
        media_of(path, video_end=1.5)


def test_a_late_picture_with_a_variable_rate(tmp_path):
    path = write_tracks(tmp_path / "a.mkv", film(ticks=[*range(20, 30), *range(30, 80, 5)]), sound_seconds=8)
    media = media_of(path, video_start=1, video_end=5, nframes=4)
    assert [frame.seconds for frame in media.frames] == pytest.approx([2, 3, 4, 5])
    assert numbers_seen(media) == [0, 10, 12, 14]


def test_a_file_starts_at_0_whatever_its_first_timestamp(tmp_path):
    assert media_of(write_tracks(tmp_path / "a.mkv", film(ticks=range(20, 40)))).frames[0].seconds == 0


def test_a_range_counts_from_where_an_edit_list_begins(tmp_path):
    path = write_tracks(tmp_path / "a.mp4", film(ticks=range(-5, 15)), sound_seconds=2)
    media = media_of(path, video_start=0.2, video_end=1, nframes=2)
    assert [frame.seconds for frame in media.frames] == pytest.approx([0.2, 1])
    assert numbers_seen(media) == [7, 15]


def test_an_edit_list_may_reorder_a_film(tmp_path):
    path = write_tracks(tmp_path / "a.mp4", film(options={"qp": "4", "g": "8", "bf": "0"}))
    tick = 1024
    insert_box(path, [b"moov", b"trak", b"edts", b"elst"], struct.pack(">3I", 500, 3 * tick, 2**16))
    data = bytearray(path.read_bytes())
    struct.pack_into(">3I", data, data.rindex(b"elst") + 8, 2, 500, 12 * tick)  # Two edits of 500 ms.
    path.write_bytes(data)
    assert numbers_seen(media_of(path, video_start=0.3, video_end=0.6, nframes=4)) == [15, 16, 3, 4]


def test_a_raw_stream_has_the_rate_that_its_codec_states(tmp_path):
    assert media_of(write_tracks(tmp_path / "a.h264", film())).frames[-1].seconds == pytest.approx(1.9)


def test_an_avi_that_pads_its_frames_with_empty_ones_keeps_its_pace(tmp_path):
    path = write_tracks(tmp_path / "a.avi", film(ticks=range(0, 60, 3)))
    assert media_of(path).frames[-1].seconds == pytest.approx(5.7)


def write_animation(path, pictures, **options):
    first, *rest = map(Image.fromarray, pictures)
    first.save(path, save_all=True, append_images=rest, lossless=True, quality=100, **options)
    return path


@pytest.mark.parametrize("suffix", ["gif", "webp", "png", "avif"])
def test_an_animation_is_a_video_with_its_own_times(suffix, tmp_path):
    steady = media_of(write_animation(tmp_path / f"a.{suffix}", greys(20), duration=100))
    assert numbers_seen(steady) == [0, 6, 13, 19]
    assert [frame.seconds for frame in steady.frames] == pytest.approx([0, 0.6, 1.3, 1.9])
    pausing = write_animation(tmp_path / f"b.{suffix}", greys(4), duration=[100, 1900, 100, 100])
    assert numbers_seen(media_of(pausing)) == [0, 1, 1, 3]


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_an_animation_without_delays_plays_as_in_a_browser(suffix, tmp_path):
    media = media_of(write_animation(tmp_path / f"a.{suffix}", greys(20), duration=0))
    assert media.frames[-1].seconds == pytest.approx(1.9)


@pytest.mark.parametrize("suffix", ["gif", "webp", "png", "avif"])
def test_a_transparent_animation_is_laid_over_white(suffix, tmp_path):
    pictures = [flat((*colour, 255)) for colour in (RED, BLUE)]
    for picture in pictures:
        picture[:, 32:] = 0
    frames = seen(media_of(write_animation(tmp_path / f"a.{suffix}", pictures, duration=100)))
    assert np.abs(frames[:, 8, 8::32] - [[RED, WHITE], [BLUE, WHITE]]).max() <= 3


def test_an_animated_pngs_fallback_picture_is_no_frame(tmp_path):
    path = write_animation(tmp_path / "a.png", [flat(RED), *greys(2)], duration=100, default_image=True)
    assert numbers_seen(media_of(path)) == [0, 1]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "GIF", "BMP", "TIFF", "MPO"])
def test_a_still_that_is_listed_as_a_video_is_an_image(kind, tmp_path):
    image = Image.fromarray(CORNER)
    pages = {"save_all": True, "append_images": [image]} if kind in ("TIFF", "MPO") else {}
    image.save(path := tmp_path / "no suffix", kind, **pages)
    assert media_of(path, video_end=3, nframes=8) == media_of(path, "image")


def test_motion_jpeg_is_a_video(tmp_path):
    with (path := tmp_path / "a.mjpeg").open("wb") as file:
        for picture in greys(20, 640, 640):
            Image.fromarray(picture).save(file, "JPEG")
    with av.open(path) as container:
        assert container.format.name == "jpeg_pipe"  # It cannot seek.
    assert numbers_seen(media_of(path)) == [0, 6, 13, 19]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_row_with_a_still_among_its_videos_has_the_tokens_of_an_image(family, build, tmp_path):
    Image.new("RGB", (1000, 1000)).save(path := str(tmp_path / "a.jpg"))
    rows = [chat("<video>Q", "A", videos=[path]), chat("<image>Q", "A", images=[path])]
    built = build(rows, {"max_pixels": 900 * 900, "nframes": 8}, family=family)
    as_video, as_image = built.samples
    assert as_video.ids.tolist() == as_image.ids.tolist()
    assert as_video.positions.tolist() == as_image.positions.tolist()
    assert not built.notices


def test_a_row_with_one_animation_is_not_a_list_of_one_frame(build, tmp_path):
    path = write_animation(tmp_path / "a.webp", greys(20), duration=100)
    (media,) = build([chat("<video>Q", "A", videos=[str(path)])]).media
    assert numbers_seen(media) == [0, 6, 13, 19]


def test_stills_with_a_placeholder_each_are_not_the_frames_of_one_video(build):
    built = build([chat("<video><video>Q", "A", videos=["large.png", "small.jpg"])])
    assert [media.kind for media in built.records[0].media] == ["image", "image"]


def test_a_record_keeps_its_stream_and_one_of_the_last_release_keeps_the_first(build, tmp_path):
    path = write_tracks(tmp_path / "a.mkv", other(20, 16, 16), film())
    (record,) = build([chat("<video>Q", "A", videos=[str(path)])]).records
    batch = to_batch([record], tmp_path / "store")
    (stored,) = from_batch(batch, 0, tmp_path / "store").media
    assert numbers_seen(stored) == [0, 6, 13, 19]

    described = json.loads(batch["media"][0].as_py())
    del described["media"][0]["view"]
    column = pa.array([json.dumps(described)], pa.large_string())
    old_batch = batch.set_column(batch.schema.get_field_index("media"), "media", column)
    (old,) = from_batch(old_batch, 0, tmp_path / "store").media
    assert np.abs(seen(old) - RED).max() <= 3
    assert old.key != stored.key


def test_an_ordinary_clip_keeps_its_identity(tmp_path):
    tags = {"colorspace": 1, "color_trc": 1, "color_primaries": 1, "sample_aspect_ratio": Fraction(101, 100)}
    track = Track(frames_of(greys(2)), settings=tags, ticks=[1, 2])
    path = write_tracks(tmp_path / "a.mkv", track, sound_seconds=1)
    frames = (Frame(0, 0.0, 100, 100), Frame(1, 0.1, 200, 100))
    media = media_of(path)
    assert media == Media("video", (str(path),), 2, 3, frames, 0.2, from_video_file=True, plain=True)
    fields = f"sources={media.sources}, rows=2, columns=3, frames={frames}, seconds_per_unit=0.2"
    described = f"Media(kind='video', {fields}, from_video_file=True, plain=True)"
    assert media.key == hashlib.sha256(described.encode()).hexdigest()[:32]
