"""Videos and pictures as they really come."""

import struct
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from mmsp_processors.conversation import MediaFile
from mmsp_processors.errors import RowError
from mmsp_processors.media import images, pixels, video, video_decoding
from mmsp_processors.media.description import MediaLimits, lay_out, probe
from mmsp_processors.media.images import decode_image, probe_image
from mmsp_processors.media.pixels import Decoding
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.media.synthetic import write_video
from mmsp_processors.media.video import probe_video
from mmsp_processors.media.video_decoding import decode_video
from stock.reference import all_frames
from support.data import pictures
from support.footage import footage

RULES, COUNT, GOP = VisionRules(0, 1), 150, {"g": "20"}
HEVC = {"codec": "libx265", "options": {"x265-params": "keyint=20:log-level=none", "preset": "ultrafast"}}
VIDEOS = {
    "h264.mp4": {"options": GOP},
    "h264.mkv": {"options": GOP},
    "h264.mov": {"options": GOP},
    "h264.avi": {"options": GOP},
    "h264.ts": {"options": GOP},
    "mpeg4.avi": {"codec": "mpeg4"},
    "hevc.mp4": HEVC,
    "hevc.ts": HEVC,
    "vp9.webm": {"codec": "libvpx-vp9", "options": GOP | {"deadline": "realtime", "cpu-used": "8"}},
    "vp8.webm": {"codec": "libvpx", "options": GOP | {"deadline": "realtime"}},
    "av1.mkv": {"codec": "libsvtav1", "options": GOP | {"preset": "12"}},
    "fragmented.mp4": {"options": GOP, "container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "variable.mkv": {"options": GOP, "ticks": [n + max(0, n - 75) * 2 for n in range(COUNT)]},
    "edit list.mp4": {"options": GOP, "ticks": list(range(-7, COUNT - 7))},
}


@pytest.fixture(scope="module", params=VIDEOS)
def clip(request, tmp_path_factory):
    return str(
        write_video(tmp_path_factory.mktemp("clip") / request.param, pictures(COUNT, 64, 96), **VIDEOS[request.param])
    )


def decode_frame_pairs(*arguments):
    return torch.stack(list(pixels.decode_frame_pairs(*arguments)))


def media_of(path, **limits):
    return lay_out(probe(MediaFile("video", str(path))), MediaLimits(**limits), RULES)


def test_any_frames_equal_those_of_decoding_it_all(clip):
    frames, index = all_frames(clip)[0], probe_video(clip)
    assert index.count == len(frames) == (COUNT - 7 if "edit" in clip else COUNT)
    assert index.count / index.rate == pytest.approx(29.8 if "variable" in clip else len(frames) / 10, rel=0.01)
    for numbers in ([0, 1, 19, 20, 20, 77, len(frames) - 1], [58, 139]):
        for number, picture in zip(numbers, decode_video(clip, index.frames(numbers), 60), strict=True):
            assert np.array_equal(picture, frames[number]), number
    chosen = media_of(clip).frames
    assert (chosen[0].number, chosen[-1].number) == (0, len(frames) - 1)


def test_decord_gives_the_same_frames_or_is_not_used(clip):
    pytest.importorskip("decord")
    media = media_of(clip)
    if any(name in clip for name in ("hevc", "av1", ".ts", "edit")):
        assert not media.plain
    assert media.plain or "h264.mp4" not in clip
    ours, theirs = (
        decode_frame_pairs(media, [1, 9], RULES, Decoding(backend)).float() for backend in ("pyav", "decord")
    )
    assert (ours - theirs).abs().mean() < 2  # Their colour conversions round differently; another frame is 60 away.


def test_probing_decodes_nothing(clip, monkeypatch):
    class PacketsOnly:
        def __init__(self, container):
            for name in ("demux", "format", "streams", "start_time"):
                setattr(self, name, getattr(container, name))

    opened = video.open_video

    @video.contextmanager
    def watched(path):
        with opened(path) as container:
            yield PacketsOnly(container)
            assert not container.streams.video[0].codec_context.is_open

    monkeypatch.setattr(video, "open_video", watched)
    assert probe_video(clip).count > 100


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv"])
@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation(degrees, suffix, tmp_path):
    path = str(write_video(tmp_path / f"phone.{suffix}", pictures(2), rotation=degrees))
    with av.open(path) as container:
        frame = next(container.decode(video=0))
    upright, index = np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90), probe_video(path)
    assert frame.rotation % 360 == degrees
    assert (index.height, index.width) == upright.shape[:2]
    assert np.array_equal(next(decode_video(path, index.frames([0]), 60)), upright)


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv", "cut.avi", "cut.ts"])
def test_a_cut_file_gives_the_frames_that_are_there_or_a_named_error(name, tmp_path):
    options = {"movflags": "faststart"} if name.endswith("mp4") else None
    path = write_video(tmp_path / name, pictures(COUNT), options=GOP | {"bf": "0"}, container_options=options)
    whole, promised = all_frames(path)[0], media_of(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    index = probe_video(str(path))
    assert 50 < index.count < 90
    assert np.array_equal(next(decode_video(str(path), index.frames([index.count - 2]), 60)), whole[index.count - 2])
    with pytest.raises(RowError, match=name):
        decode_frame_pairs(promised, [promised.frame_pairs - 1], RULES)


@pytest.mark.parametrize("content", [b"", b"no video" * 99])
def test_a_file_that_is_no_video_is_named(content, tmp_path):
    (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(RowError, match=r"bad\.mp4"):
        probe_video(str(tmp_path / "bad.mp4"))


def test_decoding_has_a_time_limit(media, monkeypatch):
    clock = iter(range(0, 10**6, 100))
    monkeypatch.setattr(video_decoding, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with pytest.raises(RowError, match=r"long\.mp4.*decode_timeout"):
        decode_frame_pairs(media_of(media / "long.mp4"), [3], RULES, Decoding(seconds=50))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_screen_recording_is_sampled_and_labelled_by_its_real_times(suffix, tmp_path):
    ticks = [*range(60), *range(60, 600, 30)]  # 2 s at 30 a second, then 18 s at 1.
    path = write_video(tmp_path / f"screen.{suffix}", pictures(78), rate=30, ticks=ticks)
    media = media_of(path)
    assert (len(media.frames), media.seconds_per_unit) == (40, pytest.approx(1, abs=1e-3))
    for frame, moment in zip(media.frames, np.linspace(0, 19, 40), strict=True):
        assert frame.number == sum(tick / 30 <= moment for tick in ticks) - 1
        assert frame.seconds == pytest.approx(ticks[frame.number] / 30, abs=1e-3)
    plain = all_frames(path)[0]
    for frame, picture in zip(media.frames, decode_video(str(path), media.frames, 60), strict=True):
        assert np.array_equal(picture, plain[frame.number])


@pytest.mark.parametrize("starts", [(0, 20_000), (20_000, 0), (300, 0), (0, 0), (0, 25), (0, 9000, 100)], ids=str)
def test_recordings_that_were_joined_follow_each_other(starts, tmp_path):
    parts = [
        write_video(tmp_path / f"{n}.ts", pictures(50, seed=n), options=GOP, ticks=list(range(start, start + 50)))
        for n, start in enumerate(starts)
    ]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    plain, media = [picture for part in parts for picture in all_frames(part)[0]], media_of(path)
    assert (len(media.frames), media.frames[-1].number) == (10 * len(parts), len(plain) - 1)
    assert [frame.seconds for frame in media.frames] == pytest.approx([frame.number / 10 for frame in media.frames])
    for frame, picture in zip(media.frames, decode_video(str(path), media.frames, 60), strict=True):
        assert np.array_equal(picture, plain[frame.number])
    assert [note.name for note in probe_video(str(path)).notes] == ["a video whose timestamps jump"]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
def test_rounded_timestamps_are_still_a_constant_rate(suffix, tmp_path):
    path = write_video(tmp_path / f"film.{suffix}", pictures(100), rate=Fraction(24000, 1001))
    frames, rate = media_of(path).frames, probe_video(str(path)).rate
    assert [frame.number for frame in frames] == [0, 14, 28, 42, 57, 71, 85, 99]
    assert [frame.seconds for frame in frames] == [frame.number / rate for frame in frames]
    assert rate == pytest.approx(24000 / 1001, rel=1e-3)


def test_a_camera_that_drops_a_frame_is_sampled_as_at_inference(tmp_path):
    path = write_video(tmp_path / "phone.mp4", pictures(90), rate=30, ticks=[n + (n > 5) for n in range(90)])
    assert [frame.number for frame in media_of(path).frames] == [0, 18, 36, 53, 71, 89]


@pytest.mark.parametrize(
    ("matrix", "name"), [("YCgCo", "YCgCo"), ("bt2020c", "BT.2020"), ("ICtCp", "ICtCp"), ("bt2020nc", ""), ("fcc", "")]
)
def test_colours_that_cannot_be_decoded_are_named_by_the_header(matrix, name, tmp_path):
    path = str(write_video(tmp_path / "odd.mp4", pictures(2), options={"x264-params": f"colormatrix={matrix}"}))
    if name:
        with pytest.raises(RowError, match=rf"odd\.mp4 stores its colours as {name}"):
            probe_video(path)
    else:
        assert np.array_equal(next(decode_video(path, probe_video(path).frames([0]), 60)), all_frames(path)[0][0])


@pytest.mark.parametrize(("tags", "grey", "notes"), [({}, 8, ["a 16-bit image"]), ({281: 4095}, 128, [])])
def test_a_12_bit_scan_is_shown_as_its_tags_say_or_is_noted(tags, grey, notes, tmp_path):
    Image.new("I;16", (8, 8), 2048).save(path := str(tmp_path / "scan.tiff"), tiffinfo=tags)
    assert decode_image(path)[0, 0].tolist() == [grey] * 3
    assert [note.name for note in probe(MediaFile("image", path)).notes] == notes


def test_a_list_of_frames(media):
    files = tuple(str(media / name) for name in ("large.png", "small.jpg", "small.jpg"))
    chosen = lay_out(probe(MediaFile("video", files)), MediaLimits(video_fps=1), RULES)
    frames = decode_frame_pairs(chosen, [0, 1], RULES).flatten(0, 1)
    assert (chosen.seconds_per_unit, len(frames)) == (2, 4)
    assert torch.equal(frames[1], frames[3]) and not torch.equal(frames[0], frames[1])


SEEN = np.zeros((32, 48, 3), dtype=np.uint8) + np.uint8([200, 40, 40])
SEEN[:16, :16] = 40, 40, 200


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic", "avif"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(3, np.rot90(SEEN, 2)), (6, np.rot90(SEEN)), (5, SEEN.swapaxes(0, 1))]
)
def test_orientation(orientation, stored, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(
        path := str(tmp_path / f"photo.{suffix}"), exif=exif.tobytes(), quality=95
    ) if suffix != "tiff" else Image.fromarray(stored).save(path := str(tmp_path / "scan.tiff"), exif=exif)
    assert probe_image(path) == (32, 48)
    assert np.abs(decode_image(path).astype(int) - SEEN).mean() < 5


def _flat(mode, value):
    return Image.new(mode, (8, 8), value)


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("clear.png", _flat("RGBA", (0, 0, 0, 0)), {}, (255, 255, 255)),
        ("half.png", _flat("LA", (0, 128)), {}, (127, 127, 127)),
        ("clear.gif", _flat("P", 0), {"transparency": 0}, (255, 255, 255)),
        ("deep.png", _flat("I;16", 32896), {}, (128, 128, 128)),
        ("clear deep.png", _flat("I;16", 300), {"transparency": 300}, (255, 255, 255)),
        ("opaque deep.png", _flat("I;16", 32896), {"transparency": 128}, (128, 128, 128)),
        ("negative.tiff", _flat("I;16", 16448), {"tiffinfo": {262: 0}}, (191, 191, 191)),
        ("lab.tiff", _flat("LAB", (137, 128, 128)), {}, (128, 128, 128)),
        ("half palette.png", _flat("P", 0), {"transparency": bytes([128])}, (127, 127, 127)),
        ("float.tiff", _flat("F", 0.5), {}, (128, 128, 128)),
        ("fax.tiff", _flat("1", 1), {}, (255, 255, 255)),
        ("print.jpg", _flat("CMYK", (0, 255, 255, 0)), {}, (255, 0, 0)),
        ("broken profile.png", _flat("RGB", (9, 99, 199)), {"icc_profile": b"junk"}, (9, 99, 199)),
    ],
)
def test_colour_modes(name, image, options, colour, tmp_path):
    image.save(tmp_path / name, **options)
    assert decode_image(str(tmp_path / name))[4, 4].tolist() == pytest.approx(colour, abs=2)


def test_a_colour_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    _flat("RGB", (255, 0, 0)).save(
        tmp_path / "wide.png", icc_profile=swapped.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))
    )
    assert decode_image(str(tmp_path / "wide.png"))[0, 0].tolist() == pytest.approx((0, 0, 255), abs=3)


