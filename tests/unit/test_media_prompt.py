"""From URLs to a prompt's pictures. Whatever is fetched comes from servers that these tests start on loopback."""

import asyncio
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ipc.errors import Refused
from launcher.frontend import memory
from launcher.frontend.errors import ApiError
from launcher.frontend.prompt.media import data_urls, fetch, pixel_cache
from launcher.frontend.prompt.media.decode import read_header
from launcher.frontend.prompt.media.prompt import MAX_IMAGES, Media
from launcher.frontend.turns import Turns
from tests.cluster.harness import DATA
from tests.pictures import data_url, noise, saved
from tests.served import preprocessor_of

FOLDER = DATA / "models/tiny-paddleocr_vl"
FILES = [saved(noise(112, 56, seed)) for seed in range(3)]  # 8 tokens each
URLS = [data_url(file) for file in FILES]
PIXEL_BYTES = 112 * 56 * 3


def load(folder):
    return preprocessor_of(folder)


@pytest.fixture
def preprocessor():
    made = load(FOLDER)
    made.decoded, pixels = [], made.pixels
    made.pixels = lambda image: made.decoded.append(image) or pixels(image)
    return made


@pytest.fixture
def expand(preprocessor):
    def expand(media, *urls, tokens=None, lifted=None, **more):
        tokens = tokens or [10, *[preprocessor.placeholder, 11] * len(urls)]
        images = [(f"image {i}", url) for i, url in enumerate(urls)]
        return asyncio.run(media.expand(tokens, images, lifted or {}, **more))

    return expand


def test_images_take_their_placeholders_places(preprocessor, expand):
    prompt = expand(Media(preprocessor, []), URLS[0], URLS[1], URLS[0])
    assert prompt.tokens == [10, *([preprocessor.placeholder] * 8 + [11]) * 3]
    assert [(each.start, each.end, each.grid_width) for each in prompt.pictures] == [
        (1, 9, 4),
        (10, 18, 4),
        (19, 27, 4),
    ]
    assert prompt.pictures[0].digest == prompt.pictures[2].digest != prompt.pictures[1].digest
    assert prompt.pixels == [noise(112, 56, seed).tobytes() for seed in (0, 1, 0)]
    assert len(preprocessor.decoded) == 2
    preprocessor.settings += b"changed"
    assert expand(Media(preprocessor, []), URLS[0]).pictures[0].digest != prompt.pictures[0].digest


def test_refusals_come_before_any_decoding(preprocessor, expand):
    media, placeholder = Media(preprocessor, []), preprocessor.placeholder

    async def refuse(prompt):
        raise ApiError(400, f"{len(prompt.tokens)} tokens are too many")

    for cause, call in {
        "'image 1': it is not a PNG": lambda: expand(media, URLS[0], data_url(b"text")),
        "10 tokens are too many": lambda: expand(media, URLS[0], check=refuse),
        "'mm_processor_kwargs': .* not 'fps'": lambda: expand(media, URLS[0], options={"fps": 2}),
        "from 1 to": lambda: expand(media, URLS[0], options={"max_pixels": "many"}),
        "must not pass": lambda: expand(media, URLS[0], options={"min_pixels": 9, "max_pixels": 8}),
        "lower min_pixels": lambda: expand(media, URLS[0], options={"min_pixels": 1 << 31}),
        "200 times": lambda: expand(media, data_url(saved(noise(600, 2)))),
        "must not spell out": lambda: expand(media, URLS[0], tokens=[placeholder] * 2),
        "leaves out": lambda: expand(media, URLS[0], tokens=[10]),
        "outside its images": lambda: expand(media, lifted={"data:0": memoryview(b"")}),
        "at most": lambda: media.check_count(MAX_IMAGES + 1),
        "only text": lambda: Media(None, []).check_count(1),
    }.items():
        with pytest.raises(ApiError, match=cause) as refusal:
            call()
        assert refusal.value.status in (400, 413)
    assert not preprocessor.decoded


