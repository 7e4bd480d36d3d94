"""PyAV's frames, with FFmpeg as the oracle."""

import io
import pickle

import numpy as np
import pytest

import restride as rs
from tests.frames.reference import FORMATS, Picture, planes_of
from tests.frames.test_frame import COLOUR, assert_shows
from tests.frames.test_peers import EXACT_CHROMA
from tests.support.backends import need

GREEN = np.full((16, 16, 3), (0, 200, 0), np.float32)


@pytest.fixture
def av():
    return need("av")


def noise(av, name, width, height):
    """Mild colours, which no conversion clips."""
    rgb = np.random.default_rng(0).integers(80, 176, (height, width, 3), np.uint8)
    return av.VideoFrame.from_ndarray(rgb, format="rgb24").reformat(format=name)


def rgb_of(frame):
    return frame.reformat(format="rgb24", interpolation=EXACT_CHROMA).to_ndarray().astype(float)


def decoded(av, frames, codec="ffv1", prepare=lambda stream: None, **options):
    """Yields the frames again, each as it leaves a decoder."""
    video, first = io.BytesIO(), frames[0]
    with av.open(video, "w", format="matroska") as container:
        stream = container.add_stream(codec, 25, options, width=first.width, height=first.height)
        stream.pix_fmt = first.format.name
        prepare(stream)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    with av.open(io.BytesIO(video.getvalue())) as container:
        yield from container.decode(video=0)


def filtered(av, frame, *steps):
    graph = av.filter.Graph()
    source = graph.add(
        "buffer", f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/25"
    )
    graph.link_nodes(source, *(graph.add(*step.split("=", 1)) for step in steps), graph.add("buffersink"))
    graph.configure()
    graph.push(frame)
    return graph.pull()


def test_writing_a_decoded_frame_leaves_the_decoders_references_alone(av):
    grey = np.vstack([np.full((32, 32), 200, np.uint8), np.full((16, 32), 128, np.uint8)])
    frames = [av.VideoFrame.from_ndarray(grey, format="yuv420p") for _ in range(6)]
    seen = []
    for theirs in decoded(av, frames, "libx264", qp="0"):
        frame, other = rs.Frame.from_av(theirs), rs.Frame.from_av(theirs)
        luma = rs.from_frame(frame, "HW", channels="y")
        rs.to_frame(luma / 2, "HW", frame, channels="y")
        seen.append(
            (luma.mean(), theirs.to_ndarray()[:32].mean(), rs.from_frame(other, "HW", channels="y").mean())
        )
    assert seen == [(200, 100, 100)] * 6


def test_a_frame_that_is_shared_later_is_copied_too(av):
    theirs = av.VideoFrame(16, 16, "rgb24")
    frame = rs.to_frame(GREEN, "HWC", rs.Frame.from_av(theirs))
    shared = filtered(av, theirs, "null")
    rs.to_frame(GREEN / 2, "HWC", frame)
    assert (shared.to_ndarray()[0, 0, 1], theirs.to_ndarray()[0, 0, 1]) == (200, 100)


def test_a_frame_over_an_array_is_written_in_place_unless_that_is_read_only(av):
    memory = np.zeros((16, 16, 3), np.uint8)
    rs.to_frame(GREEN, "HWC", rs.Frame.from_av(av.VideoFrame.from_numpy_buffer(memory)))
    memory.flags.writeable = False
    with pytest.raises(rs.ArgumentError, match="read-only"):
        rs.to_frame(GREEN / 2, "HWC", rs.Frame.from_av(av.VideoFrame.from_numpy_buffer(memory)))
    np.testing.assert_array_equal(memory, GREEN)


def test_bare_planes_are_not_written(av):
    frame = rs.Frame(list(av.VideoFrame(16, 16, "yuv420p").planes), "yuv420p", 16, 16, **COLOUR)
    with pytest.raises(rs.ArgumentError, match=r"Frame\.from_av"):
        rs.to_frame(GREEN, "HWC", frame)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "yv12"])
def test_every_format_at_an_odd_size(av, name):
    picture, theirs = Picture.random(0, name, 3, 3), av.VideoFrame(3, 3, name.replace("p010", "p010le"))
    for plane, rows in zip(theirs.planes, planes_of(name, picture.parts), strict=True):
        plane.update(np.pad(rows, ((0, 0), (0, plane.line_size - rows.shape[1]))))
    assert_shows(rs.Frame.from_av(theirs, **({} if name == "gray" else COLOUR)), picture)