def _chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "clear", "grey"),
    [
        (16, 0, struct.pack(">2H", 0, 32896), [0], 128),
        (16, 2, struct.pack(">6H", *[4660] * 3, *[32896] * 3), [4660] * 3, 128),
        (16, 4, struct.pack(">4H", 0, 0, 32896, 65535), [], 128),
        (4, 0, bytes([0x38]), [3], 136),
        (2, 0, bytes([0b0110_0000]), [1], 170),
    ],
)
def test_a_pngs_transparency_at_any_depth(bits, colour_type, row, clear, grey, tmp_path):
    """The first of the two pixels is transparent."""
    header = _chunk(b"IHDR", struct.pack(">2I5B", 2, 1, bits, colour_type, 0, 0, 0))
    transparency = _chunk(b"tRNS", struct.pack(f">{len(clear)}H", *clear)) if clear else b""
    body = _chunk(b"IDAT", zlib.compress(b"\0" + row)) + _chunk(b"IEND", b"")
    (path := tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + transparency + body)
    assert decode_image(str(path)).tolist() == [[[255] * 3, [grey] * 3]]


@pytest.mark.parametrize(
    ("mode", "value"),
    [("RGB", (55, 55, 55)), ("RGBA", (55, 55, 55, 255)), ("L", 55), ("LA", (55, 255)), ("I;16", 14135)],
)
def test_a_linear_profile_is_applied_though_it_is_named_srgb(mode, value, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    curve = profile.index(b"para")
    profile = profile[: curve + 8] + struct.pack(">2HI", 0, 0, 2**16) + profile[curve + 16 :]  # A gamma of 1.
    if not mode.startswith("RGB"):
        profile = profile.replace(b"RGB XYZ ", b"GRAYXYZ ").replace(b"gTRC", b"kTRC")
    _flat(mode, value).save(path := str(tmp_path / "linear.png"), icc_profile=profile)
    assert decode_image(path)[0, 0].tolist() == pytest.approx([128] * 3, abs=1)


def test_an_srgb_profile_changes_nothing(tmp_path):
    picture = next(footage(1, 64, 64))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(picture).save(path := str(tmp_path / "a.png"), icc_profile=profile)
    assert np.array_equal(decode_image(path), picture)


@pytest.mark.parametrize("suffix", ["heic", "avif"])
def test_an_hdr_photograph_is_tone_mapped(suffix, tmp_path):
    _flat("RGB", (148, 148, 148)).save(path := tmp_path / f"a.{suffix}", quality=100)  # White paper, in PQ.
    data = path.read_bytes()
    box = data.index(b"colrnclx") + 8
    path.write_bytes(data[:box] + struct.pack(">2H", 9, 16) + data[box + 4 :])
    assert decode_image(str(path))[4, 4].tolist() == pytest.approx([230] * 3, abs=2)


@pytest.mark.parametrize("size", [(1, 1), (3, 5000), (9000, 2), (4000, 3000)])
def test_any_size_and_shape(size, tmp_path):
    Image.new("RGB", size, "red").save(path := str(tmp_path / "odd.png"))
    media = lay_out(probe(MediaFile("image", path)), MediaLimits(), RULES)
    assert 1 <= media.tokens <= 768 * 768 // 28**2
    assert decode_frame_pairs(media, [0], RULES)[0, 0, :, 0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("P", "a.png"), ("I", "a.tiff"), ("RGB", "a.jpg")])
