"""Decoding's shortcuts change no pixel, and really spare work. The reference is plain decoding from the start."""

import os
import sys

import av
import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize

from mmsp.data import frames
from mmsp.data.feature_cache import FeatureCache
from mmsp.data.frames import load_frames, split_frame_pairs
from mmsp.distributed import cores
from mmsp_processors.conversation import MediaFile
from mmsp_processors.errors import RowError
from mmsp_processors.media import video, video_decoding
from mmsp_processors.media.description import MediaLimits, lay_out, probe
from mmsp_processors.media.pixels import Decoding, load_patches
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.media.synthetic import write_video
from mmsp_processors.media.video import probe_video
from mmsp_processors.media.video_decoding import decode_video
from stock.reference import all_frames
from support.footage import footage
from support.ranks import on_ranks

RULES, COUNT = VisionRules(0, 1), 100


def x264(parameters="", **rest):
    return {"options": {"x264-params": f"keyint=32:scenecut=0:b-adapt=0:sliced-threads=0:{parameters}"}} | rest


def x265(parameters=""):
    parameters = f"keyint=32:log-level=none:{parameters}"
    return {"codec": "libx265", "options": {"x265-params": parameters, "preset": "ultrafast"}}


SKIPPED = {
    "pyramid.mp4": x264(),
    "pyramid.mkv": x264(),
    "pyramid.ts": x264(),
    "strict pyramid.mov": x264("b-pyramid=strict:bframes=7:ref=8:direct=temporal"),
    "no pyramid.flv": x264("b-pyramid=none:slices=2"),
    "open.mp4": x264("open-gop=1"),
    "open.ts": x264("open-gop=1"),
    "fragmented.mp4": x264(container_options={"movflags": "frag_keyframe+empty_moov"}),
    "edit list.mp4": x264(ticks=list(range(-7, COUNT - 7))),
    "variable.mkv": x264(ticks=[n + max(0, n - 50) * 2 for n in range(COUNT)]),
    "hevc.mp4": x265(),
    "hevc.ts": x265(),
    "hevc closed.mkv": x265("open-gop=0:radl=2"),
    "hevc 2 layers.mp4": x265("temporal-layers=2"),
}
VIDEOS = SKIPPED | {
    "hevc 3 layers.mp4": x265("temporal-layers=3"),
    "no b.mp4": x264("bframes=0"),
    "no b.avi": x264("bframes=0"),
    "refresh.mp4": x264("intra-refresh=1"),
    "interlaced.mp4": x264("interlaced=1"),
    "full range.mkv": x264("fullrange=on:colormatrix=bt709"),
    "counted.avi": x264(),
    "counted.h264": x264(),
    "mpeg4.avi": {"codec": "mpeg4"},
    "mpeg4 b.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mpeg2.ts": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "32", "cpu-used": "5", "auto-alt-ref": "1"}},
    "av1.mp4": {"codec": "libsvtav1", "options": {"g": "32", "preset": "12"}},
}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder, pictures = tmp_path_factory.mktemp("clips"), list(footage(COUNT, 64, 96))

    def clip(name):
        return str(folder / name if (folder / name).exists() else write_video(folder / name, pictures, **VIDEOS[name]))

    return clip


@pytest.fixture
def decoded(monkeypatch):
    """Fills with the timestamp of each frame that comes out of a decoder."""
    seen, original = [], video_decoding._decoded

    def watched(*arguments):
        for frame in original(*arguments):
            seen.append(frame.pts)
            yield frame

    monkeypatch.setattr(video_decoding, "_decoded", watched)
    return seen


def media_of(path, kind="video", **limits):
    return lay_out(probe(MediaFile(kind, path)), MediaLimits(**limits), RULES)