def test_the_latest_images_are_not_decoded_again(preprocessor, expand, monkeypatch):
    monkeypatch.setattr(pixel_cache, "MAX_SPARE_BYTES", 2 * PIXEL_BYTES)
    media, counts = Media(preprocessor, []), []
    for index in (0, 1, 0, 2, 0, 1):
        expand(media, URLS[index])
        counts.append(len(preprocessor.decoded))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_processor_options_are_obeyed_and_change_the_key_only_if_they_change_a_setting(expand):
    media = Media(load(FOLDER), [])
    plain, small, large, same, null = (
        expand(media, URLS[0], options=options)
        for options in (
            {},
            {"max_pixels": 3136},
            {"min_pixels": 112_896, "max_pixels": 1_003_520},
            {"max_pixels": 50_176},
            {"min_pixels": None},
        )
    )
    sizes = [(each.pictures[0].width, each.pictures[0].height) for each in (plain, small, large)]
    assert sizes == [(112, 56), (56, 28), (476, 252)]
    assert large.pixels == [noise(112, 56).resize((476, 252), 3).tobytes()]
    assert len({each.pictures[0].digest for each in (plain, small, large)}) == 3
    assert plain == same == null


def test_smolvlm_takes_its_own_processor_options(expand):
    tiled = load(DATA / "models/tiny-smolvlm")
    media, tokens = Media(tiled, []), [tiled.placeholder]
    choices = ({}, {"size": {"longest_edge": 128}}, {"do_image_splitting": False})
    assert [len(expand(media, URLS[0], tokens=tokens, options=each).pixels) for each in choices] == [7, 3, 1]


def limit_memory(monkeypatch, size):
    monkeypatch.setattr(memory, "MAX_BYTES", size)
    monkeypatch.setattr(memory, "_SMALL_BYTES", 0)


def test_an_image_that_could_never_be_decoded_in_the_memory_that_there_is_gets_a_400(preprocessor, expand, monkeypatch):
    limit_memory(monkeypatch, 4 << 20)
    with pytest.raises(ApiError, match=r"'image 0': decoding it takes [\d.]+ MiB, and this server has about 4.0 MiB"):
        expand(Media(preprocessor, []), data_url(saved(noise(1, 1).resize((1000, 1000)))))
    assert not preprocessor.decoded and not memory.MEMORY.taken


def test_clients_that_leave_cost_no_decoding_and_a_small_image_overtakes(preprocessor):
    photos = [data_url(saved(noise(1, 1, seed).resize((2000, 1000 + seed)), "JPEG")) for seed in range(8)]
    may_go_on, pixels = threading.Event(), preprocessor.pixels
    preprocessor.pixels = lambda image: may_go_on.wait(60) and pixels(image)

    async def scenario():
        media, tasks, checked = Media(preprocessor, []), [], asyncio.Queue()
        media._decoding = Turns("decode", 1)
        for url in [*photos, URLS[0]]:
            expanding = media.expand([preprocessor.placeholder], [("image", url)], {}, check=checked.put)
            tasks.append(asyncio.create_task(expanding))
            await checked.get()
        for task in tasks[:6]:
            task.cancel()
        await asyncio.sleep(0.1)  # Waiting is what earns a turn.
        may_go_on.set()
        await asyncio.gather(*tasks[6:])

    asyncio.run(scenario())
    assert [image.size[1] for image in preprocessor.decoded] == [1000, 56, 1006, 1007]
    assert not memory.MEMORY.taken