def test_a_huge_picture_is_converted_in_strips_and_shrunk_as_it_is_read(mode, name, tmp_path, monkeypatch):
    image = Image.fromarray(next(footage(1, 360, 480))).convert(mode)
    if mode == "RGBA":
        image.putalpha(Image.radial_gradient("L").resize(image.size))
    exif = Image.Exif()
    exif[0x0112] = 6
    image.save(path := str(tmp_path / name), exif=exif)
    whole = decode_image(path, (40, 30))
    monkeypatch.setattr(images, "_STRIP_PIXELS", 5000)
    assert np.array_equal(decode_image(path, (40, 30)), whole)
    monkeypatch.setattr(images, "_WHOLE_PIXELS", 5000)
    small = decode_image(path, (40, 30))
    assert (whole.shape, small.shape) == ((480, 360, 3), (120, 90, 3))
    assert np.abs(small - whole.reshape(120, 4, 90, 4, 3).mean((1, 3))).mean() < 2


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_300, 90_000])
def test_a_picture_of_absurd_size_is_refused_by_its_header(side, tmp_path):
    _flat("RGB", 0).save(path := tmp_path / "bomb.png")
    data, header = path.read_bytes(), b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(RowError, match="more than 210,000,000 pixels"):
        probe_image(str(path))