def assert_plain(path, step):
    """Each frame is wanted once, among frames that are not."""
    plain, index = all_frames(path)[0], probe_video(path)
    assert index.count == len(plain)
    for first in range(step):
        numbers = range(first, index.count, step)
        for number, picture in zip(numbers, decode_video(path, index.frames(numbers), 60, 1 + first % 3), strict=True):
            assert np.array_equal(picture, plain[number]), number


@pytest.mark.parametrize("name", VIDEOS)
def test_every_frame_equals_that_of_plain_decoding(name, clips):
    assert_plain(clips(name), 11)


@pytest.mark.parametrize("name", ["bikes.mp4", "carphone_pristine.mp4", "b.avi"])
def test_every_frame_of_a_real_clip_equals_that_of_plain_decoding(name, real_media):
    assert_plain(str(real_media / name), 5)


@pytest.mark.parametrize("name", SKIPPED)
def test_frames_that_nothing_refers_to_are_skipped(name, clips, decoded):
    index = probe_video(clips(name))
    list(decode_video(clips(name), index.frames(range(1, 93, 7)), 60))
    assert len(decoded) < 0.7 * 93


@pytest.mark.parametrize("name", ["pyramid.mp4", "edit list.mp4", "hevc.mp4"])
def test_a_keyframe_costs_one_frame(name, clips, decoded):
    index = probe_video(clips(name))
    wanted = index.frames(np.searchsorted(index.pts, index.keyframes[1:]))
    list(decode_video(clips(name), wanted, 60))
    assert decoded == [frame.pts for frame in wanted]


def remux(source, target, change):
    """`change(number, data)` edits each packet's bytes in place."""
    with av.open(source) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for number, packet in enumerate(packet for packet in old.demux(video=0) if packet.size):
            change(number, data := bytearray(packet))
            packet.update(data)
            packet.stream = stream
            new.mux(packet)
    return str(target)


@pytest.mark.parametrize("marked", [range(COUNT), [5, 6, 38]])
def test_hevc_frames_that_are_referred_to_despite_their_type(marked, clips, tmp_path):
    """As they may be from a higher temporal layer. FFmpeg skips by the type alone."""

    changed = []

    def mark(number, data):
        if number in marked and data[4] >> 1 == 1:
            data[4] = 0  # From TRAIL_R to TRAIL_N.
            changed.append(number)

    path = remux(clips("hevc.mp4"), tmp_path / "marked.mp4", mark)
    assert changed
    assert_plain(path, 11)


def test_damage_reaches_no_further_than_the_next_keyframe(clips, tmp_path):
    def damage(number, data):
        if number == 37:
            data[len(data) // 2 :] = bytes(len(data) - len(data) // 2)

    path = remux(clips("pyramid.mp4"), tmp_path / "damaged.mp4", damage)
    whole, numbers = all_frames(clips("pyramid.mp4"))[0], range(2, COUNT, 5)
    for threads in (1, 3):
        pictures = zip(numbers, decode_video(path, probe_video(path).frames(numbers), 60, threads), strict=True)
        differing = [number for number, picture in pictures if not np.array_equal(picture, whole[number])]
        assert differing and set(differing) <= set(range(37, 64))


def plain_patches(media, frame_pairs):
    pictures, size = all_frames(media.sources[0])[0], [media.rows * 28, media.columns * 28]
    chosen = np.stack(
        [pictures[media.frames[2 * frame_pair + offset].number] for frame_pair in frame_pairs for offset in (0, 1)]
    )
    pixels = resize(torch.from_numpy(chosen).permute(0, 3, 1, 2), size, InterpolationMode.BICUBIC, antialias=True)
    pixels = pixels.reshape(len(frame_pairs), 2, 3, media.rows, 2, 14, media.columns, 2, 14)
    return pixels.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, RULES.patch_values)


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_any_number_of_threads_gives_the_same_patches(threads, clips, media):
    names = {"open.mp4": range(10), "hevc.ts": [1, 2, 8], "counted.avi": range(3, 10), "vp9.webm": [9]}
    frame_pairs = [(media_of(clips(name)), list(chosen)) for name, chosen in names.items()]
    expected = [plain_patches(*item) for item in frame_pairs]
    files = (str(media / "large.png"), str(media / "small.jpg")) * 3
    others = [(media_of(files[0], "image"), [0]), (media_of(files), [0, 1, 2])]
    expected += [load_patches(*item, RULES) for item in others]
    assert torch.equal(load_frames(frame_pairs + others, RULES, None, Decoding(), threads).patches, torch.cat(expected))