def test_open_requests_hold_a_bounded_number_of_bytes(preprocessor, monkeypatch):
    peak_bytes = read_header(FILES[0]).peak_bytes((112, 56)) + 6 * PIXEL_BYTES
    limit_memory(monkeypatch, peak_bytes * 17 // 16 + 3 * PIXEL_BYTES // 2)
    urls = [data_url(saved(noise(1, 1, seed).resize((112, 56)))) for seed in range(3)]

    async def scenario():
        media, answered, outcomes = Media(preprocessor, []), asyncio.Event(), asyncio.Queue()

        async def request(url):
            try:
                await media.expand([preprocessor.placeholder], [("image", url)], {})
            except ApiError as error:
                return outcomes.put_nowait(error.status)
            outcomes.put_nowait(200)
            await answered.wait()

        tasks, statuses = [], []
        for url in (urls[0], urls[1], urls[2], urls[0]):
            tasks.append(asyncio.create_task(request(url)))
            statuses.append(await outcomes.get())
        answered.set()
        await asyncio.gather(*tasks)
        await request(urls[2])
        return [*statuses, await outcomes.get()]

    assert asyncio.run(scenario()) == [200, 200, 429, 200, 200]


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        kind, _, rest = self.path[1:].partition("/")
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(kind, 200))
        self.send_header("Location", rest or self.path)
        if kind in ("huge", "cut"):
            self.send_header("Content-Length", 2**40 if kind == "huge" else len(FILES[0]) + 1)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(FILES[0])
            while kind in ("endless", "slow") and not self.server.over.wait(0.02 * (kind == "slow")):
                self.wfile.write(bytes(65536 if kind == "endless" else 1))

    def log_message(self, *_):
        pass


@contextmanager
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.paths, server.over, server.name = [], threading.Event(), f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def test_only_allowed_hosts_are_asked_redirects_included(preprocessor, expand):
    with host() as allowed, host() as other:
        media = Media(preprocessor, [allowed.name])
        wanted = expand(media, URLS[0])
        assert expand(media, f"HTTP://{allowed.name}/a.png") == wanted
        assert expand(media, f"http://{allowed.name}/to//a.png") == wanted
        for url in (
            f"http://{other.name}/a.png",
            f"http://{allowed.name}@{other.name}/a.png",
            f"http://{allowed.name}/to/http://{other.name}/a.png",
        ):
            with pytest.raises(ApiError, match=f"'{other.name}' is not among this server's --allowed-media-domains"):
                expand(media, url)
        for refusing in (Media(preprocessor, []), Media(preprocessor, ["localhost"])):
            with pytest.raises(ApiError, match="--allowed-media-domains"):
                expand(refusing, f"http://{other.name}/a.png")
        assert not other.paths
        assert expand(Media(preprocessor, ["LocalHost"]), f"http://localhost:{other.server_port}/a.png") == wanted


def test_a_fetch_has_limits(preprocessor, expand, monkeypatch, tmp_path):
    monkeypatch.setattr(data_urls, "MAX_FILE_BYTES", 1 << 20)
    (tmp_path / "a.png").write_bytes(FILES[0])
    media = Media(preprocessor, ["127.0.0.1"])
    with host() as server:
        root = f"http://{server.name}"
        for url, cause in {
            f"{root}/huge": "larger than 1 MiB",
            f"{root}/endless": "larger than 1 MiB",
            f"{root}/loop": "redirects more than",
            f"{root}/missing": "status 404",
            f"{root}/cut": "could not be fetched",
            f"https://{server.name}/a.png": "could not be fetched",
            f"{root}/\0": "not a valid URL",
            f"{root}/\ud800": "not a valid URL",
            f"{root}/to/file://{tmp_path}/a.png": "http or https",
            f"{tmp_path}/a.png": "http or https",
            "": "http or https",
        }.items():
            with pytest.raises(ApiError, match=cause):
                expand(media, url)
        monkeypatch.setattr(fetch, "DEADLINE_S", 0.2)
        with pytest.raises(ApiError, match="did not arrive within"):
            expand(media, f"{root}/slow")


@pytest.mark.parametrize("domain", ["https://example.com", "*.example.com", "example.com:port"])
def test_a_domain_that_could_never_match_is_refused_at_start_up(domain):
    with pytest.raises(Refused, match="--allowed-media-domains"):
        Media(None, [domain])
