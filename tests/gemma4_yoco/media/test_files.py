"""Files as people have them, and those that must be refused. No weight is loaded."""

import base64
import io
import struct
import threading
import time
import zlib
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageOps

from gemma4_yoco.engine.config import EngineArgs, resolve
from gemma4_yoco.engine.inputs import InputProcessor
from gemma4_yoco.errors import PromptError, SettingError
from gemma4_yoco.media import sources
from gemma4_yoco.media.sources import Sources
from tests.gemma4_yoco.media.goldens import B31, E4B, MEDIA
from tests.gemma4_yoco.media.samples import clip, picture, text

PICTURE, CLIP = picture(0), clip(0)


def inputs(kind=E4B, **settings):
    return InputProcessor.of(resolve(EngineArgs(MEDIA / kind, **settings)))


usual = cache(inputs)


def item(modality, source):
    prompt = {"prompt": f"<|{modality}|>", "multi_modal_data": {modality: source}}
    [span] = usual().prompt(prompt).media
    return span.item


def chat(*parts, processor=None, **options):
    return (processor or usual()).chat([{"role": "user", "content": list(parts)}], **options)


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def recorded(samples, rate=16_000, form="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=form)
    return file.getvalue()


def in_base64(data):
    return base64.b64encode(data).decode()


def png_of_size(width, height):
    """Its header claims the size. Decoding it would fail for want of pixels."""
    data = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # it is to be turned clockwise
    return saved(PICTURE.rotate(90, expand=True), exif=exif)


def oddly_turned():
    """Its resolution is text, as some cameras write it."""
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    return saved(PICTURE.rotate(90, expand=True), exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)


GREY, PALETTE = PICTURE.convert("L"), PICTURE.quantize()


@pytest.mark.parametrize(
    ("source", "shown", "error"),
    [
        (saved(PICTURE), PICTURE, 0),
        (saved(PICTURE, "WEBP", lossless=True), PICTURE, 0),
        (saved(PICTURE, "JPEG", quality=98, subsampling=0), PICTURE, 2),
        (saved(PICTURE.convert("CMYK"), "JPEG", quality=98), PICTURE, 2),
        (saved(PALETTE, "GIF", save_all=True, append_images=[GREY]), PALETTE, 0),
        (saved(PALETTE, transparency=bytes(range(256))), PALETTE, 0),
        (saved(PICTURE.convert("RGBA")), PICTURE, 0),
        (saved(GREY.convert("LA")), GREY, 0),
        (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY, 0),
        (turned(), PICTURE, 0),
        (oddly_turned(), PICTURE, 0),
        (saved(PICTURE, exif=b"Exif\0\0no tags here"), PICTURE, 0),
        (np.asarray(PICTURE), PICTURE, 0),
    ],
    ids="png webp jpeg cmyk gif palette alpha grey 16-bit exif odd junk array".split(),  # noqa: SIM905
)
def test_an_image_is_read_as_it_is_shown(source, shown, error):
    actual, expected = item("image", source), item("image", shown.convert("RGB"))
    assert actual.extent == expected.extent
    assert np.abs(actual.rows.astype(int) - expected.rows).mean() <= error


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_applied_as_by_pillow(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(PICTURE, exif=exif)
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert item("image", data).digest == item("image", np.asarray(shown)).digest


def tone(rate):
    times = np.arange(rate) / rate
    return sum(np.sin(2 * np.pi * hertz * times) for hertz in (440, 1500, 3000)) / 4


@pytest.mark.parametrize(
    "source",
    [
        recorded(tone(16_000)),
        recorded(tone(8000), 8000),
        recorded(np.outer(tone(44_100), [1.3, 0.7]), 44_100, "FLAC"),
        recorded(tone(48_000), 48_000, "OGG"),
        recorded(tone(48_000), 48_000, "OGG", "OPUS"),
        recorded(tone(44_100), 44_100, "MP3"),
        (np.outer([1.3, 0.7], tone(22_050)), 22_050),
        ((tone(16_000) * 2**15).astype(np.int16), 16_000.0),
    ],
    ids=["wav", "8 kHz", "stereo flac", "vorbis", "opus", "mp3", "channels first", "int16"],
)
def test_a_clip_is_heard_alike_in_any_format_and_at_any_rate(source):
    actual, expected = item("audio", source), item("audio", tone(16_000))
    assert actual.extent == expected.extent
    loud = expected.rows > 1
    assert loud.any() and np.median(np.abs(actual.rows - expected.rows)[loud]) < 0.05


def test_an_mp3_file_with_no_header_is_read_whole_or_refused():
    def headless(data):
        return data[data.index(data[:2], 100) :]

    long = clip(0, 160_000)
    steady = {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.5}
    soundfile.write(file := io.BytesIO(), long, 16_000, **steady)
    assert len(item("audio", headless(file.getvalue()))) >= 250
    with pytest.raises(PromptError, match="encode it again"):
        item(
            "audio",
            headless(recorded(np.random.RandomState(0).normal(0, 0.1, 160_000), form="MP3")),
        )


def test_a_wav_file_that_was_written_to_a_pipe_is_whole():
    data = recorded(CLIP)
    piped = data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]
    assert item("audio", piped).digest == item("audio", data).digest


def test_a_flac_file_that_was_written_to_a_pipe_is_whole():
    data = recorded(CLIP, form="FLAC")
    piped = data[:22] + bytes(20) + data[42:]  # no length, and no checksum
    assert item("audio", piped).digest == item("audio", data).digest
    with pytest.raises(PromptError, match="is damaged"):
        item("audio", piped[:9000])


def test_a_long_tag_may_end_an_mp3_file():
    data, cover = recorded(CLIP, form="MP3"), bytes(9000)
    footer = b"APETAGEX" + struct.pack("<IIIIQ", 2000, len(cover) + 32, 1, 0, 0)
    assert item("audio", data + cover + footer).digest == item("audio", data).digest


def test_a_parts_fields_take_effect_or_are_refused():
    [expected] = chat({"type": "audio", "audio": (CLIP, 8000)}).media
    for fields in ({"audio": CLIP}, {"array": CLIP}):
        fields |= {"sampling_rate": 8000}
        for part in (fields, {"audio": fields}):
            assert chat({"type": "audio"} | part).media[0].item.digest == expected.item.digest
    with pytest.raises(PromptError, match="only an image"):
        chat({"type": "video", "video": [PICTURE], "detail": "high"})


@pytest.mark.parametrize(
    ("modality", "source", "cause"),
    [
        ("image", b"", "no PNG, JPEG, WebP or GIF"),
        ("image", saved(PICTURE, "TIFF"), "no PNG, JPEG, WebP or GIF"),
        ("image", saved(PICTURE)[:900], "is damaged"),
        ("image", saved(PICTURE, "JPEG")[:-400], "is damaged"),
        ("image", png_of_size(9000, 8000), "9000 x 8000 pixels; the limit"),
        ("image", png_of_size(10**5, 10**5), "limit of 67,108,864 pixels"),
        ("image", np.zeros((4, 4, 3)), "uint8 array"),
        ("image", "data:image/png;base64,#", "not valid base64"),
        ("image", "ftp://host/a.png", "data, http, https or file URL"),
        ("image", "absent.png", "is no file"),
        ("audio", saved(PICTURE), "no WAV, FLAC, MP3 or Ogg"),
        ("audio", recorded(CLIP, form="AIFF")[:9000], "is AIFF, not WAV"),
        ("audio", recorded(CLIP)[:9000], "is damaged"),
        ("audio", recorded(CLIP, form="FLAC")[:9000], "is damaged"),
        ("audio", recorded(CLIP, form="OGG")[:-900], "is damaged"),
        ("audio", recorded(CLIP, form="MP3")[:-1500], "is damaged"),
        ("audio", recorded(CLIP, form="MP3") * 2, "encode it again"),
        ("audio", recorded(CLIP, form="OGG") + recorded(-CLIP, form="OGG"), "encode it again"),
        ("audio", recorded(np.zeros(30_001), 1000), "over the limit of 30 seconds"),
        ("audio", recorded(np.zeros(250_000), 8000, "MP3"), "over the limit of 30 seconds"),
        ("audio", recorded(CLIP[:0]), "too short"),
        ("audio", recorded(np.zeros((999, 9))), "9 channels"),
        ("audio", (CLIP, 10**9), "samples a second"),
        ("audio", (CLIP * np.nan, 16_000), "NaN"),
        ("audio", CLIP.astype(int), r"\(samples, rate\)"),
        ("video", "a.mp4", "list of frames"),
        ("video", [PICTURE] * 33, "limit of 32 frames"),
        ("video", ([PICTURE], {"fps": 0}), "fps"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_media_are_refused_by_name(modality, source, cause):
    with pytest.raises(PromptError, match=f"{modality} 0 of the prompt .*{cause}"):
        item(modality, source)


def test_every_form_of_a_part_gives_the_same_prompt(tmp_path):
    png, wav, path = saved(PICTURE), recorded(CLIP), tmp_path / "a b.png"
    path.write_bytes(png)
    url = f"data:image/png;base64,{in_base64(png)}"
    images = [
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "input_image", "image_url": url.rstrip("=")},
        {"type": "image", "source": {"type": "base64", "data": base64.encodebytes(png).decode()}},
        {"type": "image", "url": path.as_uri()},
        {"type": "image", "path": str(path)},
        {"type": "image_pil", "image_pil": PICTURE},
        {"image": path},
    ]
    clips = [
        {"type": "input_audio", "input_audio": {"data": in_base64(wav), "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{in_base64(wav)}"}},
        {"type": "audio", "audio": wav},
    ]
    videos = [
        {"type": "video", "video": [PICTURE]},
        {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{in_base64(png)}"}},
    ]
    for parts in (images, clips, videos):
        assert len({chat(part).media[0].digest for part in parts}) == 1


def test_the_budget_is_the_parts_or_the_requests_or_the_engines():
    def tokens(part, **options):
        return len(
            chat({"type": "image", "image": picture(0, 48, 48)} | part, **options).media[0].item
        )

    wide = inputs(mm_processor_kwargs={"max_soft_tokens": 140})
    own = {"mm_processor_kwargs": {"max_soft_tokens": 280}, "processor": wide}
    sizes = (
        tokens({}),
        tokens({}, processor=wide),
        tokens({}, **own),
        tokens({"detail": "low"}, **own),
    )
    assert sizes == (8 * 8, 11 * 11, 16 * 16, 8 * 8)


IMAGE, AUDIO = {"type": "image", "image": b"unread"}, {"type": "audio", "audio": b"unread"}


@pytest.mark.parametrize(
    ("settings", "parts", "cause"),
    [
        (
            {"kind": B31},
            [IMAGE, AUDIO],
            "holds audio content, but this model takes image and video",
        ),
        ({"language_model_only": True}, [IMAGE], "language_model_only"),
        ({}, [IMAGE] * 33, "33 image item.*allows 32"),
        ({"limit_mm_per_prompt": {"audio": 0}}, [AUDIO], "allows 0"),
        ({}, [IMAGE, text("<|image|>")], "but 2 of the placeholder"),
        ({}, [{"type": "image"}], "has no image"),
        ({"kind": B31, "max_batch_tokens": 32}, [{"image": PICTURE}], "raise max_batch_tokens"),
        ({"max_model_len": 64}, [{"image": PICTURE}], "too long"),
    ],
)
def test_a_prompt_that_the_engine_cannot_take_is_refused(settings, parts, cause):
    with pytest.raises(PromptError, match=cause):
        chat(*parts, processor=inputs(**settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"mm_processor_kwargs": {"max_soft_tokens": 100}},
        {"mm_processor_kwargs": {"do_resize": False}},
        {"limit_mm_per_prompt": {"image": -1}},
        {"limit_mm_per_prompt": 3},
        {"allowed_media_domains": ["https://host/"]},
        {"allowed_local_media_path": __file__},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(SettingError):
        inputs(**settings)


def test_results_keep_their_images_when_they_are_put_in_their_calls_order(shared_data):
    template = shared_data / "templates" / "gemma-4-31B-2026-07.jinja"
    processor = inputs(chat_template=str(template))
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [
        {"role": "tool", "tool_call_id": name, "content": [{"image": picture(seed)}, text(name)]}
        for seed, name in ((1, "b"), (0, "a"))
    ]
    asked = [{"role": "user", "content": "Look"}, {"role": "assistant", "tool_calls": calls}]
    prompt = processor.chat(asked + results)
    assert [s.digest for s in prompt.media] == [item("image", picture(i)).digest for i in (0, 1)]
    rendered = processor.tokenizer.decode(prompt.token_ids, skip_special_tokens=False)
    assert rendered.count("<tool_response|><|image><|image|>") == 2


def test_files_are_read_only_under_the_named_folder(tmp_path):
    (folder := tmp_path / "allowed").mkdir()
    (folder / "own").write_bytes(b"own")
    (secret := tmp_path / "allowed-not").write_bytes(b"secret")
    (folder / "link").symlink_to(secret)
    confined = inputs(allowed_local_media_path=folder).media.for_clients().settings.sources
    assert confined.read((folder / "own").as_uri()) == confined.read("own") == b"own"
    for way in (secret.as_uri(), "link", "../allowed-not", f"{folder.as_uri()}/%2e%2e/allowed-not"):
        with pytest.raises(PromptError, match="outside"):
            confined.read(way)
    with pytest.raises(PromptError, match="only under allowed_local_media_path"):
        usual().media.for_clients().settings.sources.read(str(folder / "own"))


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers["host"].partition(":")[0])
        other = f"http://localhost:{self.server.server_port}/file"  # this server, by another name
        target = {"/moved": "/file", "/away": other, "/loop": "/loop", "/local": "file:///absent"}
        self.send_response(302 if self.path in target else 404 if self.path == "/absent" else 200)
        self.send_header("location", target.get(self.path, ""))
        if self.path == "/cut":
            self.send_header("content-length", "8")
        self.end_headers()
        try:
            for _ in range(100 if self.path in ("/slow", "/large") else 1):
                self.wfile.write(b"data")
                time.sleep(0.05 if self.path == "/slow" else 0)
        except OSError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_an_allowed_host_is_reached(host):
    with pytest.raises(PromptError, match="not in allowed_media_domains"):
        Sources().read(f"{host.url}/file")
    assert not host.seen
    assert Sources(frozenset({"127.0.0.1"})).read(f"{host.url}/moved") == b"data"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("away", "is redirected to 'localhost', which is not in allowed_media_domains"),
        ("local", "not http or https"),
        ("loop", "more than 5 times"),
        ("absent", "answered 404"),
        ("cut", "cannot be fetched"),
        ("large", "over the limit"),
        ("slow", "within 1 seconds"),
    ],
)
def test_a_fetch_has_limits(host, monkeypatch, path, cause):
    monkeypatch.setattr(sources, "MAX_BYTES", 200)
    monkeypatch.setattr(sources, "FETCH_SECONDS", 1 if path == "slow" else 30)
    with pytest.raises(PromptError, match=cause):
        Sources(frozenset({"127.0.0.1"})).read(f"{host.url}/{path}")
    assert "localhost" not in host.seen