@pytest.mark.parametrize(("name", "jobs"), [("pyramid.mp4", 4), ("pyramid.ts", 1), ("counted.avi", 1)])
def test_threads_repeat_little_of_each_others_work(name, jobs, clips, decoded):
    item = media_of(clips(name), video_fps=4)
    frame_pairs = [(item, list(range(item.frame_pairs)))]
    assert len(split_frame_pairs(frame_pairs, 8)) == jobs
    load_frames(frame_pairs, RULES, None, Decoding(), 8)
    assert len(decoded) <= (COUNT if name == "counted.avi" else 0.8 * COUNT)


def test_the_last_jobs_take_turns_and_few_are_open_at_once():
    order = []

    def job(number):
        for _ in range(4):
            order.append(number)
            yield

    frames._finish_together([job(number) for number in range(4)], [(4, 1)] * 4, 1)
    assert order == [0] * 4 + [1] * 4 + [2, 3] * 4


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a priority for each thread")
def test_only_the_decoding_threads_give_way():
    before, seen = os.nice(0), []
    frames._finish_together([(seen.append(os.nice(0)) for _ in range(1))], [(1, 1)], 1)
    assert (seen, os.nice(0)) == ([min(19, before + 10)], before)


def test_a_failure_in_one_thread_is_raised(clips, tmp_path):
    (tmp_path / "gone.mp4").hardlink_to(clips("pyramid.mp4"))
    frame_pairs = [(media_of(path), [0, 5, 9]) for path in (clips("open.mp4"), str(tmp_path / "gone.mp4"))]
    (tmp_path / "gone.mp4").unlink()
    with pytest.raises(RowError, match=r"gone\.mp4 does not exist"):
        load_frames(frame_pairs, RULES, None, Decoding(), 3)


def _pinned_frames(item, folder):
    cache = FeatureCache(folder, 1e9, torch.bfloat16)
    cache.write([(item, [1, 2])], torch.randn(2 * item.frame_pair_tokens, 8))
    cache.wait()
    usual, pinned = (load_frames([(item, [0, 1, 2, 3])], RULES, cache, Decoding(), 2, pin) for pin in (False, True))
    assert pinned.patches.is_pinned() and pinned.cached.is_pinned()
    assert torch.equal(usual.patches, pinned.patches) and torch.equal(usual.cached, pinned.cached)


@pytest.mark.ranks
def test_pinned_frames(gpu, clips, tmp_path):
    on_ranks(1, _pinned_frames, media_of(clips("pyramid.mp4")), tmp_path, device=gpu)


def test_a_title_that_is_not_utf_8(tmp_path):
    path = write_video(tmp_path / "clip.mkv", footage(3, 64, 64))
    path.write_bytes(path.read_bytes().replace(b"Lavf", "视频".encode("gbk")))
    assert video.probe_video(str(path)).count == 3


@pytest.mark.parametrize(
    ("each", "apart", "quota", "share"),
    [(64, 0, 64, 16), (64, 0, 8, 2), (16, 0, 64, 4), (16, 16, 64, 16), (16, 16, 8, 2), (32, 32, 64, 32), (2, 0, 64, 1)],
)
def test_the_share_of_one_of_four_ranks(each, apart, quota, share):
    """Each rank is allowed on `each` cores, and their first cores are `apart`."""
    affinities = [set(range(rank * apart, rank * apart + each)) for rank in range(4)]
    assert cores.share_of_cores(min(each, quota), affinities[1], affinities) == share