def test_a_frame_that_is_stored_bottom_up(av):
    original = noise(av, "yuv420p", 16, 8)
    theirs = filtered(av, original, "vflip")
    assert theirs.planes[0].line_size < 0
    frame = rs.Frame.from_av(theirs, **COLOUR)
    for each in (frame, pickle.loads(pickle.dumps(frame))):
        assert np.abs(rs.from_frame(each, "HWC") - rgb_of(original)[::-1]).max() < 1


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_the_display_matrix_is_applied(av, degrees, hflip):
    """PyAV's degrees go counter-clockwise, as NumPy's turns do, and its flip comes after them."""
    stored = noise(av, "gray", 16, 8)
    [theirs] = decoded(av, [stored], prepare=lambda stream: stream.set_display_rotation(degrees, hflip))
    upright = np.rot90(stored.to_ndarray(), degrees // 90)[:, :: -1 if hflip else 1]
    frame = rs.Frame.from_av(theirs)
    np.testing.assert_array_equal(rs.from_frame(frame, "HW", channels="y"), upright)
    as_stored = rs.from_frame(rs.Frame.from_av(theirs, rotate=0), "HW", channels="y")
    np.testing.assert_array_equal(as_stored, stored.to_ndarray())
    rs.to_frame(255 - upright, "HW", frame, channels="y")
    np.testing.assert_array_equal(theirs.to_ndarray(), 255 - stored.to_ndarray())


def test_a_slanted_frame_is_refused(av):
    [theirs] = decoded(av, [noise(av, "gray", 16, 8)], prepare=lambda stream: stream.set_display_rotation(30))
    with pytest.raises(rs.ArgumentError, match=r"no multiple of 90 degrees.*rotate=0"):
        rs.Frame.from_av(theirs)


def test_each_field_has_its_own_chroma(av):
    theirs = filtered(av, noise(av, "yuv420p", 16, 16), "setfield=tff")
    frame = rs.Frame.from_av(theirs, **COLOUR)

    def by_fields():
        fields = [rgb_of(filtered(av, theirs, f"field={which}")) for which in ("top", "bottom")]
        return np.stack(fields, 1).reshape(16, 16, 3)

    assert np.abs(rs.from_frame(frame, "HWC") - by_fields()).max() < 1
    stripes = GREEN.copy()
    stripes[1::2] = (200, 0, 0)
    rs.to_frame(stripes, "HWC", frame)
    assert np.abs(by_fields() - stripes).max() <= 2


@pytest.mark.parametrize("name", ["gray", "yuvj420p"])
def test_grey_is_not_expanded_twice(av, name):
    codes = np.full((24, 16), 128, np.uint8)
    codes[:8], codes[8:16] = 30, 217
    limited = av.VideoFrame.from_ndarray(codes, format="yuv420p")
    limited.colorspace = limited.color_range = 1
    theirs = limited.reformat(format=name)
    assert rs.from_frame(rs.Frame.from_av(theirs), "HWC", dtype="uint8")[::8, 0, 0].tolist() == [16, 234]
    with pytest.raises(rs.ArgumentError, match="as full range"):
        rs.to_frame(GREEN, "HWC", rs.Frame.from_av(theirs, range="limited"))


@pytest.mark.parametrize("range_", ["limited", "full"])
@pytest.mark.parametrize("matrix", ["bt601", "bt709", "bt2020", "fcc", "smpte240m"])
def test_a_written_frame_says_how_it_is_coded(av, matrix, range_):
    theirs = av.VideoFrame(16, 16, "yuv420p")
    rs.to_frame(GREEN, "HWC", rs.Frame.from_av(theirs, matrix=matrix, range=range_))
    assert np.abs(rgb_of(theirs) - GREEN).max() <= 1
    again = rs.Frame.from_av(theirs)
    assert (again.matrix, again.range) == (matrix, range_)


def test_tags_change_only_when_colours_are_written(av):
    theirs = av.VideoFrame(16, 16, "yuv420p")
    theirs.colorspace = 5
    frame = rs.Frame.from_av(theirs, matrix="bt709", range="full")
    rs.to_frame(GREEN[..., 1], "HW", frame, channels="y")
    with pytest.raises(rs.ArgumentError):
        rs.to_frame(GREEN[..., 1:], "HWC", frame)
    assert (theirs.colorspace, theirs.color_range) == (5, 0)
    rs.to_frame(GREEN, "HWC", rs.Frame.from_av(theirs, range="full"))
    assert (theirs.colorspace, theirs.color_range) == (5, 2)


def test_what_is_not_supported_is_refused_by_name(av):
    theirs = av.VideoFrame(16, 16, "yuv420p")
    theirs.colorspace = 8
    with pytest.raises(rs.ArgumentError, match="colour space 8"):
        rs.Frame.from_av(theirs)
    assert rs.Frame.from_av(theirs, matrix="bt709").matrix == "bt709"
    with pytest.raises(rs.ArgumentError, match=r"'pal8'.*reformat"):
        rs.Frame.from_av(av.VideoFrame(16, 16, "pal8"))


@pytest.mark.usefixtures("_affordable_kernels")
def test_a_turned_frame_with_padded_rows_goes_to_a_device(av, gpu):
    frame = rs.Frame.from_av(noise(av, "nv12", 10, 6), rotate=90, **COLOUR)
    result = gpu.get(rs.from_frame(frame, "CHW", device=gpu.device))
    np.testing.assert_array_equal(result, rs.from_frame(frame, "CHW"))
