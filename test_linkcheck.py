"""Tests of linkcheck.py, in the order of its sections. Every server is real and on loopback."""

import ast
import base64
import contextlib
import csv
import datetime
import email
import email.policy
import errno
import functools
import gzip
import html
import html.parser
import http.server
import io
import itertools
import json
import logging
import os
import random
import re
import shlex
import shutil
import signal
import socket
import socketserver
import sqlite3
import ssl
import subprocess
import symtable
import sys
import threading
import time
import urllib.parse
import zlib
from collections import Counter, deque, namedtuple
from pathlib import Path
from xml.etree import ElementTree

import pytest

import linkcheck
from linkcheck import UsageError, check, crawl

SCRIPT = Path(linkcheck.__file__).resolve()
README = SCRIPT.with_name("README.md")
BASIC = "Basic " + base64.b64encode(b"ann:s3cret").decode()
GZIP = "Content-Encoding: gzip"
PATIENCE = 30  # Only a failing test waits this long.

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


# == Harness =======================================================================================

Request = namedtuple("Request", "method target headers connection body")


def reply(status=200, body="", kind="text/html", headers=()):
    body = body.encode() if isinstance(body, str) else body
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", *headers]
    lines += [f"Content-Type: {kind}"] if kind else []
    return "\r\n".join([*lines, "", ""]).encode() + body


def redirect(location, status=301, headers=()):
    return reply(status, headers=[f"Location: {location}", *headers])


def links(*urls):
    return "".join(f'<a href="{url}">link</a>\n' for url in urls)


def in_turn(*answers):
    left = deque(answers)
    return lambda request: left.popleft() if len(left) > 1 else left[0]


def after(event, answer):
    return lambda request: event.wait(PATIENCE) and answer


def tagged(body, kind="text/html"):
    tag = f'"{zlib.crc32(repr(body).encode())}"'
    whole = reply(200, body, kind, [f"ETag: {tag}"])
    unchanged = b"HTTP/1.1 304 X\r\n\r\n"
    return lambda request: unchanged if request.headers.get("if-none-match") == tag else whole


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        self.ended = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], OSError):
            raise

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()


class Site(Server):
    """`site[target] = answer`, and `site / target` is its URL.

    An answer is HTML, a whole response in bytes, an iterable of bytes after which the connection
    closes, or a function of the request that returns one of these. A probe for a name that cannot
    exist gets 404 and is not logged, unless the site `catches_all`.
    """

    catches_all = False

    def __init__(self, tls=None):
        self.tls, self.routes, self.log, self.fallback = tls, {}, [], reply(404)
        super().__init__(SiteHandler)
        self.host = f"127.0.0.1:{self.port}"

    def __setitem__(self, target, answer):
        self.routes[target] = answer

    def __truediv__(self, target):
        return f"{'https' if self.tls else 'http'}://{self.host}{target}"

    def hits(self, target):
        return sum(request.target == target for request in self.log)

    def silence(self, request):
        self.ended.wait(PATIENCE)
        return []


class SiteHandler(socketserver.BaseRequestHandler):
    def handle(self):
        site, peer = self.server, self.request
        peer = site.tls.wrap_socket(peer, server_side=True) if site.tls else peer
        with peer, peer.makefile("rb") as reader:
            while first := reader.readline().decode("latin-1").split():
                lines = iter(lambda: reader.readline().decode("latin-1").strip(), "")
                fields = (line.partition(":") for line in lines)
                headers = {name.lower(): value.strip() for name, _, value in fields}
                body = reader.read(int(headers.get("content-length", 0)))
                request = Request(first[0], first[1], headers, self.client_address, body)
                if "linkcheck-probe-" in request.target and not site.catches_all:
                    peer.sendall(reply(404))
                    continue
                site.log.append(request)
                if not self.answer(request, peer):
                    return

    def answer(self, request, peer):
        answer = self.server.routes.get(request.target, self.server.fallback)
        answer = answer(request) if callable(answer) else answer
        if request.method == "CONNECT" and isinstance(answer, Site):
            return tunnel(peer, answer)
        answer = reply(body=answer) if isinstance(answer, str) else answer
        if request.method == "HEAD":
            answer = answer[: answer.index(b"\r\n\r\n") + 4]
        for piece in [answer] if isinstance(answer, bytes) else answer:
            peer.sendall(piece)
        return isinstance(answer, bytes)


def tunnel(peer, site):
    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    with socket.create_connection(site.server_address) as upstream:
        peer.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
        threading.Thread(target=pump, args=(upstream, peer), daemon=True).start()
        pump(peer, upstream)


@pytest.fixture(autouse=True)
def scratch_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if re.match(r"(?i)\w+_proxy$|linkcheck_|netrc$|no_color$", name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.setattr(linkcheck, "FIRST_BACKOFF", 0.01)


@pytest.fixture
def site():
    with Site() as server:
        yield server


@pytest.fixture
def other():
    """An external site: its port differs."""
    with Site() as server:
        yield server


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A PEM file with a self-signed certificate for 127.0.0.1 and its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    folder = tmp_path_factory.mktemp("tls")
    arguments = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -keyout key -out cert"
    command = ["openssl", *arguments.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    (folder / "both.pem").write_text((folder / "cert").read_text() + (folder / "key").read_text())
    return str(folder / "both.pem")


@pytest.fixture
def tls(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    return context


@pytest.fixture
def secure(tls):
    with Site(tls) as server:
        yield server


@pytest.fixture
def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def no_controls(monkeypatch):
    """For counting requests: how many controls a host gets depends on the order of its answers."""
    monkeypatch.setattr(linkcheck.Host, "doubt_latest", lambda _: None)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def problems(report):
    return {r.url: f"{r.verdict} {r.reason}" for r in report.results if r.is_problem}


def broken(report):
    return sorted(report.error_pages)


def facts(report):
    """All that a report says of its links, for comparing two runs."""
    names = "url", "verdict", "reason", "status", "internal", "depth", "hint", "sources"
    return [([getattr(r, name) for name in names], list(r.redirects)) for r in report.results]


def start(*arguments, script=SCRIPT):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, script, *map(str, arguments)], **pipes)


def finish(process, stdin=b""):
    out, err = process.communicate(stdin, timeout=PATIENCE)
    out, err = (text.decode().replace(os.linesep, "\n") for text in (out, err))
    assert "Traceback" not in err, err
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*arguments, stdin=b""):
    return finish(start(*arguments), stdin)


def rendered(*targets, **options):
    return linkcheck.render(check(*targets, newline="unix", **options)).decode()


def jumble(pick, pieces, most):
    return "".join(pick.choices(pieces, k=pick.randrange(most)))


def random_site(site, seed, count=40):
    """Fill a site with pages, redirects and gaps, and return them: lists of links, or a target."""
    pick = random.Random(seed)
    paths = ["/", *(f"/p{n}" for n in range(count))]
    pages = {path: pick.sample(paths, 4) for path in paths if path == "/" or pick.random() < 0.8}
    pages.update({path: pick.choice(paths) for path in pick.sample(paths[1:], count // 8)})
    for path, page in pages.items():
        if isinstance(page, str):
            site[path] = redirect(page)
        else:
            hrefs = (target + pick.choice(["", "", "#here", "#lost"]) for target in page)
            site[path] = tagged("<p id=here>" + links(*hrefs))
    return pages


# == Options =======================================================================================


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("timeout", "15m", 900),
        ("timeout", 0.5, 0.5),
        ("max_page_size", "500K", 512_000),
        ("delay", "0.5-2s", (0.5, 2)),
        ("delay", (1, 2), (1, 2)),
        ("accept", "403, 500-599, Timeout", (range(403, 404), range(500, 600), ("timeout",))),
        ("accept", [404], (range(404, 405),)),
        ("header", {"x-key": "a: b"}, (("X-Key", "a: b"),)),
        ("types", "A,img", ("a", "img")),
        ("insecure", "Off", False),
        ("output", Path("r.json"), "r.json"),
    ],
)
def test_values_are_converted(name, given, value):
    assert getattr(linkcheck.load_options({name: given}), name) == value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "--threads: expected a whole number"),
        ({"timeout": "nan"}, "--timeout: expected a duration"),
        ({"timeout": -1}, "--timeout: expected a duration"),
        ({"delay": "3-1"}, "runs backwards"),
        ({"exclude": "("}, "no regular expression"),
        ({"threds": 1}, "unknown option 'threds'"),
        ({"subject": "a\r\nBcc: x"}, "line breaks"),
        ({"address": "not an address"}, "no e-mail address"),
        ({"resume": True}, "--resume needs --state"),
        ({"when": "change"}, "needs --state"),
        ({"smtp_username": "ann"}, "needs --tls"),
        ({"depth": object()}, "expected text or a number"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        linkcheck.load_options(options)


@pytest.mark.parametrize("value", ['"a", "b"', "'a','b'  # both", "  # these\n  a\n  b"])
def test_a_list_in_a_config_file_may_have_quotes_and_comments(value):
    write({"c.ini": f"[linkcheck]\nignore = {value}\nexclude = #part\n"})
    options = linkcheck.load_options({"config": "c.ini"})
    assert (options.ignore, options.exclude[0].pattern) == (("a", "b"), "#part")


def test_the_command_line_beats_the_config_file_which_beats_the_defaults():
    text = "\ufeff[LinkCheck]\r\nRecursive = yes\r\nthreads = 3\r\nexclude = a%20\r\n  b{1,2}\r\n"
    write({"c.ini": text})
    options = linkcheck.load_options({"config": "c.ini", "workers": 5})
    assert (options.internal, options.threads, options.retries) == ("follow", 5, 2)
    assert [pattern.pattern for pattern in options.exclude] == ["a%20", "b{1,2}"]
    assert linkcheck.load_options({"config": "c.ini", "internal": "check"}).internal == "check"


def test_config_values_may_have_quotes_and_comments():
    write({"c.ini": "[linkcheck]\ndepth: 2 ; why\nignore = 'a' # x\n  b # y\npassword = p #q"})
    options = linkcheck.load_options({"config": "c.ini"})
    assert (options.depth, options.ignore, options.password) == (2, ("a", "b"), "p #q")


@pytest.mark.parametrize(
    "text",
    [
        "password = s3cret",
        "[linkcheck]\npassword s3cret",
        "[linkcheck]\nheader = s3cret",
        "[linkcheck]\npassword = a\npassword = s3cret",
        "[linkcheck]\npasword = s3cret",
        "[host a.test]\nthreads = 1",
        "[hosts]\n",
    ],
)
def test_a_bad_config_file_is_refused_without_quoting_secrets(text):
    write({"c.ini": text})
    with pytest.raises(UsageError, match=r"c\.ini") as caught:
        linkcheck.load_options({"config": "c.ini"})
    assert "s3cret" not in str(caught.value)


def test_the_readme_lists_exactly_the_options_of_help():
    section = README.read_text(encoding="utf-8").partition("\n## Options\n")[2].split("\n## ")[0]
    cells = " ".join(re.findall(r"(?m)^\| (`.*?) \|", section))
    in_help = " ".join(re.findall(r"(?m)^  (-\S.*?)(?:  |$)", run("--help").stdout))
    flags = re.compile(r"(?<![a-z-])--?[a-zA-Z][a-z-]*")
    assert set(flags.findall(cells)) == set(flags.findall(in_help))


def sections():
    parts = re.split(r"(?m)^# == (.+?) =+$", SCRIPT.read_text(encoding="utf-8"))
    return dict(zip(parts[1::2], parts[2::2]))


def globals_used(scope):
    """The names that a scope and those inside it read without binding them."""
    used = {s.get_name() for s in scope.get_symbols() if s.is_referenced() and s.is_global()}
    return used.union(*map(globals_used, scope.get_children()))


def test_the_docstring_maps_the_sections_and_each_uses_only_those_above_it():
    assert re.findall(r"(?m)^    ([A-Z][-\w ]*?)  +\w", linkcheck.__doc__) == list(sections())
    later = set()
    for title, body in reversed(sections().items()):
        scope = symtable.symtable(body, title, "exec")
        assert (title, globals_used(scope) & later) == (title, set())
        later |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_assigned()}


def test_what_follows_the_crawl_has_its_data_and_none_of_its_machinery():
    bodies, machinery = sections(), {"crawler", "navigator", "answers", "scheduler"}
    titles = list(bodies)
    assert "\nclass Crawler" in bodies["Crawl"]
    for title in set(titles[titles.index("Crawl") + 1 :]) - {"Runs"}:  # Which starts the crawl.
        nodes = ast.walk(ast.parse(bodies[title]))
        reached = {node.attr for node in nodes if isinstance(node, ast.Attribute)} & machinery
        named = globals_used(symtable.symtable(bodies[title], title, "exec"))
        assert (title, reached, named & {name.title() for name in machinery}) == (
            title,
            set(),
            set(),
        )


# == URLs and targets ==============================================================================


@pytest.mark.parametrize(
    ("address", "link"),
    [
        ("", "http://h.test/a/b?q"),
        ("?", "http://h.test/a/b?"),
        ("c//d", "http://h.test/a/c//d"),
        ("..\\..\\x", "http://h.test/x"),
        ("/x/%2E%2e/y/.", "http://h.test/y/"),
        ("http:c", "http://h.test/a/c"),
        ("https:c", "https://c/"),
        ("//O.test:80", "http://o.test/"),
        ("HTTPS://u:p@o.test:0443?a b'", "https://o.test/?a%20b%27"),
        ("/é %zz{}", "http://h.test/%C3%A9%20%zz%7B%7D"),
        ("//Faß.de", "http://xn--fa-hia.de/"),
        ("//0x7f.1", "http://127.0.0.1/"),
        ("//[0:0::1]:81", "http://[::1]:81/"),
        ("MailTo:a b@c", "mailto:a%20b@c"),
        ("http://u:p@h:83736/", ""),
        ("http://[bad/", ""),
        ("http://a b/", ""),
        ("http://1.2.3.256/", ""),
    ],
)
def test_addresses_resolve_as_in_a_browser(address, link):
    assert linkcheck.resolve(address, "http://h.test/a/b?q") == link


def test_any_address_gives_one_ascii_word_that_resolves_to_itself():
    pieces = [*"/\\.:?@[]% aé0ß\x7f", "http:", "https://", "%2e", "..", "0x", "::1", "\u200d"]
    pick = random.Random(1)
    for _ in range(5000):
        address = jumble(pick, pieces, 9).strip()
        link = linkcheck.resolve(address, "http://h.test/a/b")
        assert re.fullmatch("[!-~]*", link) and not link.startswith("/")
        if not re.match(r"(http:)?(\?|$)", address):  # Any other needs only the directory.
            assert linkcheck.resolve(address, "http://h.test/a/") == link
        assert not link.startswith(linkcheck.WEB) or linkcheck.resolve(link) == link


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("example.test/docs", "https://example.test/docs"),
        ("localhost:8000", "http://localhost:8000/"),
        ("10.0.0.1/x", "http://10.0.0.1/x"),
        ("[::1]:8000", "http://[::1]:8000/"),
        ("ann:pw@example.test", "https://example.test/"),
    ],
)
def test_a_typed_address_gets_a_scheme(typed, url):
    assert linkcheck.Targets([typed]).links == [url]


@pytest.mark.parametrize(
    "typed", ["docs", "./x.y", "READM.md", "v1.2/gone", "/no/such", "ftp://h.test/", "", "a.txt:x"]
)
def test_what_looks_like_a_mistyped_path_is_never_requested(typed):
    os.mkdir("v1.2")
    with pytest.raises(UsageError):
        linkcheck.Targets([typed])


@pytest.mark.parametrize("typed", ["http://ann:s3cret?x@h.test/", "ann:s3cret?x@h.test/"])
def test_a_password_with_a_question_mark_is_not_shown(typed):
    with pytest.raises(UsageError) as error:
        check(typed)
    assert "s3cret" not in str(error.value)


def test_a_bad_start_url_is_refused_without_its_password():
    with pytest.raises(UsageError, match="no valid") as caught:
        check("http://ann:s3/cret@h.test/")
    assert "cret" not in str(caught.value)


# == Actions =======================================================================================

ACTIONS = """
    /logout /users/sign_out /Account/LogOff /w?title=Special:UserLogout /?logout /session/destroy
    /delete.php?id=3 /notes/12/delete /posts/my-post/delete /files/remove/a.png /deleteUser?id=1
    /t/5/lock /cart?add=7 /x?mode=delete /index.php?q=post/delete&id=3 /p?action=edit /p?do=frob
    /p?_wpnonce=ab /debug.php?action=view&id=1 /index.php?route=/users&reload=1 /a.php?vider=oui
    /user/delete/alice /delete-post/my-slug /posts/my-slug/delete-comment /post-delete/3
    /user/settings/runners /+modify/Guide /+quicklink/Guide /page/@@sharing /logout.html
    /subscribe/Guide /people/ann/follow /notes/Tea/edit /guide/_move/ /item/7/delete.js
    /tasks/3/force-delete /order/7/mark-as-paid-now /remove-item-from-cart/3 /UserDelete.ASPX?id=3
    /delete_user_by_id.php?id=3 /user_delete.cfm?id=3 /t/5f3a9c1e77/delete.html
    /admin/ /blog/wp-admin/ /blog/wp-admin/users.php /post-new.php /?page=delete_user&id=3
""".split()
READINGS = """
    /docs/install/ /api/delete.html /view.php?id=7 /blog/how-to-delete-a-file /w?title=Tokens
    /blog/why-you-should-always-log-out /img/delete.png?v=2 /list?start=20&Sort=name /app.css?1699
    /products/apple-watch /python3.11/new.html /docs/install/?lang=en /archive?page=2
    /_static/a /c++/a /?p=5 /files/software-update.zip /static/3f2a9c1b/add.png
    /news/2024-05-01/update.html /blog/2024/05/new-features-in-our-product
    /delivery?id=3 /catalog/out-of-stock /blog/off-topic /weekend-session /catalog/outdoor
""".split()


def test_with_credentials_only_what_is_known_to_read_is_requested(site):
    site["/"], site.fallback = links(*map(html.escape, ACTIONS + READINGS)), "ok"
    report = check(site / "/", username="ann")
    assert {request.target for request in site.log} == {"/", *READINGS}
    assert {r.url for r in report.results if r.reason == "action"} == {site / a for a in ACTIONS}


def test_the_folder_of_a_start_url_is_no_command(site):
    site["/admin/"], site.fallback = links("users/", "list?page=2", "cache/flush"), "ok"
    check(site / "/admin/", username="ann")
    assert [request.target for request in site.log if "cache" in request.target] == []
    assert site.hits("/admin/users/") == site.hits("/admin/list?page=2") == 1


def serve_tasks(site):
    verbs = itertools.product(range(12), ("show", "close"))
    site["/"] = links("/logout", *(f"/?do={verb}&task={n}" for n, verb in verbs))
    site["/gone"], site.fallback = reply(404), links("/logout", "/gone")


def test_a_site_that_is_all_held_back_is_incomplete_and_says_what_to_paste(site):
    serve_tasks(site)
    done = run(site / "/", "-r", "--cookies", cookie_file())
    offers = [shlex.split(line) for line in done.stderr.splitlines() if "  --safe " in line]
    assert done.returncode == 2 and [count for count, *_ in offers] == ["12", "12"]
    (option,) = [option for _, *option in offers if "show" in option[1]]
    done = run(site / "/", "-r", "--cookies", cookie_file(), *option)
    assert (done.returncode, done.stdout) == (1, f"404: {site / '/gone'}\n")
    assert not any("close" in r.target or "logout" in r.target for r in site.log)


def test_an_unknown_query_is_held_back_until_a_pattern_vouches_for_it(site):
    view, flush = "/db?table=users&id=1", "/db?table=users&flush_privileges=1"
    site["/"], site["/hop"] = links("/logout", view, flush, "/hop"), redirect(flush)
    reports = [crawl(site / "/", cookies=cookie_file(), safe=safe) for safe in ([], r"&id=\d+$")]
    assert [report.pages[site / view].reason for report in reports] == ["action", "status"]
    assert (site.hits(view), site.hits(flush)) == (1, 0)


def test_a_start_url_vouches_for_its_shape_and_no_other(site):
    serve_tasks(site)
    site["/?do=show&task=0"] = site.routes["/"]
    assert broken(crawl(site / "/?do=show&task=0", cookies=cookie_file())) == [site / "/gone"]
    assert sum("show" in r.target for r in site.log) > 11
    assert not any("close" in request.target for request in site.log)


@pytest.mark.parametrize("login", [{"cookies": "c.txt"}, {"username": "a"}, {"header": "X-Key: k"}])
def test_a_request_with_credentials_is_no_action(site, login):
    write({"c.txt": "127.0.0.1\tFALSE\t/\tFALSE\t0\tsid\t1"})
    site["/"], site["/hop"] = links("/logout", "/hop", "/n/1/delete"), redirect("/n/2/delete")
    report = crawl(site / "/", safe="/n/1/", **login)
    assert {request.target for request in site.log} == {"/", "/hop", "/n/1/delete"}
    assert "2 skipped (action: --safe)" in report.statistics()[3]
    assert len(broken(crawl(site / "/"))) == 3


def test_a_link_that_stands_for_another_method_is_never_requested(site):
    site["/"] = '<a href=/1 data-method="delete"><a data-turbo-method=post href=/2>'
    site["/"] = site.routes["/"] + "<a href=/3 data-method=modal>"
    assert broken(check(site / "/")) == [site / "/3"]


# == CSS and HTML ==================================================================================


@pytest.mark.parametrize(
    ("css", "values"),
    [
        ("""a{b:URL( x.png ) url("y (1).png") url('z')}""", ["x.png", "y (1).png", "z"]),
        ('@import "a.css"; @import url(b.css) print;', ["a.css", "b.css"]),
        ('/* url(no) */ a{content:"url(no)"; b:url(#f) url() myurl(no)}', []),
        ("@namespace s url(http://no); @supports (b:url(no)) {a{b:url(yes)}}", ["yes"]),
        ('a{b:image-set("1.png" 1x, url(2.png) type("image/png")); c:"no"}', ["1.png", "2.png"]),
        (r"a{b:url(a\)b\20 c)}", ["a)b c"]),
    ],
)
def test_links_in_css(css, values):
    assert linkcheck.stylesheet_links(css).values == values


@pytest.mark.parametrize(
    ("markup", "values"),
    [
        ("<A HREF=a/>x<a title='a>b' href = 'b'><a href=c href=no><img/src=d>", "a/ b c d"),
        ('<a href="?a&copy=1&amp;b&#52;&lt&notit;">', "?a&copy=1&b4<&notit;"),
        (f"<a href = '&#{'9' * 5000};%41\xa0'>", "\ufffd%41\xa0"),
        ("<a href==a>", "=a"),
        ("<!--><a href=a><!-- <a href=no> --!><a href=b><![x]><a href=c><?<a href=no>", "a b c"),
        ("<title><a href=no></title><textarea><a href=no></TEXTAREA ><a href=a>", "a"),
        ("<script><!--<script></script><a href=no>--></script><a href=a>", "a"),
        ("<p title='<a href=no>'></p title='<a href=no>'><a data-href=no>", ""),
        ("<template><template></template><a href=no></template><a href=a>", "a"),
        ("<template shadowrootmode=open><a href=a></template>", "a"),
        ("<noscript><img src=a></noscript><svg><title/><use href=b#i /><use href=#i />", "a b#i"),
        ('<img srcset="a,1.png 1x,b.png, c.png 2x (a, b),d">', "a,1.png b.png c.png d"),
        ("<link rel=preconnect href=no><form action=no><input src=no><img src=''>", ""),
        ("<input type=IMAGE src=a><td background=b><object data=c><video poster=d>", "a b c d"),
        (
            """<meta http-equiv=refresh content="1;URL='a'"><meta http-equiv=refresh content=9>""",
            "a",
        ),
        ('<p style="color:rgb(0,0,0);b:url(a)"><style>b{c:url(b)}</style>', "a b"),
        ("<a href=a><plaintext></plaintext><a href=no>", "a"),
        ('<a href=a><a href="unfinished', "a"),
        ('<a hRef="a"><p sTyle="b:url(b)"><td backGround=c><a href=d dAta-method=put>', "a b c"),
        ('<a href="?a&reg_id=1&region=2">', "?a®_id=1&region=2"),
        ('<iframe srcdoc="<img src=a><a href=&quot;b&quot;><a href=#c>"></iframe>', "a b"),
        ("<svg><script/></svg><a href=a><script/><a href=no></script>", "a"),
        ("<meta property=og:image content=a><meta name=author content=no>", "a"),
        ("<img data-src=a data-srcset='{w}.png 1x'><link rel=pingback href=no>", "a"),
    ],
)
def test_links_in_html(markup, values):
    assert " ".join(linkcheck.html_links([markup]).values) == values


def test_xhtml_closes_empty_elements_and_has_cdata():
    markup = '<script src="a"/><![CDATA[ > <a href="no"> ]]><a href="b"/>'
    assert linkcheck.html_links([markup], xml=True).values == ["a", "b"]


class HtmlParserOracle(html.parser.HTMLParser):
    """The stock parser over a whole document. It shares no scanning with the extractor."""

    def __init__(self, markup):
        super().__init__()
        self.links, self.anchors = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        attributes = dict(reversed(attrs))
        line, column = self.getpos()
        name = {"a": "href", "link": "href", "img": "src", "td": "background"}.get(tag)
        if name in attributes:
            self.links.append((line, column + 1, tag, attributes[name]))
        if "url(" in attributes.get("style", ""):
            self.links.append((line, column + 1, "style", "u"))
        names = ["id", "name"] if tag == "a" else ["id"]
        self.anchors += {attributes[name]: None for name in names if name in attributes}


class SecondTierOnly(linkcheck.LinkParser):
    def take_plain_markup(self, text, position, limit):
        return position


def mixed_case(pick, word):
    return "".join(c.upper() if pick.random() < 0.08 else c for c in word)


def random_tag(pick, tag, values, gaps):
    names = "href href id name class src style title data-id hreflang background".split()
    forms = ['="%s"', '="%s"', "='%s'", "=%s", " = '%s'"]
    attributes = (
        pick.choice(gaps)
        + mixed_case(pick, pick.choice(names))
        + pick.choice(forms) % pick.choice(values)
        for _ in range(pick.randrange(4))
    )
    return f"<{mixed_case(pick, tag)} {''.join(attributes)}{pick.choice(['>', '>', ' />', ' >'])}"


def tidy_markup(pick):
    """Markup that every version of html.parser reads as a browser does."""
    values, texts = ["x", "y#z", "url(u)", "rgb(1)", "a&amp;b", "é"], ["", "", "\n", "text " * 70]
    texts += ['<a id="x" name="x">', '<a name="x" id="y">', "<!-- <a href=no -->"]
    texts += ["<!-- <a href=no> -->", "<script>'<a href=no>'</script>", "</a>", "1 < 2"]
    tags = pick.choices("a a a p span img link td".split(), k=400)
    return "".join(random_tag(pick, tag, values, " \n") + pick.choice(texts) for tag in tags)


def wild_markup(pick):
    tags = "a a a p span img link meta td script style title template base svg".split()
    values = ["x", "y#z", "", "a b", "url(u)", "a&amp;b", "<a href=q>", "stylesheet", "é/"]
    noise = [*"<>\"'=/ \n&\xa0", "<!--", "-->", "<!", "text " * 70, "</a>", "</script>", "</style>"]
    pieces = []
    for tag in pick.choices(tags, k=400):
        pieces.append(random_tag(pick, tag, values, ["", " ", " ", " ", "\n"]))
        pieces += [pick.choice(noise)] * (pick.random() < 0.4)
        pieces += [f"</{tag}>"] * (pick.random() < 0.9)
    return "".join(pieces)


def parse_in_chunks(pick, markup):
    parser, scans = linkcheck.LinkParser(), 0
    parser.least_backlog = 1
    cuts = sorted(pick.choices(range(len(markup) + 1), k=100))
    for begin, end in zip([0, *cuts], [*cuts, None]):
        before = len(parser.links.values)
        parser.feed(markup[begin:end])
        scans += len(parser.links.values) > before
    return parser.close(), scans


@pytest.mark.parametrize("seed", range(10))
def test_the_extractor_in_any_chunks_agrees_with_stock_html_parser(seed):
    pick = random.Random(seed)
    markup = tidy_markup(pick)
    (found, scans), oracle = parse_in_chunks(pick, markup), HtmlParserOracle(markup)
    assert list(zip(found.lines, found.columns, found.tags, found.values)) == oracle.links
    assert found.anchors == oracle.anchors
    assert scans > 2  # Links were found before the end, so chunks did end among them.


@pytest.mark.parametrize("seed", range(10))
def test_both_tiers_in_any_chunks_equal_the_second_alone(seed):
    pick, count = random.Random(seed), 0
    for _ in range(10):
        markup, slow = wild_markup(pick), SecondTierOnly()
        slow.feed(markup)
        assert vars(parse_in_chunks(pick, markup)[0]) == vars(slow.close())
        count += len(slow.links.values)
    assert count > 30


def test_a_links_text_may_come_in_a_later_chunk():
    markup = f'<a href="x">{"word " * 50}</a>' * 100
    assert parse_in_chunks(random.Random(1), markup)[0].texts == ["word " * 50] * 100


def test_html_parser_reads_each_distinct_tag_that_is_not_plain(monkeypatch):
    seen, handle = [], linkcheck.TagParser.handle_starttag
    monkeypatch.setattr(
        linkcheck.TagParser, "handle_starttag", lambda p, *tag: seen.append(tag) or handle(p, *tag)
    )
    linkcheck.memoised_element.cache_clear()
    found = linkcheck.html_links(["<p class=x><a href=a><img src=b><img src=b>"])
    assert (found.values, [attributes for _, attributes in seen]) == (list("abb"), [[("src", "b")]])


@pytest.mark.parametrize("tail", ["<a ", "<!--", '<p x="', "<", "<script>", "<style>url("])
def test_unfinished_markup_is_not_scanned_again_for_each_chunk(tail):
    class Counting(linkcheck.LinkParser):
        least_backlog, scanned = 1, 0

        def scan(self, text, limit):
            self.scanned += len(text)
            return super().scan(text, limit)

    parser, markup = Counting(), links("a") + tail * 30_000
    for begin in range(0, len(markup), 100):
        parser.feed(markup[begin : begin + 100])
    parser.close()
    assert parser.links.values[0] == "a" and parser.scanned < 5 * len(markup)


def test_no_text_trips_the_small_parsers():
    pieces = [*"()'\"\\,;:/*$% \n#é", "url(", "@import", "/*", "1x"]
    pick = random.Random(2)
    for _ in range(3000):
        text = jumble(pick, pieces, 14)
        assert all(0 <= offset < len(text) for offset, *_ in linkcheck.css_links(text, []))
        assert all(url and url in text and " " not in url for url in linkcheck.srcset_links(text))


def test_robots_rules_agree_with_a_regular_expression():
    pick, forbidden = random.Random(2), 0
    for _ in range(2000):
        rules = [
            ("/" + jumble(pick, "ab/*", 5) + pick.choice(["", "$"]), pick.random() < 0.4)
            for _ in range(3)
        ]
        path = "/" + jumble(pick, "ab/", 6)
        matching = [(len(r), allows) for r, allows in rules if re.match(r.replace("*", ".*"), path)]
        text = "".join(f"{'Allow' if allows else 'Disallow'}: {rule}\n" for rule, allows in rules)
        allowed = linkcheck.Robots("User-agent: *\n" + text, "bot").allows("http://h.test" + path)
        assert allowed == max(matching, default=(0, True))[1]
        forbidden += not allowed
    assert forbidden > 300


# == Markdown ======================================================================================


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('[x](a "t") ![y](<b c>) [![z](d)](e(1)) [w](\\(f&amp;)', "a,b c,e(1),d,(f&"),
        ("[x][R] [r][] [r] [none] [x][none]\n\n> [r]: a 'title'\n\n[unused]: no", "a"),
        ("$F[g](s)$ costs $5 or [x](a) $7.\n\n$$\n[b](c)\n$$", "a"),
        ("<http://a> (www.b.test/c). http://d.test/e_(f)!", "http://a,http://www.b.test/c,http://d.test/e_(f)"),
        ("[http://no.test](a) `[x](no)` \\[x](no) <!-- [x](no) --> ``a`[x](no)``", "a"),
        ("```\n[x](no)\n```\n~~~~\n~~~\n[x](no)\n~~~~\n\n    [x](no)\n\n\t[x](no)", ""),
        ("- a\n\n    [x](a)\n\n      [x](no)\n1. ```\n   [x](no)\n   ```\n   [x](b)", "a,b"),
        ("> [x\n> y](a)\nlazy\n    [x](b)\n> ```\n> [x](no)\n\n[x](c)", "a,b,c"),
        ("| ` | b |\n|---|---|\n| `x | [x](a) ` |", "a"),
        ("---\nurl: http://no.test\n---\n[x](a)", "a"),
        ("[x](a\\b)", "a%5Cb"),
        ("x[^1]\n\n[^1]: note\n\n    [x](a)", "a"),
        ('<div>\n[x](no) <img src="a">\n</div>\n\n[x](b) <a\nhref="c">', "a,b,c"),
        ("<!--\n\n[x](no)\n\n-->\n[a [b](c) d](no) ![[e](no)](f)", "c,f"),
    ],
)  # fmt: skip
def test_links_in_markdown(text, values):
    assert ",".join(linkcheck.markdown_links(text).values) == values


@pytest.mark.parametrize(
    ("text", "anchors"),
    [
        ("# A & B #\n## Größe\nTwo\n---\n## größe\n# größe-1", "a--b größe two größe-1 größe-1-1"),
        ("# `a_b()` _c_ __d__ e_f_g \\_h", "a_b-c-d-e_f_g-_h"),
        ("# [Link](x) ![logo](y) <b>&eacute;</b> 🎉", "link--é-"),
        ('<h2 align="center">A <b>b</b></h2>\n\n# Tool ![badge](b.png)', "a-b tool-"),
        ("## 👨\u200d💻 Code", "\u200d-code"),
        ('<a name="x"></a>\n\n> - # Deep\n\n```\n# no\n```', "x deep"),
    ],
)
def test_heading_anchors_are_githubs(text, anchors):
    assert " ".join(linkcheck.markdown_links(text).anchors) == anchors


def test_every_markdown_link_is_placed_at_its_start():
    pieces = [*"[]()<>`\\!#|-*\t\n\n \n", "> ", "- ", "[a](b)", "[r]", "\n[r]: c\n", "http://d.e"]
    pieces += ["<img src=f>", "\n|-|\n", "===", "```", "    "]
    pick, count = random.Random(3), 0
    for _ in range(3000):
        text = pick.choice(["", "---\ntitle: x\n---\n"]) + jumble(pick, pieces, 25)
        found, lines = linkcheck.markdown_links(text), text.split("\n")
        for line, column, written in zip(found.lines, found.columns, found.written):
            is_reference = written.startswith(("[", "![")) and written.endswith("]")
            before, rest = lines[line - 1][: column - 1], lines[line - 1][column - 1 :]
            assert rest[0] == written[0] or (is_reference and before.rstrip(" \t")[-2:] in "]:")
            count += 1
    assert count > 1000


def test_plain_lines_and_links_are_read_as_the_long_way_reads_them(monkeypatch):
    pieces = [*"[]()<`\\!#|\t\n\n\n\n ", "> ", "- ", "* ", "2. ", "  ", "    ", "word", "word"]
    pieces += ["[a](b)", "[`a`](b&c)", "[http://a.b](c&amp;d)", "](b)"]
    pieces += ["[r]", "[r]: c", "http://d.e", "\n|-|\n", "===", "---", "```", "**b", "[^1]: "]
    pick = random.Random(4)
    texts = [jumble(pick, pieces, 40) for _ in range(3000)]
    quick = [vars(linkcheck.markdown_links(text)) for text in texts]
    monkeypatch.setattr(linkcheck, "line_effect", lambda *_: None)
    monkeypatch.setattr(linkcheck, "PLAIN_LINK", "(?!)")
    assert quick == [vars(linkcheck.markdown_links(text)) for text in texts]
    assert sum(len(found["values"]) for found in quick) > 1000


# == Sitemaps and robots ===========================================================================


def sitemap(kind, *urls):
    entry = "url" if kind == "urlset" else "sitemap"
    entries = "".join(f"\n<{entry}><loc> {html.escape(url)} </loc></{entry}>" for url in urls)
    text = f'\n<?xml version="1.0"?><{kind} xmlns="http://www.sitemaps.org/schemas/sitemap/0.9">'
    return f"{text}{entries}</{kind}>".encode()


def test_a_sitemap_that_is_served_as_html_is_known_by_its_start(site):
    site["/robots.txt"] = reply(200, f"Sitemap: {site / '/map.php'}", "text/plain")
    site["/"], site["/map.php"] = "Home", reply(200, sitemap("urlset", site / "/gone"))
    reports = check(site / "/", sitemap=True), check(site / "/map.php")
    assert list(map(broken, reports)) == [[site / "/gone"]] * 2


def test_sitemaps_are_found_through_robots_and_reveal_orphans(site):
    site["/robots.txt"] = reply(200, f"Sitemap: {site / '/index.xml'}", "text/plain")
    site["/index.xml"] = reply(200, sitemap("sitemapindex", site / "/map.xml.gz"), "text/xml")
    listed = [site / path for path in ("/", "/new", "/orphan", "/dead")]
    site["/map.xml.gz"] = reply(200, gzip.compress(sitemap("urlset", *listed)), "application/gzip")
    site["/"], site["/old"], site["/new"] = links("/old"), redirect("/new"), "ok"
    site["/orphan"] = links("/gone", "/orphan")
    report = check(site / "/", sitemap=True)
    assert report.orphans == [site / "/orphan"]
    assert broken(report) == [site / "/dead", site / "/gone"]
    assert report.pages[site / "/dead"].sources[0][:4] == (site / "/map.xml.gz", 6, 6, "loc")
    assert broken(check(site / "/index.xml")) == broken(report)


def test_a_missing_sitemap_is_mentioned_and_is_no_dead_link(site):
    site["/"] = "ok"
    report = check(site / "/", sitemap=True)
    assert report.is_ok and "o sitemap at" in report.statistics()[3]


def test_a_sitemap_and_a_depth_leave_no_link_unchecked(site):
    site["/"] = links("/gone")
    assert broken(check(site / "/", sitemap=True, run_once=True)) == [site / "/gone"]


def test_a_sitemap_may_be_a_list_of_urls(site):
    site["/"], site["/robots.txt"] = "ok", reply(200, f"Sitemap: {site / '/m.txt'}", "text/plain")
    site["/m.txt"] = reply(200, f"\ufeff{site / '/'}\r\n\r\n{site / '/gone'}\r\n", "text/plain")
    (result,) = check(site / "/", sitemap=True).problems
    assert (result.url, result.sources[0][:2]) == (site / "/gone", (site / "/m.txt", 3))


@pytest.mark.parametrize(("name", "pack"), [("map.xml", bytes), ("map.xml.gz", gzip.compress)])
def test_a_sitemap_may_be_a_file(site, name, pack):
    write({name: pack(sitemap("urlset", site / "/", site / "/gone"))})
    site["/"] = "ok"
    (result,) = check(name).problems
    assert (result.url, result.sources[0][:2]) == (site / "/gone", (name, 4))


def test_the_sitemap_of_a_directory_is_checked_on_disk(other):
    listed = other / "/", other / "/gone.html", other / "/lonely.html"
    write({"s/sitemap.xml": sitemap("urlset", *listed), "s/index.html": "", "s/lonely.html": ""})
    report = check("s", sitemap=True, site_url=other / "/")
    assert (broken(report), report.orphans, other.log) == (["s/gone.html"], ["s/lonely.html"], [])


def test_a_sitemap_may_be_larger_than_a_page(site):
    text = sitemap("urlset", site / "/gone").replace(b"<url>", b" " * 2**25 + b"<url>")
    site["/m.xml.gz"] = reply(200, gzip.compress(text, 1), "application/gzip")
    assert broken(check(site / "/m.xml.gz")) == [site / "/gone"]


@pytest.mark.parametrize(
    "text", ["<urlset><url>", "Warning: <urlset/>", '<!DOCTYPE urlset [<!ENTITY a "b">]><urlset/>']
)
def test_a_malformed_sitemap_does_not_pass(site, text):
    site["/map.xml"] = reply(200, text, "text/html")
    assert problems(check(site / "/map.xml")) == {site / "/map.xml": "broken protocol"}


@pytest.mark.parametrize(
    ("rules", "path", "allowed"),
    [
        ("Disallow: /\nAllow: /a", "/a/b", True),
        ("Allow: /a\nDisallow: /a/b", "/a/b", False),
        ("Disallow: /a\nAllow: /a", "/a", True),
        ("Disallow: /*.pdf$", "/a.pdf.pdf", False),
        ("Disallow: /*.pdf$", "/a.pdf?x", True),
        ("Disallow: /é%7e # note", "/%c3%a9~", False),
        ("Disallow: /a%2Fb", "/a/b", True),
        ("Disallow: /\nUser-agent: other\nUser-agent: LinkCheck/2\nDisallow:", "/a", True),
        ("Disallow: /" + "*a" * 50 + "b", "/" + "a" * 99, True),
    ],
)
def test_robots_rules_follow_rfc_9309(rules, path, allowed):
    robots = linkcheck.Robots(f"User-agent: *\n{rules}", "linkcheck/1.0")
    assert robots.allows(f"http://h.test{path}") == allowed


def test_robots_is_obeyed_on_request_at_home_and_always_abroad(site, other):
    rules = reply(200, "\ufeffUser-agent: *\r\nDisallow: /private", "text/plain")
    site["/robots.txt"] = other["/robots.txt"] = rules
    site["/"], other["/"] = links("/private", other / "/", other / "/private1"), links("/private2")
    other["/private1"] = links("/behind")
    assert broken(check(site / "/", external="follow")) == [site / "/private"]
    assert sorted(r.target for r in other.log) == ["/", "/private1", "/robots.txt"]
    assert check(site / "/", robots=True).pages[site / "/private"].reason == "robots"


def test_a_failing_robots_txt_or_sitemap_is_no_success(site):
    site["/"], site.fallback = links("/a"), reply(500)
    assert "robots.txt gave 500" in crawl(site / "/", robots=True).shortfall
    assert site / "/sitemap.xml" in broken(check(site / "/", sitemap=True))


def test_a_robots_txt_that_cannot_be_read_forbids(site):
    site["/"], site["/robots.txt"] = links("/private"), []
    assert (crawl(site / "/", robots=True).exit_status, site.hits("/private")) == (2, 0)


def test_a_crawl_delay_belongs_to_the_agents_above_it():
    text = "User-agent: slow\nCrawl-delay: 3\nUser-agent: *\nDisallow: /x"
    assert [linkcheck.Robots(text, agent).delay for agent in ("slow", "us")] == [3, 0]


# == Pages =========================================================================================

HTTP_EQUIV = '<meta http-equiv="Content-Type" content="text/html; charset=koi8-r">'


@pytest.mark.parametrize(
    ("body", "kind", "target"),
    [
        (links("/é?é").encode(), "text/html", "/%C3%A9?%C3%A9"),
        (links("/€?€").encode("cp1252"), "text/html; charset=ISO-8859-1", "/%E2%82%AC?%80"),
        (links("/?&#1078;").encode(), "text/html;charset=latin1", "/?%26%231078%3B"),
        (links("/é?é").encode("utf-16"), "text/html; charset=latin1", "/%C3%A9?%C3%A9"),
        (("<meta charset='koi8-r'/>" + links("/ж")).encode("koi8-r"), "text/html", "/%D0%B6"),
        (("<!-- <meta charset=koi8-r> -->" + links("/ж")).encode(), "text/html", "/%D0%B6"),
        (("<meta charset=utf-16>" + links("/ж")).encode(), "text/html; charset=hex", "/%D0%B6"),
        ((HTTP_EQUIV + links("/ж")).encode("koi8-r"), "text/html", "/%D0%B6"),
        ((HTTP_EQUIV + links("/ж")).encode(), "text/html; charset=utf-8", "/%D0%B6"),
        (links("/café").encode("cp1252"), "text/html", "/caf%C3%A9"),
        (links("/ж").encode("koi8-r"), "text/html; charset=koi8", "/%D0%B6"),
        (links("/ж").encode("iso8859-5"), "text/html; charset=iso88595", "/%D0%B6"),
        (links("/sniffed").encode(), None, "/sniffed"),
        ('@charset "koi8-r";a{b:url(/ж)}'.encode("koi8-r"), "text/css", "/%D0%B6"),
    ],
)
def test_the_declared_charset_is_honoured(site, body, kind, target):
    site["/"] = reply(200, body, kind)
    assert broken(check(site / "/")) == [site / target]


@pytest.mark.parametrize(
    ("coding", "pack"),
    [
        ("gzip", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]) + b"\0\0"),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data)[2:-4]),
        ("UTF-8", bytes),
    ],
)
def test_compressed_and_chunked_pages_are_read(site, coding, pack):
    body = pack(b" " * 200_000 * (coding != "UTF-8") + links("/gone").encode())
    head = f"HTTP/1.1 200 X\r\nContent-Type: text/html\r\nContent-Encoding: {coding}\r\n"
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
    site["/"] = head.encode() + b"Transfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n"
    assert broken(check(site / "/")) == [site / "/gone"]


def test_every_occurrence_has_its_place_and_text(site):
    site["/"] = '<p>é <a href="gone#x">Old\n<b>prices</b></a>\r\n\r  <img src=gone alt="A &amp; B">'
    sources = check(site / "/", show_source=True).pages[site / "/gone"].sources
    assert [source[1:] for source in sources] == [
        (1, 6, "a", "Old prices", '<a href="gone#x">'),
        (4, 3, "img", "A & B", '<img src=gone alt="A &amp; B">'),
    ]


def test_the_first_base_applies_to_the_whole_page(site):
    site["/"] = links("a") + '<base target=x><base href="/one/"><base href="/two/">' + links("#b")
    assert broken(check(site / "/")) == [site / "/one/", site / "/one/a"]


def test_the_refresh_header_is_a_link(site):
    site["/"] = reply(headers=["Refresh: 0; url=/gone"])
    assert broken(check(site / "/")) == [site / "/gone"]


def test_links_in_a_style_attribute_count_as_style(site):
    site["/"] = '<a href="/a" style="background:url(/b)">'
    found = [broken(check(site / "/", types=tag)) for tag in ("a", "style")]
    assert found == [[site / "/a"], [site / "/b"]]


def test_a_bomb_stops_at_the_size_limit(site):
    site["/"] = links("/bomb#x")
    site["/bomb"] = reply(200, gzip.compress(bytes(10**6)) * 50, headers=[GZIP])
    report = crawl(site / "/", max_page_size="1M")
    assert problems(report) == {site / "/bomb": "unverified too-large"}
    assert "--max-page-size" in report.statistics()[3]


# == Files =========================================================================================


def test_a_directory_is_served_as_a_static_host_would():
    hrefs = "guide", "guide/#top-1", "empty/", "about", "Logo.png", "logo.png/", "/../logo.png?v"
    write({"site/index.html": links(*hrefs), "site/logo.png": "", "site/about.html": ""})
    write({"site/guide/index.html": "<p id=top-1>" + links("../no such#x"), "site/empty/x": ""})
    write({"site/.cache/x.html": links("no"), "site/node_modules/x.html": links("no")})
    want = ["site/Logo.png", "site/about", "site/empty/", "site/logo.png/", "site/no%20such"]
    assert broken(check("site")) == want
    assert broken(check("site/", pretty_urls=True)) == [url for url in want if url != "site/about"]
    assert [s.page for s in check("site").pages[want[-1]].sources] == ["site/guide/index.html"]


def test_awkward_file_names():
    write({"s/é %41 #.html": links("%C3%A9%20%2541%20%23.html#no", "a%2Fb"), "s/a/b": ""})
    report = check("s")
    assert broken(report) == ["s/a/b", "s/é%20%41%20%23.html#no"]
    assert report.problems[0].sources[0].page == "s/é %41 #.html"


@posix_only
def test_symlink_loops_dangling_links_and_pipes_end():
    write({"s/index.html": links("loop/index.html", "self", "pipe.html")})
    os.symlink(".", "s/loop")
    os.symlink("self", "s/self")
    os.mkfifo("s/pipe.html")
    assert broken(check("s")) == ["s/pipe.html", "s/self"]
    assert "unverified trap" in problems(crawl("s")).values()


def test_an_unreadable_file_is_reported_and_the_rest_go_on(monkeypatch):
    def guarded(path, *arguments, **options):
        if "secret" in str(path):
            raise PermissionError(13, "Permission denied")
        return open(path, *arguments, **options)

    write({"s/secret.html": "", "s/open.html": links("gone")})
    monkeypatch.setattr(linkcheck, "open", guarded, raising=False)
    assert {r.url: r.status for r in check("s").problems} == {"s/gone": 404, "s/secret.html": 403}


def test_the_root_of_a_single_file_is_unknown_until_given():
    write({"s/a/p.html": links("/x.html", "../x.html", "../../up.html"), "s/x.html": ""})
    report = check("s/a/p.html")
    assert broken(report) == ["up.html"] and "--root" in report.statistics()[3]
    assert broken(check("s/a/p.html", root="s")) == ["s/up.html"]


def test_links_to_the_published_site_stay_on_disk(other):
    hrefs = other / "/docs/new.html", other / "/docs", "/docs/no.html", "/outside"
    write({"s/index.html": links(*hrefs), "s/new.html": ""})
    assert broken(check("s", site_url=other / "/docs")) == [other / "/outside", "s/no.html"]
    assert [request.target for request in other.log] == ["/outside"]


def test_markdown_links_are_those_of_a_repository():
    text = "[a](/README.md#Top-Title) [b](../src) [c](../#top-title) [d](g.md#L3) [e](/no.md)"
    write({".git": "", "README.md": "# Top title", "docs/g.md": text, "src/x": ""})
    assert broken(check("docs")) == ["no.md"]


def test_exclusions_apply_to_the_files_of_a_directory():
    write({"s/index.html": links("drafts/a.html"), "s/drafts/a.html": links("gone")})
    assert check("s", ignore="s/drafts").is_ok and check("s", exclude="^s/drafts/").is_ok
    assert not check("s").is_ok


def test_prefixes_match_the_published_address_of_a_file():
    write({"s/index.html": links("/api/x")})
    assert check("s", ignore="/api").is_ok
    assert check("s", ignore="h.test/api", site_url="https://h.test").is_ok


def test_a_base_at_an_unknown_root_and_githubs_own_pages_are_skipped():
    write(
        {
            "a/b/p.html": '<base href="/">' + links("x"),
            "a/b/.git": "",
            "a/b/r.md": "[x](../../issues)",
        }
    )
    assert check("a/b/p.html", "a/b/r.md").summary["skipped"] == 2


def test_a_directory_has_one_result_and_our_own_report_is_not_checked():
    write({"s/a.md": "[x](d/)", "s/b.html": links("d/"), "s/d/x": ""})
    for _ in range(2):
        report = check("s", output="s/r.html")
        found = [(result.url, result.status) for result in report.results]
        assert found == [("s/a.md", 200), ("s/b.html", 200), ("s/d/", 404)]


def test_a_directory_with_nothing_to_check_is_an_error():
    write({"s/notes.txt": ""})
    with pytest.raises(UsageError, match="nothing to check"):
        check("s")


def test_one_oversized_file_is_one_unverified_result():
    write({"d/a.md": "[x](b.md#z)", "d/b.md": "x" * 5000})
    report = check("d", max_page_size="1k")
    assert (problems(report), report.exit_status) == ({"d/b.md": "unverified too-large"}, 0)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.html", links("%PUBLIC_URL%/a.ico", "<?= $x ?>", "${x}/a", "{% url 'a' %}", "gone")),
        ("a.md", "[a]({{site.url}}/a) [b](${a}/b) [c](gone)"),
        ("a.md", '[a]({{< relref "setup" >}}) [c](gone)'),
        ("a.css", '@import "tailwindcss"; @import "@scope/name"; a{b:url(gone)}'),
    ],
)
def test_placeholders_are_skipped_in_any_file(name, text):
    write({name: text})
    report = check(name)
    assert list(problems(report)) == ["gone"]
    assert {r.reason for r in report.results if r.verdict == "skipped"} == {"template"}


def test_an_import_from_a_package_that_the_project_depends_on_is_skipped():
    sheet = '@import "normalize/index.css"; @import "themes/dark.css";'
    write({"package.json": '{"dependencies": {"normalize": "^8.0.1"}}', "src/a.css": sheet})
    assert broken(check("src")) == ["src/themes/dark.css"]


IGNORE = "<!-- linkcheck: ignore -->"


@pytest.mark.parametrize(
    ("name", "text", "excused"),
    [
        ("a.md", f"[x](no) {IGNORE}\n[y](gone)", 1),
        ("a.md", f"{IGNORE}\n[x](no) [y](neither)\n[z](gone)", 2),
        (
            "a.md",
            '<a title="{{ t }}" data-linkcheck=ignore href=no>x</a> [y](gone) [z]({{ z }})',
            2,
        ),
        ("a.html", '<a title="see data-linkcheck=ignore" href=gone>', 0),
        ("a.md", f"- {IGNORE}\n  [x](no)\n- [y](gone)", 1),
        ("a.md", f"`{IGNORE}` [x](gone)", 0),
        ("a.md", f"```\n{IGNORE}\n```\n[x](gone)", 0),
        ("a.html", f"{IGNORE}\r\n{links('no', 'gone')}", 1),
        ("a.html", '<a data-linkcheck="ignore" href=no><a href=gone>', 1),
        ("a.html", "<a data-linkcheck=ignore href=gone><a href=gone>", 0),
        ("a.html", "<A HREF=no DATA-LINKCHECK=IGNORE><a href=gone>", 1),
        ("a.html", f"{IGNORE.upper()}\n{links('no', 'gone')}", 1),
        ("a.md", f"[x](no) {IGNORE.title()}\n[y](gone)", 1),
    ],
)
def test_a_mark_excuses_its_own_line_or_tag_and_no_other(name, text, excused):
    write({name: text})
    report = check(name)
    assert (broken(report), report.summary["skipped"]) == (["gone"], excused)


CELL = {"cell_type": "markdown", "source": ["```\r\n", "code\r\n", "```\r\n", "[x](gone)"]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.mdx", "1. ```sh\n   [no](no)\n   ```\n\n[x](gone)"),
        ("a.mdx", "- a\n    - ```sh\n      [no](no)\n      ```\n    - [x](gone)"),
        ("a.mdx", "You can also\nexport your data: [x](gone)"),
        ("a.mdx", "import A from 'a'\n \n[x](gone)"),
        ("a.mdx", "# T\nexport const x = '[no](no)'\n\n[x](gone)"),
        ("a.mdx", "<script setup>\nimport A from 'a'\n</script>\n\n[x](gone)"),
        ("a.mdx", "<h2>Title</h2>\n[x](gone)"),
        ("a.md", 'Use <template v-if="a">it</template>.\n\nSee <a href="gone">x</a>'),
        ("a.ipynb", json.dumps({"cells": [CELL]})),
    ],
)
def test_code_ends_where_a_reader_sees_it_end(name, text):
    write({name: text})
    assert broken(check(name)) == ["gone"]


def test_a_literal_block_is_what_is_indented_beyond_its_paragraph():
    text = (
        "- Run::\n\n    curl http://a.test/\n\n  See http://b.test/\n\nOr::\n\n\tget http://c.test/"
    )
    assert linkcheck.prose_links(text).values == ["http://b.test/"]
    assert linkcheck.prose_links("So::\n\n      first\n   http://a.test/\n").values == []


def test_a_folders_readme_may_have_any_letter_case():
    write({"a.md": "[x](b#here) [y](b#gone)", "b/Readme.md": "# Here"})
    assert broken(check("a.md")) == ["b/Readme.md#gone"]


def test_a_route_may_hold_an_at_sign():
    files = dict.fromkeys(("docusaurus.config.js", "static/img/a.png", "static/img/a@2x.png"), "")
    write({**files, "docs/a.md": "![](/img/a.png) ![](/img/a@2x.png) ![](@site/static/img/a.png)"})
    assert problems(check(".")) == {}


def test_a_dead_example_address_is_unverified_in_a_file_only(site, other, closed_port, monkeypatch):
    urls = ["http://api.example.com/v1", f"http://127.0.0.1:{closed_port}/"]
    monkeypatch.setenv("http_proxy", other / "")  # Which answers 404 for any host.
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    site["/"] = links(*urls)
    write({"a.html": links(*urls, "http://h.test/")})
    examples = dict.fromkeys(urls, "unverified example")
    assert problems(check("a.html")) == {**examples, "http://h.test/": "broken status"}
    assert broken(check(site / "/")) == sorted(urls)


def test_a_remote_page_cannot_reach_the_disk(site):
    write({"secret.html": links(site / "/leak"), "s/index.html": links(site / "/")})
    uri = Path("secret.html").resolve().as_uri()
    site["/"], site["/hop"] = links(uri, "/hop"), redirect(uri)
    report = crawl("s", site / "/", external="follow")
    assert (report.pages[site / "/hop"].reason, site.hits("/leak")) == ("scheme", 0)


def test_no_host_name_stands_for_the_disk():
    urls = [f"https://{name}.invalid/" for name in ("disk", "root", "site")]
    write({"s/index.html": links(*urls)})
    assert [r.url for r in check("s", external="ignore").results if not r.internal] == urls


# == Repositories and generators ===================================================================


def repository(files):
    if not shutil.which("git"):
        pytest.skip("needs git")
    write(files)
    for arguments in ["init", "-q"], ["add", "."]:
        subprocess.run(["git", *arguments], check=True)


def test_the_files_are_those_that_git_would_list_unless_a_build_is_named():
    repository({".gitignore": "env/\nsite/\n", ".github/a.md": "[x](1.md) [y](../env/a.md)"})
    write({"new.md": "[x](2.md)", "env/a.md": "[x](no.md)", "site/a.html": links("3.html")})
    assert broken(check(".")) == ["./.github/1.md", "./2.md"]
    assert broken(check("site")) == ["site/3.html"]


def test_a_link_to_a_file_that_git_ignores_is_not_ok():
    repository({".gitignore": "*.html\nvendor/\n", "a.md": "[x](vendor/v.md) [y](b.html)"})
    write({"vendor/v.md": "[x](no.md)", "b.html": ""})
    assert problems(check(".")) == dict.fromkeys(
        ["./b.html", "./vendor/v.md"], "unverified git-ignored"
    )


def test_a_link_to_a_folder_that_git_ignores_is_not_ok():
    repository({".gitignore": "build/\n", "a.md": "[x](build/)"})
    write({"build/x.o": ""})
    assert problems(check(".")) == {"./build/": "unverified git-ignored"}


def test_without_git_virtualenvs_are_passed_over():
    write({"d/a.md": "[x](1.md)", "d/env/pyvenv.cfg": "", "d/env/a.md": "[x](no.md)"})
    assert broken(check("d")) == ["d/1.md"]


@pytest.mark.parametrize(
    ("address", "verdict"),
    [
        ("../../../security/advisories/new", "skipped"),
        ("/../../compare/a...b", "skipped"),
        ("../../../blob/main/d/a.md", "skipped"),
        ("../../outside.md", "broken"),
        ("../../../nothing", "broken"),
        ("C:/docs/x.doc", "broken"),
        ("../d/../README.md", "ok"),
    ],
)
def test_links_that_leave_the_work_tree(address, verdict):
    write({"outside.md": "", "r/.git": "", "r/README.md": "", "r/d/a.md": f"[x]({address})"})
    assert [r.verdict for r in check("r/d/a.md").results if not r.start] == [verdict]


def test_mdx_is_read_past_its_statements_comments_and_components():
    text = "import A from 'http://no.test/'\n\n## There\n\n<Tabs>\n    [x](1.md)\n\n    ```\n"
    text += "    [x](no.md)\n    ```\n</Tabs>\n\n{/* [x](no.md) */}\n<a href={url}>x</a>"
    write({"a.mdx": text, "b.md": "[x](a.mdx#there) [y](a.mdx#absent)"})
    assert broken(check("a.mdx", "b.md")) == ["1.md", "a.mdx#absent"]


def test_a_notebooks_markdown_cells_are_read_and_placed_in_its_json():
    markdown = {"cell_type": "markdown", "source": ["# Go on\n", '"é" ![x](1.png) [y](#Go-on)']}
    text = json.dumps(
        {"cells": [{"cell_type": "code", "source": markdown["source"]}, markdown]}, indent=1
    )
    write({"d/a.ipynb": text, "d/b.ipynb": "{"})
    report = check("d")
    assert problems(report) == {"d/1.png": "broken status", "d/b.ipynb": "broken protocol"}
    (source,) = report.problems[0].sources
    assert text.split("\n")[source.line - 1][source.column - 1 :].startswith("![x]")
    assert '"markdown"' in "".join(text.split("\n")[: source.line])


def test_other_text_gives_its_web_addresses_and_is_counted(other):
    rst = f"See `it <{other / '/1'}>`_, ``{other / '/no'}``::\n\n  curl {other / '/no'}\n\nEnd."
    write({"d/a.rst": rst, "d/b.adoc": f"{other / '/2'}[it]", "NOTES": f"({other / '/3'})."})
    report = check("d", "NOTES")
    assert broken(report) == [other / f"/{n}" for n in (1, 2, 3)]
    assert "3 documents read for web addresses only" in report.statistics()[3]


@pytest.mark.parametrize(
    ("config", "content", "static"),
    [
        ("mkdocs.yml", "docs", "docs"),
        ("hugo.toml", "content", "static"),
        ("config.toml", "content", "static"),
        ("_config.yml", ".", "."),
        ("website/docusaurus.config.ts", "docs", "website/static"),
        ("docs/.vitepress/config.ts", "docs", "docs/public"),
        ("book.toml", "src", "src"),
        ("astro.config.mjs", "src/content/docs", "public"),
        ("docs/conf.py", "docs", "docs"),
    ],
)
def test_a_generators_routes_find_their_sources(config, content, static):
    sound = "b b/ b.html ../b/ /guide/b#custom /guide/ /logo.png b#server-fs-allow b#serverfsallow"
    sound += " /elsewhere/ /guide/renamed #a--b #a-b"
    faulty = "gone.md gone.png b#absent #ab /nowhere/ made.md c#included"
    page = "# A & B\n" + " ".join(f"[x]({address})" for address in f"{sound} {faulty}".split())
    files = {
        "guide/a.md": page + "\n[x]({{ site.url }}/a)",
        "guide/b.md": "## server.fs.allow\n## Title {#custom}",
        "guide/c.md": '---\nslug: renamed\n---\n--8<-- "other.md"',
        "guide/d.md": "---\npermalink: /elsewhere/\n---\n",
        "guide/index.md": "",
    }
    repository({config: "", f"{static}/logo.png": "", ".gitignore": "made.md"})
    write({f"{content}/{name}": text for name, text in files.items()})
    report = check(content)
    assert (
        sorted(problems(report).values())
        == ["broken anchor"] * 2 + ["broken status"] * 2 + ["unverified unbuilt"] * 3
    )
    assert [result.reason for result in report.results if result.verdict == "skipped"] == [
        "template"
    ]
    assert "only the built site can tell" in report.statistics()[3]


def test_the_bodies_of_admonitions_are_text_only_for_a_generator():
    text = '!!! note "Mind"\n\n    [x](1.md)\n\n'
    text += '=== "Tab"\n\n    ```\n    [x](no.md)\n    ```\n    [x](2.md)'
    write(
        {
            "mkdocs.yml": "docs_dir: pages",
            "pages/a.md": text,
            "README.md": text + "\n\n[x](pages/a)",
            ".git": "",
        }
    )
    assert broken(check(".")) == ["./pages/1.md", "./pages/2.md", "./pages/a"]


@pytest.mark.parametrize(
    ("files", "dead"),
    [
        ({"_config.yml": "", "themes/a.md": "[x](1.md)"}, ["./themes/1.md"]),
        (
            {"_config.yml": "", ".git": "", "README.md": "[x](../../actions) [y](LICENSE)"},
            ["./LICENSE"],
        ),
        (
            {"conf.py": "", "a.md": "```{note}\n[x](1.md)\n```\n[y](os.path) [z](2.txt)"},
            ["./1.md", "./2.txt"],
        ),
        (
            {"mkdocs.yml": "", "docs/a.md": "", "custom/p.html": links("1")},
            ["./custom/1"],
        ),
        (
            {"mkdocs.yml": "", "docs/a.md": "# Go :smile:\n`k`{ #key }\n\n:   [x](#go) [y](#key)"},
            [],
        ),
    ],
)
def test_a_generator_is_generous_only_where_it_must_be(files, dead):
    write(files)
    assert broken(check(".")) == dead


@pytest.mark.parametrize(
    ("config", "text", "dead"),
    [
        ("conf.py", "```{list-table}\n* - [x](1.md)\n```\n~~~{note}\n[x](2.md)\n~~~", "1.md 2.md"),
        (
            "conf.py",
            "```{figure} 1.png\n[x](2.md)\n```\n:::{image} 3.png \n:::",
            "1.png 2.md 3.png",
        ),
        ("conf.py", "{download}`it <1.pdf>` ``{download}`no.pdf` ``", "1.pdf"),
        ("conf.py", "% {download}`no.zip`\n\nA <!-- {download}`no.zip` -->", ""),
        ("../siteConfig.js", '<Link to={"/no/" + id}><img src={require("npm/no.png")} />', ""),
        ("conf.py", "````md\n```{image} no.png\n```\n````", ""),
        ("conf.py", "[x](#far-label) [y](far-label) [z](#gone)", "a.md#gone"),
        ("conf.py", ":::{note}\n[x](#gone)\n::: ", "a.md#gone"),
        (".vitepress/config.ts", "::: porada\n[x](#gone)\n:::", "a.md#gone"),
        ("../mkdocs.yml", '=== "A tab"\n``` { .sh #id }\n```\n[x](#a-tab) [y](#id)', ""),
        ("../mkdocs.yml", "## [`Enum`][enum.Enum]\n[x](#enum) [y](#gone)", "a.md#gone"),
        ("../siteConfig.js", '<Link to="b#gone">x</Link> `<Link to="no.md">`', "b.md#gone"),
        ("../siteConfig.js", "<img src={require('./1.png').default} />", "1.png"),
        ("../siteConfig.js", '```mdx-code-block\n<a href={"1.pdf"}>x</a>\n```', "1.pdf"),
        ("_sidebar.md", "[x](/b) [y](1.md)", "1.md"),
    ],
)
def test_the_links_and_anchors_of_a_generators_own_syntax(config, text, dead):
    write({f"docs/{config}": "", "docs/a.md": text, "docs/b.md": "(far-label)=\n# B"})
    found = {url.removeprefix("docs/"): why for url, why in problems(check("docs")).items()}
    assert " ".join(found) == dead and all(why.startswith("broken") for why in found.values())


@pytest.mark.parametrize(
    "text",
    [
        "::: package.module\n\n::: tip\n:::",
        "{{ body }}",
        "## <!-- hook -->",
        "```{include} b.md\n```",
    ],
)
def test_an_anchor_that_the_build_may_add_is_unverified(text):
    write({"mkdocs.yml": "", "docs/a.md": f"[x](#made)\n\n{text}"})
    assert problems(check("docs")) == {"docs/a.md#made": "unverified unbuilt"}


def test_a_route_may_lose_a_pages_capitals_and_numbers_but_gains_no_capitals():
    routes = "/guide/set-up", "/01-Guide/Set-Up/", "/GUIDE/set-up"
    write({"config.json": "", "content/01-Guide/Set-Up.md": ""})
    write({"content/a.md": " ".join(f"[x]({route})" for route in routes)})
    assert problems(check("content")) == {"/GUIDE/set-up": "unverified unbuilt"}


def test_a_template_is_read_generously_and_a_build_among_the_sources_strictly():
    layout = links("{{ url }}", "near", "#main")
    write(
        {"_config.yml": "", "_layouts/p.html": layout, "a.md": "", "_site/index.html": links("/a")}
    )
    assert set(problems(check("_layouts")).values()) == {"unverified unbuilt"}
    assert broken(check("_site")) == ["_site/a"]


def test_a_reference_link_is_placed_where_its_address_stands():
    write({"a.md": "[it][r], [r]\n\n[r]:  gone.md\n"})
    assert [source[1:3] for source in check("a.md").problems[0].sources] == [(3, 7)]


def test_a_redirects_file_and_a_redirect_stub_are_followed():
    rules = (
        "# a\r\n/moved /new/\r\n/blog/:y/* /posts/:splat 302\r\n/lost /no/\r\n/* /index.html 200"
    )
    hrefs = "/moved#s", "/blog/1/a.html", "/lost", "old.html#s", "old.html#no", "/app", "/no.png"
    write({"s/_redirects": rules, "s/new/index.html": "<p id=s>", "s/posts/a.html": ""})
    write(
        {"s/index.html": links(*hrefs), "s/old.html": '<meta http-equiv=refresh content="0;new/">'}
    )
    assert problems(check("s")) == {
        "s/app": "unverified soft-404",
        "s/lost": "unverified soft-404",
        "s/no.png": "broken status",
        "s/old.html#no": "broken anchor",
    }


@pytest.mark.parametrize(
    ("rule", "reason", "moved_to"),
    [
        ("/old /new.html 301", None, "s/new.html"),
        ("/old /new.html", None, None),
        ("/old /gone.html 301", "status", None),
        ("/old /.netlify/functions/old 200", "host-rule", None),
        ("/old /new.html 302 Country=de", "host-rule", None),
    ],
)
def test_a_redirects_rule_counts_for_no_more_than_it_says(rule, reason, moved_to):
    write({"s/_redirects": rule, "s/index.html": links("/old"), "s/new.html": ""})
    result = check("s").pages["s/old"]
    assert (result.reason, result.moved_to) == (reason, moved_to)


def test_a_page_that_refreshes_only_after_minutes_is_no_stub():
    write(
        {
            "a.html": '<meta http-equiv=refresh content="900;b.html">' + links("#x"),
            "b.html": "<p id=x>",
        }
    )
    assert broken(check("a.html")) == ["a.html#x"]


def test_a_site_built_for_a_sub_path():
    write({"s/index.html": links("/proj/a.html", "/proj/"), "s/a.html": ""})
    assert "with --site-url https://HOST/proj/" in check("s").pages["s/proj/a.html"].hint
    write({"s/a.html": links("/a.html", "/", "/other/")})
    (result,) = check("s", site_url="https://h.test/proj/", external="ignore").problems
    assert (result.url, result.hint) == ("https://h.test/a.html", "https://h.test/proj/a.html")


def test_links_to_the_published_site_are_checked_on_its_preview(site, other):
    site["/"], site["/new"] = links(other / "/new", other / "/gone"), "ok"
    assert (broken(check(site / "/", site_url=other / "/")), other.log) == ([site / "/gone"], [])


@pytest.mark.parametrize("target", [".", "docs", "./docs"])
@pytest.mark.parametrize("pattern", ["^docs/old/", "/docs/old/"])
def test_a_pattern_matches_a_path_however_its_target_was_typed(target, pattern):
    write({"docs/a.md": "[x](1.md)", "docs/old/a.md": "[x](2.md)"})
    assert len(check(target, exclude=[pattern, r"^\."]).problems) == 1


def test_a_run_on_some_files_leaves_the_rest_of_a_baseline():
    write({"d/a.md": "[x](1.md)", "d/b.md": "[x](2.md)"})
    check("d", write_baseline="known.txt")
    assert "no longer" not in " ".join(check("d/a.md", baseline="known.txt").statistics())
    check("d/a.md", write_baseline="known.txt")
    assert check("d", baseline="known.txt").is_ok


PAGES = "intro install usage limits faq tour api cli config deploy errors hooks".split()


def contents(address):
    """A link to each of the pages, by an address in which {} stands for its name."""
    return "".join(f"[x]({address.format(name)})\n" for name in PAGES)


def manual(folder, address):
    return {f"{folder}/{name}.md": "## Setup\n" + contents(address) for name in PAGES}


@pytest.mark.parametrize(
    ("folder", "address", "beside"),
    [
        ("guides", "/guides/{}", {}),
        ("guides", "/guides/{}", {"docs.json": '{"redirects": [{"destination": "/guides/faq"}]}'}),
        ("content/docs", "/docs/{}/", {"hugo.toml": ""}),
        ("notes", "{}.md", {".obsidian/app.json": "", "daily/today.md": contents("{}.md")}),
        (
            "docs",
            "/docs/{}",
            {"docusaurus.config.js": "", **manual("versioned_docs/version-1.0", "/docs/1.0/{}")},
        ),
        ("site/docs", "./{}.md", {"docusaurus.config.js": "", **manual("site/old", "./{}.md")}),
    ],
)
def test_a_renamed_page_is_broken(folder, address, beside):
    repository({**manual(folder, address), **beside})
    assert problems(check(".")) == {}
    os.rename(f"{folder}/faq.md", f"{folder}/questions.md")
    dead = broken(check("."))
    assert dead and all("faq" in url for url in dead)


@pytest.mark.parametrize(
    ("page", "folder"), [("meta/toc.md", "docs"), ("docs/README.md", "docs/g")]
)
def test_links_that_a_move_broke_do_not_make_a_plain_repository_a_site(page, folder):
    repository(
        {"README.md": "", page: contents("{}.md"), **{f"{folder}/{name}.md": "" for name in PAGES}}
    )
    assert len(broken(check("."))) == len(PAGES)


@pytest.mark.parametrize(
    ("files", "verdict"),
    [
        ({}, "broken status"),
        ({"docs.json": '{"redirects": [{"source": "/docs/old"}]}'}, "unverified unbuilt"),
        ({"docs.json": '{\n "redirects": [\n  "/docs/old"\n ]\n}'}, "unverified unbuilt"),
        ({"docs.json": '{\n "redirects": [\n  1\n ],\n "menu": "docs/old"\n}'}, "broken status"),
        ({"docs/new.md": "---\naliases:\n- /docs/old\n---\n"}, None),
    ],
)
def test_a_lost_route_is_broken_unless_the_tree_redirects_it(files, verdict):
    repository({"docs.json": "", **manual("docs", "/docs/{}"), "a.md": "[x](/docs/old)", **files})
    assert problems(check(".")).get("/docs/old") == verdict


@pytest.mark.parametrize(
    ("siblings", "verdict"), [(PAGES, "broken status"), (PAGES[:1], "unverified unbuilt")]
)
def test_an_old_versions_copy_does_not_hide_a_lost_route(siblings, verdict):
    page = " ".join(f"[x](/guide/{name})" for name in [*siblings, "old"])
    pages = {f"docs/guide/{name}.md": "" for name in siblings}
    repository({"docs/docs.json": "", "docs/a.md": page, "docs/v2/guide/old.md": "", **pages})
    assert problems(check(".")) == {"/guide/old": verdict}
    os.rename("docs/a.md", "docs/v2/a.md")
    assert broken(check(".")) == []


def test_a_link_into_another_branch_is_skipped_if_git_knows_the_branch():
    repository({"README.md": "![a](../assets/a.gif) [b](../elsewhere/b.md)"})
    commit = "-c user.name=t -c user.email=t@h.test commit -qm first"
    for arguments in commit, "update-ref refs/remotes/origin/assets HEAD":
        subprocess.run(["git", *arguments.split()], check=True)
    assert broken(check(".")) == ["../elsewhere/b.md"]


def test_a_translation_falls_back_on_the_original_and_its_own_pages_come_first():
    page = contents("{}.md#setup")
    repository({"mkdocs.yml": "", **manual("docs/en", "{}.md"), "docs/tr/index.md": page})
    assert broken(check(".")) == []
    write({"docs/tr/faq.md": "## Kurulum"})
    assert broken(check(".")) == ["./docs/tr/faq.md#setup"]


def test_a_vault_finds_its_notes_by_name_and_gets_no_patch():
    page = contents("{}") + contents("{}.md#Setup")
    repository({".obsidian/app.json": "", **manual("notes", "{}"), "daily/today.md": page})
    assert (problems(check(".")), rendered(".", format="patch")) == ({}, "")


@pytest.mark.parametrize(
    ("heading", "slug", "verdict"),
    [
        ("What's new?", "what-s-new", None),
        ("C++ & C#", "c-c", None),
        ("Q & A", "q-and-a", None),
        ("1. Intro", "_1-intro", None),
        ("1. Intro", "intro", None),
        ("Ünï", "uni", None),
        ("Größe ändern", "groesse-aendern", "unverified unbuilt"),
        ("Привет мир", "privet-mir", "unverified unbuilt"),
        ("What's new?", "whats-old", "broken anchor"),
    ],
)
def test_an_anchor_is_broken_only_if_no_slug_style_makes_it(heading, slug, verdict):
    write({"mkdocs.yml": "", "docs/a.md": f"## {heading}\n[x](#{slug})"})
    assert problems(check("docs")).get(f"docs/a.md#{slug}") == verdict


def committed(files):
    repository(files)
    author = "-c", "user.name=Ann", "-c", "user.email=ann@h.test"
    subprocess.run(["git", *author, "commit", "-qm", "Begin"], check=True)


def test_since_checks_every_local_link_and_only_the_new_web_links(other):
    old = f"[x](b.md) <{other / '/old'}>\n"
    committed({"a.md": old, "b.md": ""})
    assert check(".", since="HEAD").is_ok and other.log == []
    os.remove("b.md")
    write({"a.md": f"<{other / '/added'}>\n{old}", "new.md": f"<{other / '/untracked'}>"})
    report = check(".", since="HEAD")
    assert broken(report) == ["./b.md", other / "/added", other / "/untracked"]
    assert (report.pages[other / "/old"].reason, other.hits("/old")) == ("unchanged", 0)
    with pytest.raises(UsageError, match="--since"):
        check(".", since="no-such-commit")


@pytest.mark.parametrize(
    ("name", "page"),
    [
        ("a b.md", "[x]({})\r\n"),
        ("é.md", "a\fb\u2028c\n[x]({})\n"),
        pytest.param('q"x.md', "[x]({})", marks=posix_only),
        ("a.md", "a\rb\r[x]({})\n"),
        ("a.md", "++ b\n[x]({})"),
        ("binary.html", "\n<a href={}>"),
        ("a.md", "[x][r]\n\n[r]: {}\n"),
        ("a.md", "[long\ntext]({})\n"),
        ("a.html", '<a\n class=x\n href="{}">x</a>'),
        ("a.ipynb", '{{"cells": [{{"cell_type": "markdown", "source": [\n"a\\n",\n"<{}>"\n]}}]}}'),
    ],
)
def test_since_sees_a_changed_address_wherever_it_stands(other, name, page):
    committed({name: page.format(other / "/old"), ".gitattributes": "binary.html binary"})
    write({name: page.format(other / "/new")})
    assert broken(check(".", since="HEAD")) == [other / "/new"]


@pytest.mark.parametrize("target", ["moved.md", "public", pytest.param("alias", marks=posix_only)])
def test_since_sees_a_new_link_in_a_moved_ignored_or_symlinked_file(other, target):
    committed({".gitignore": "public\n", "a.md": "x\n", "real/a.md": "x\n"})
    subprocess.run(["git", "mv", "a.md", "moved.md"], check=True)
    if target == "alias":
        os.symlink("real", "alias")
    write(dict.fromkeys(["moved.md", "public/a.html", "real/a.md"], "x\n" + links(other / "/new")))
    assert broken(check(target, since="HEAD")) == [other / "/new"]


def test_what_since_passes_over_is_not_fixed_and_stays_in_the_baseline(other):
    committed({"a.md": f"<{other / '/gone'}>"})
    options = {"state": "s.db", "write_baseline": "known.txt"}
    check(".", **options)
    assert check(".", since="HEAD", **options).fixed == []
    assert other / "/gone" in Path("known.txt").read_text()


# == Writing and the mirror ========================================================================


def test_a_failed_write_leaves_the_old_file_and_nothing_else(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    write({"r.txt": "old"})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space"):
        linkcheck.write_whole("r.txt", b"new")
    assert (os.listdir(), Path("r.txt").read_text()) == (["r.txt"], "old")


def test_mirror_names_are_portable_and_never_collide():
    pieces = [*"aA/./.?:*|~ é", "%2F", "%2e", "%41", "%00", "%ff"]
    pieces += [".html", "index", "con", "n" * 99]
    pick, files, directories = random.Random(4), {}, set()
    for _ in range(5000):
        url = linkcheck.resolve("http://h.test/" + jumble(pick, pieces, 7))
        names = linkcheck.mirror_path(url)
        for name in names:
            assert not re.search(r'(?i)[\0-\x1f<>:"/\\|?*]|[. ]$|^con(\.|$)|^$', name)
            assert len(name.encode()) < 200
        assert files.setdefault("/".join(names).casefold(), url) == url
        directories.update("/".join(names[:n]).casefold() for n in range(len(names)))
    assert directories.isdisjoint(files)


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("https://h.test/", "h.test/index.html"),
        ("http://h.test:81/v1.2/caf%C3%A9%20x.tar.gz", "h.test_81/v1.2/café x.tar.gz"),
        ("http://h.test/About?x", "h.test/About~db176ee33585"),
        ("http://h.test/d/index.html", "h.test/d/index~a605e5cf576e.html"),
    ],
)
def test_mirror_names_never_change(url, path):
    assert "/".join(linkcheck.mirror_path(url)) == path


def mirrored(site):
    folder = Path("m", site.host.replace(":", "_"))
    return {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}


def test_a_mirror_has_a_file_that_was_first_read_for_another_purpose(site):
    site["/"] = links("/sitemap.xml")
    site["/sitemap.xml"] = reply(200, sitemap("urlset", site / "/"), "text/xml")
    check(site / "/", mirror="m", sitemap=True)
    assert set(mirrored(site)) == {"index.html", "sitemap.xml"}


@pytest.mark.parametrize("order", [("/old", "/a.html"), ("/a.html", "/old")])
def test_a_mirror_has_a_page_that_differs_with_a_cookie(site, order):
    site["/"], site["/old"] = links(*order), redirect("/a.html", headers=["Set-Cookie: seen=1"])
    site["/a.html"] = lambda request: "Page" if "cookie" in request.headers else "Page and banner"
    check(site / "/", mirror="m", per_host=1)
    assert set(mirrored(site)) == {"index.html", "a.html"}


def test_a_mirror_holds_the_bytes_of_internal_files_within_its_prefix(site, other):
    blob = random.Random(5).getrandbits(8 * 300_000).to_bytes(300_000, "big")
    page = links("big.bin", "/outside.html", other / "/x.html", "gone.html") + "\r\n"
    site["/d/"], site["/d/big.bin"] = page, reply(200, blob, "application/octet-stream")
    site["/outside.html"] = other["/x.html"] = "ok"
    check(site / "/d/", mirror="m", within=site / "/d/", max_page_size="100k")
    saved = {name: path.read_bytes() for name, path in mirrored(site).items()}
    assert saved == {"d/index.html": page.encode(), "d/big.bin": blob} and not mirrored(other)


def test_a_later_run_replaces_only_with_whole_and_changed_files(site):
    site["/"] = links("same.html", "new.html", "cut.html", "lost.html", "down.html")
    site.fallback = site["/lost.html"] = tagged("old")
    check(site / "/", mirror="m")
    files = mirrored(site)
    os.utime(files["same.html"], (1, 1))
    files["lost.html"].unlink()
    site["/same.html"], site["/new.html"] = "old", "new"
    site["/cut.html"], site["/down.html"] = [reply(200, "newer")[:-1]], reply(500)
    check(site / "/", mirror="m")
    assert {n for n, p in files.items() if p.read_text() != "old"} == {"index.html", "new.html"}
    assert files["same.html"].stat().st_mtime == 1


def test_an_archive_is_saved_as_it_is_and_an_empty_answer_replaces_nothing(site):
    archive = gzip.compress(bytes(9999))
    site["/a.tar.gz"] = in_turn(reply(200, archive, "application/gzip", [GZIP]), reply(204))
    for exit_status in 0, 2:
        assert check(site / "/a.tar.gz", mirror="m", max_page_size=9).exit_status == exit_status
        assert mirrored(site)["a.tar.gz"].read_bytes() == archive


@pytest.mark.parametrize("with_folder", [False, True])
def test_a_mirror_keeps_the_name_index_html_unless_the_folder_needs_it(site, with_folder):
    site["/"] = links("/d/index.html", *["/d/"] * with_folder)
    site["/d/index.html"], site["/d/"] = tagged("by name"), tagged("folder")
    for _ in range(2):
        check(site / "/", mirror="m")
        saved = {name: p.read_text() for name, p in mirrored(site).items() if name != "index.html"}
        assert saved.pop("d/index.html") == ("folder" if with_folder else "by name")
        assert list(saved.values()) == ["by name"] * with_folder


def test_a_mirror_that_cannot_be_written_is_no_broken_link(site):
    site["/"] = "ok"
    write({f"m/{site.host.replace(':', '_')}": "a file in the way"})
    with pytest.raises(UsageError, match="cannot write to the mirror"):
        check(site / "/", mirror="m")


@pytest.mark.parametrize(
    ("markup", "left"),
    [
        (b"<p ONCLICK='x()' class=a>\xe9&eacute;</p>\r\n", b"<p class=a>\xe9&eacute;</p>\r\n"),
        (b'<a href=" Java&#9;Script:x()">l</a><br />', b"<a>l</a><br />"),
        (b"<script>'<p>'</script><object data=a><embed src=b>fallback</object>", b"fallback"),
        (
            b'<img src=a onerror="x()"/><meta content="JavaScript: a book">',
            b'<img src=a /><meta content="JavaScript: a book">',
        ),
        (
            b"<svg><title><script>x()</script></title></svg><script />x()</script>",
            b"<svg><title></title></svg>",
        ),
        (b"<<script></script>script>x()", b"&lt;script>x()"),
        (b"<!-- <script> --><a href=a/>1 < 2", b"<!-- <script> --><a href=a/>1 < 2"),
    ],
)
def test_clean_strips_active_content_and_keeps_every_other_byte(markup, left):
    assert linkcheck.cleaned(markup, "text/html") == left


def test_a_clean_mirror_is_checked_with_its_scripts_and_saved_without(site):
    site["/"] = "<p onclick=x()>Hello<script src=/gone.js></script>"
    assert broken(check(site / "/", mirror="m", clean=True)) == [site / "/gone.js"]
    assert mirrored(site)["index.html"].read_text() == "<p>Hello"


def test_a_converted_mirror_browses_from_disk_and_stays_incremental(site, other):
    head = '<link rel=stylesheet integrity=x href="/S.php?v=1"><img srcset="/i/Logo.png 2x">'
    site["/"] = tagged(head + links("/about", "D/#part", "/old", "/late", other / "/", "#top"))
    about = ('<base href="/D/">é' + links("/", "#part")).encode("cp1252")
    site["/about"] = tagged(about, "text/html; charset=latin1")
    site["/D/"], site["/old"] = tagged("<p id=part>" + links("../about")), redirect("/about")
    site["/S.php?v=1"] = tagged("p{b:url(i/Logo.png)}", "text/css")
    site["/i/Logo.png"] = tagged("png", "image/png")
    check(site / "/", mirror="m")  # A mirror of the plain kind may be turned into one of these.

    def live_links():
        check(site / "/", mirror="m", convert_links=True, external="ignore")
        copy = crawl(mirrored(site)["index.html"], external="ignore")
        assert copy.is_ok and sum(r.url.endswith((".html", ".css")) for r in copy.results) >= 4
        return {result.url for result in copy.results if not result.internal}

    assert live_links() == {site / "/late", other / "/"}
    site["/late"] = "now here"
    site.log.clear()
    assert live_links() == {other / "/"}
    assert {r.target for r in site.log if "if-none-match" not in r.headers} == {"/late", "/old"}
    before = mirrored(site)["index.html"].read_bytes()
    check(site / "/", mirror="m", convert_links=True, max_urls=1)
    assert mirrored(site)["index.html"].read_bytes() == before
    texts = [
        p.read_text("utf-8-sig") for name, p in mirrored(site).items() if name.endswith(".html")
    ]
    assert "é" in "".join(texts) and "integrity" not in "".join(texts)


# == Access ========================================================================================


def test_secrets_stay_with_the_named_origin(site, other):
    site["/"], site["/hop"] = links(other / "/direct", "/hop"), redirect(other / "/hopped")
    check(
        f"http://ann:s3cret@{site.host}/",
        header=["X-Token: t", "Accept-Language: de", "Accept: a/b", "Accept: c/d"],
    )
    assert {(r.headers["authorization"], r.headers["x-token"]) for r in site.log} == {(BASIC, "t")}
    assert [r.headers["accept-language"] for r in other.log] == ["de", "de"]
    assert {r.headers["accept"] for r in site.log + other.log} == {"a/b, c/d"}
    assert not any({"authorization", "x-token"} & set(r.headers) for r in other.log)


def test_a_start_url_that_moves_takes_no_secret_along(site, other, monkeypatch):
    monkeypatch.setenv("LINKCHECK_PASSWORD", "s3cret")
    site["/"], other["/"] = redirect(other / "/"), links("/gone")
    assert broken(crawl(site / "/", username="ann")) == [other / "/gone"]
    assert site.log[0].headers["authorization"] == BASIC
    assert not any("authorization" in request.headers for request in other.log)


@pytest.mark.parametrize(
    ("target", "origin", "sent"),
    [
        ("http://a.test", "https://a.test", {"X-All"}),
        ("https://a.test", "http://a.test", set()),
        ("https://a.test", "https://a.test:8443", set()),
        ("https://a.test", "https://sub.a.test", set()),
        ("https://a.test", "https://accepted.test", {"X-All"}),
        ("https://a.test", "http://accepted.test", set()),
        ("https://a.test", "https://section.test", {"X-One", "Authorization"}),
        ("http://a.test", "http://section.test", set()),
        ("https://a.test", "https://netrc.test", set()),
        ("https://netrc.test", "https://netrc.test", {"X-All", "Authorization"}),
    ],
)
def test_which_origins_get_secrets(target, origin, sent):
    write({"c.ini": "[host section.test]\nheader = X-One: 1\nusername = ann"})
    write({".netrc": '\ufeffmachine netrc.test login ann password "a b"\r\ndefault login x'})
    given = {"config": "c.ini", "header": "X-All: 1", "accepted_hosts": "accepted.test"}
    access = linkcheck.Access(linkcheck.load_options(given), linkcheck.Targets([target]))
    assert set(access.headers_for(origin)) & {"X-All", "X-One", "Authorization"} == sent


def test_a_cookie_file_is_sent_by_host_path_and_age(site):
    rows = ["#HttpOnly_127.0.0.1 FALSE / FALSE 0 sid 42", "127.0.0.1 FALSE /a FALSE 0 deep 1"]
    rows += ["127.0.0.1 FALSE / FALSE 9 old 1", ".other.test TRUE / FALSE 0 far 1"]
    write({"c.txt": "\ufeff# A comment\r\n\r\n" + "\r\n".join(rows).replace(" ", "\t")})
    site["/"] = links("/a/b", "/ab")
    check(site / "/", cookies="c.txt")
    sent = {request.target: request.headers["cookie"] for request in site.log}
    assert sent == {"/": "sid=42", "/a/b": "deep=1; sid=42", "/ab": "sid=42"}


@pytest.mark.parametrize(
    ("url", "sent"),
    [("https://h.test/", "a=1"), ("http://h.test/", ""), ("http://localhost/", "b=2")],
)
def test_a_secure_cookie_goes_over_https_or_to_this_machine(url, sent):
    write({"wget.txt": "h.test:8443 FALSE / TRUE 0 a 1\nlocalhost FALSE / TRUE 0 b 2"})
    assert linkcheck.CookieJar(linkcheck.read_cookies("wget.txt")).header_for(url) == sent


def test_cookies_live_only_within_their_redirect_chain(site):
    bounce = redirect("/bounce", 302, ["Set-Cookie: seen=1; Path=/"])
    site["/"], site["/next"], site["/loop"] = links("/bounce", "/loop"), "ok", redirect("/loop")
    site["/bounce"] = lambda request: links("/next") if "cookie" in request.headers else bounce
    assert problems(crawl(site / "/")) == {site / "/loop": "broken redirect-loop"}
    assert [r.target for r in site.log if "cookie" in r.headers] == ["/bounce"]
    assert site.hits("/next") == 1


def test_a_start_page_keeps_its_cookies_for_its_own_anchors(site):
    site["/"] = redirect("/home", 302, ["Set-Cookie: in=1"])
    site["/home"] = lambda request: links("#no") if "cookie" in request.headers else reply(403)
    assert broken(check(site / "/")) == [site / "/home#no"]


def test_the_command_line_beats_a_host_section(site):
    write({"c.ini": f"[host {site.host}]\nusername = old\nheader = X-A: old\n  X-B: kept"})
    check(site / "/", config="c.ini", username="ann:s3cret", header=["X-A: 1", "X-A: 2"])
    sent = [site.log[0].headers[name] for name in ("authorization", "x-a", "x-b")]
    assert sent == [BASIC, "1, 2", "kept"]


def test_netrc_comments_are_passed_over(site):
    write({".netrc": b"# caf\xe9\nmachine 127.0.0.1 login ann password s3cret # old password x"})
    check(site / "/")
    assert site.log[0].headers["authorization"] == BASIC


def test_netrc_gives_the_named_users_password_and_netrc_names_the_only_file(site, monkeypatch):
    logins = "login x password y", "login ann password s3cret"
    write({".netrc": "".join(f"machine 127.0.0.1 {login}\n" for login in logins)})
    check(site / "/", username="ann")
    monkeypatch.setenv("NETRC", os.devnull)
    check(site / "/")
    assert [request.headers.get("authorization") for request in site.log] == [BASIC, None]


@pytest.mark.parametrize("cipher", ["AES256-GCM-SHA384", "ECDHE-RSA-AES128-SHA"])
def test_an_old_tls_server_that_browsers_open_is_alive(secure, certificate, cipher):
    secure.tls.maximum_version = ssl.TLSVersion.TLSv1_2
    secure.tls.set_ciphers(cipher)
    secure["/"] = "ok"
    assert check(secure / "/", ca_file=certificate).is_ok


def test_a_python_without_root_certificates_says_so(monkeypatch):
    error = ssl.SSLCertVerificationError()
    error.verify_code, error.verify_message = 20, "unable to get local issuer certificate"
    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", lambda _: None)
    monkeypatch.setenv("SSL_CERT_DIR", "none")
    monkeypatch.setattr(
        linkcheck, "has_root_certificates", linkcheck.has_root_certificates.__wrapped__
    )
    assert "no root certificates" in linkcheck.failure(error).response.detail


def test_a_client_certificate_may_be_asked_for_after_the_handshake(certificate):
    assert linkcheck.tls_context(None, certificate, insecure=True).post_handshake_auth


def test_certificates_are_verified(secure, certificate):
    secure["/"] = links("/gone")
    assert problems(check(secure / "/")) == {secure / "/": "broken tls"}
    assert broken(check(secure / "/", ca_file=certificate)) == [secure / "/gone"]
    assert broken(check(secure / "/", insecure=True)) == [secure / "/gone"]


def test_a_client_certificate_is_shown_to_named_origins_only(secure, site, certificate):
    secure.tls.verify_mode = ssl.CERT_REQUIRED
    secure.tls.load_verify_locations(certificate)
    secure["/"], site["/"] = "ok", links(secure / "/")
    assert check(secure / "/", ca_file=certificate, client_cert=certificate).is_ok
    assert not check(site / "/", ca_file=certificate, client_cert=certificate).is_ok


def test_proxies_get_their_login_and_origins_do_not(site, other, secure, certificate, monkeypatch):
    site["/"] = links(
        "http://far.test/ok", f"https://127.0.0.1:{secure.port}/ok", "https://no.test"
    )
    other["http://far.test/ok"], other[secure.host], secure["/ok"] = "ok", secure, "ok"
    for name in "http_proxy", "https_proxy":
        monkeypatch.setenv(name, f"http://ann:s3cret@{other.host}")
    monkeypatch.setenv("no_proxy", f"x.test, {site.host}")
    assert problems(check(site / "/", ca_file=certificate)) == {
        "https://no.test/": "broken connect"
    }
    assert [request.headers["proxy-authorization"] for request in other.log] == [BASIC] * 3
    assert not any("proxy-authorization" in request.headers for request in site.log + secure.log)


@pytest.mark.parametrize(
    ("entry", "exempt"), [("*", "a b c"), (".a.test", "a"), ("b.test:80", "b"), ("10.0.0.0/8", "c")]
)
def test_no_proxy_works_as_in_curl(entry, exempt):
    urls = {"a": "https://x.a.test/", "b": "http://b.test/", "c": "http://10.1.2.3/"}
    assert " ".join(name for name, url in urls.items() if linkcheck.exempts(entry, url)) == exempt


# == Connections and fetching ======================================================================


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        (b"HTTP/1.1 103 X\r\nLink: <a>\r\n\r\n" * 3 + reply(404), "broken status"),
        (reply(headers=[f"X-{n}: {'v' * 999}" for n in range(200)]), None),
        (reply(302, headers=["no colon here", "Location: /gone"]), "broken status"),
        ([b"HTTP/1.0 200 X\nContent-Type: text/html\n\nuntil the end"], None),
        (b"HTTP/1.1 204 X\r\n\r\n", None),
        (reply(304), None),
        ([reply(200, "<p>" * 99)[:-9]], "broken protocol"),
        ([b"HTTP/1.1 200 X\r\nTransfer-Encoding: chunked\r\n\r\n-1\r\n<p>"], "broken protocol"),
        (reply(200, gzip.compress(b"<p>")[:-6], headers=[GZIP]), "broken protocol"),
        (reply(200, "<p>plain", headers=["Content-Encoding: br"]), "unverified encoding"),
        (reply(302, headers=["Location:", " /gone"]), "broken status"),
        (reply(302), "broken protocol"),
        (reply(200, "ok", headers=["Content-Length: 2, 2"]), None),
        (reply(200, "ok", headers=["Content-Length: 20"]), "broken protocol"),
        ([b"HTTP/1.1 200 X\r\n" + b"X: y\r\n" * 200_000], "broken protocol"),
        ([b"SSH-2.0\r\n"], "broken protocol"),
        ([], "broken connect"),
        (redirect("http://[bad"), "broken bad-url"),
        (redirect("mailto:a@b.test"), None),
    ],
    ids=range(19),
)  # fmt: skip
def test_odd_answers(site, answer, verdict):
    site["/"], site["/odd"] = links("/odd"), answer
    assert problems(crawl(site / "/")).get(site / "/odd") == verdict


@pytest.mark.parametrize(
    ("raw", "target"), [("/a b/à".encode(), "/a%20b/%C3%A0"), (b"/\xe9", "/%E9")]
)
def test_a_location_is_followed_byte_for_byte(site, raw, target):
    site["/"], site[target] = redirect("@").replace(b"@", raw), "ok"
    assert check(site / "/").results[0].redirects == [(301, site / target)]


@pytest.mark.parametrize("head", [b"HTTP/1.1 200 X\r\nX: ", b"HTTP/1.1 200 X\r\n\r\n<p>"])
def test_the_timeout_bounds_a_drip(site, head):
    def drip(request):
        yield head
        while not site.ended.wait(0.01):
            yield b"x"

    site["/"] = drip
    assert problems(check(site / "/", timeout=0.2, retries=0)) == {site / "/": "broken timeout"}


def test_names_are_looked_up_once_and_under_the_deadline(site, monkeypatch):
    asked, real = [], socket.getaddrinfo

    def look_up(name, *arguments, **options):
        asked.append(name)
        if name == b"stuck.test":
            site.ended.wait(PATIENCE)
        if name.endswith(b".test"):
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return real(name, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    write({"a.html": links("http://no.test/1", "http://no.test/2", "http://stuck.test/")})
    reasons = [result.reason for result in check("a.html", timeout=1, retries=0).problems]
    assert (reasons, asked.count(b"no.test")) == (["dns", "dns", "timeout"], 1)


def test_a_second_address_is_tried_and_then_preferred(site, monkeypatch):
    found = [(socket.AF_INET, 0, 0, "", (ip, 0)) for ip in ("127.0.0.1", "127.0.0.1")]
    found[0] = (socket.AF_INET6, 0, 0, "", ("::1", 0, 0, 0))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    dialer, deadline = linkcheck.Dialer(), linkcheck.deadline_in(PATIENCE)
    assert dialer.dial("h.test", site.port, deadline).raw.getpeername() == site.server_address
    assert dialer.addresses("h.test", deadline)[0][0] == socket.AF_INET
    dialer.close()


def test_connections_are_reused_and_stale_ones_replaced(site):
    site["/"], site.fallback = links(*range(30), "/closes", "/gone"), links("/")
    site["/closes"], site["/gone"] = [reply()], reply(404, "a body to drain")
    assert broken(crawl(site / "/", per_host=1, retries=0)) == [site / "/gone"]
    assert len({request.connection for request in site.log}) == 2


def test_an_idle_connection_does_not_starve_a_server_with_one_thread(site):
    turn, handle = threading.Lock(), site.finish_request

    def one_at_a_time(*arguments):
        with turn:
            handle(*arguments)

    site.finish_request, site["/"], site.fallback = one_at_a_time, links(1, 2), "ok"
    assert check(site / "/", retries=0).is_ok


def test_a_body_that_is_not_needed_is_not_waited_for(site):
    def huge(request):
        yield b"HTTP/1.1 200 X\r\nContent-Type: video/mp4\r\nContent-Length: 9000000000\r\n\r\n"
        site.ended.wait(PATIENCE)

    site["/"], site["/film"] = links("/film"), huge
    assert crawl(site / "/", timeout=5, retries=0).is_ok


@pytest.mark.parametrize(
    ("to_a_range", "status", "ranges"),
    [
        (reply(206, "x", "image/png", ["Content-Range: bytes 0-0/9"]), 200, ["bytes=0-0"]),
        (reply(200, "the whole", "image/png"), 200, ["bytes=0-0"]),
        (reply(404), 404, ["bytes=0-0"]),
        (reply(416), 200, ["bytes=0-0", None]),
        (reply(400), 200, ["bytes=0-0", None]),
    ],
    ids=["206", "ignored", "404", "416", "400"],
)
def test_one_byte_of_a_picture_is_asked_for(site, to_a_range, status, ranges):
    site["/"], whole = "<img src=/a.png>", reply(200, "", "image/png")
    site["/a.png"] = lambda request: to_a_range if "range" in request.headers else whole
    assert check(site / "/").pages[site / "/a.png"].status == status
    assert [r.headers.get("range") for r in site.log if r.target == "/a.png"] == ranges


@pytest.mark.parametrize(("method", "status"), [("get", 206), ("get", 200), ("head", 200)])
def test_a_page_with_the_name_of_a_picture_is_still_read(site, method, status):
    page = links("/gone")
    part = reply(206, page[0]) if status == 206 else page
    site["/"] = links("/File:a.png")
    site["/File:a.png"] = lambda request: part if "range" in request.headers else page
    assert broken(crawl(site / "/", method=method)) == [site / "/gone"]


def test_a_crawl_by_head_gets_only_what_it_must_read(site, other):
    site["/"], site["/page"] = links("/page", "/a.png", other / "/far"), links("/gone")
    site["/a.png"], other["/far"] = reply(200, "png", "image/png"), "ok"
    assert broken(crawl(site / "/", method="head")) == [site / "/gone"]
    assert sorted(r.target for r in site.log + other.log if r.method == "HEAD") == [
        "/a.png",
        "/far",
    ]
    assert site.hits("/a.png") == other.hits("/far") == 1


def test_only_a_get_may_condemn(site, other):
    site["/"], other["/fine"] = links(other / "/fine", other / "/odd", other / "/gone"), "ok"
    other["/odd"] = lambda request: reply(405 if request.method == "HEAD" else 200)
    assert broken(check(site / "/", method="head")) == [other / "/gone"]
    assert sorted(r.target for r in other.log if r.method == "GET") == ["/gone", "/odd"]


def test_a_host_that_ignores_head_is_not_down(site, other, monkeypatch):
    monkeypatch.setattr(linkcheck, "MOST_SILENCES", 3)
    site["/"] = links(*(other / f"/{n}" for n in range(8)))
    other.fallback = lambda request: (
        "ok" if request.method == "GET" else other.ended.wait() and "late"
    )
    assert problems(check(site / "/", method="head", timeout=0.5, retries=9)) == {}


def test_our_own_bug_is_raised_and_never_a_verdict(site, monkeypatch):
    site["/"] = links("/x")
    monkeypatch.setattr(linkcheck, "charset_of", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        check(site / "/")


def test_a_failure_to_serve_one_byte_is_confirmed_by_a_whole_request(site):
    site["/"] = links("/a.pdf")
    site["/a.pdf"] = lambda r: reply(500 if "range" in r.headers else 200, "PDF", "application/pdf")
    assert problems(check(site / "/")) == {}


@pytest.mark.parametrize(("hosts", "reason"), [("a", "refused"), ("abc", "offline")])
def test_a_proxy_that_forbids_a_host_condemns_no_link(other, monkeypatch, hosts, reason):
    monkeypatch.setenv("https_proxy", other / "")
    other.fallback, urls = reply(403), [f"https://{host}.test/" for host in hosts]
    write({"a.html": links(*urls)})
    assert problems(check("a.html")) == dict.fromkeys(urls, f"unverified {reason}")


# == Logins ========================================================================================


def is_member(request):
    return "sid=good" in request.headers.get("cookie", "")


def cookie_file(value="good"):
    write({f"{value}.txt": f"127.0.0.1\tFALSE\t/\tFALSE\t0\tsid\t{value}"})
    return f"{value}.txt"


@pytest.mark.parametrize(
    ("for_strangers", "sign"),
    [
        (links("/staff"), "links ask for a login"),
        (reply(401), "links ask for a login"),
        (links("/w?title=Special:UserLogin"), "offer to sign in"),
        (
            "<form><input type=password name=Holder$news_current-password></form>",
            "offer to sign in",
        ),
        (links("/login", "/help/log-out", "/blog/how-to-log-out"), "offer to sign in"),
        (links("/login") + "<a href='/w?id=howto:logout'>logout</a>", "offer to sign in"),
        (links("/login") + "<a href=/w.php/notes:logout>logout</a>", "offer to sign in"),
        (links("/login", "/w.php/howto/logout?do=recent"), "offer to sign in"),
        ("Members only", "the last complete run"),
    ],
)
def test_a_login_that_does_not_hold_changes_no_record(site, for_strangers, sign):
    site["/"] = lambda r: links("/logout", "/gone") if is_member(r) else for_strangers
    site["/staff"], site["/login"] = redirect("/login", 302), "ok"
    options = {"mirror": "m", "write_baseline": "known.txt"}
    assert check(site / "/", cookies=cookie_file(), **options).is_ok
    files = [Path("known.txt"), *mirrored(site).values()]
    before = [path.read_bytes() for path in files]
    report = check(site / "/", cookies=cookie_file("stale"), **options)
    assert (report.exit_status, report.fixed) == (2, []) and sign in report.shortfall
    assert [path.read_bytes() for path in files] == before and len(mirrored(site)) == 1


@pytest.mark.parametrize(
    "way_out",
    [
        "<form action=/logout>",
        "<a href=/users/sign_out data-method=delete>",
        "<a href=#>Log out</a>",
        "<input type=submit value='Log out'>",
        "<a href=javascript:void(0)>Log out</a>",
        "<a href=/task:login.logout/logout-nonce:ab12>Log out</a>",
        "<a href=/support/logout?next=/>",
        "<a href=/wiki/Spezial:Abmelden>Abmelden</a>",
        "<a href=/wiki/doku.php?do=logout>",
        "<a href data-url=/user/logout>",
        f"<button><svg><path d='{'M' * 999}'/></svg> Sign Out </button>",
    ],
)
def test_any_way_to_sign_out_shows_that_a_login_holds(site, way_out):
    site["/"], site["/login"] = links("/login") + way_out, "ok"
    assert crawl(site / "/", cookies=cookie_file()).is_ok


def test_a_login_that_ends_in_mid_run_is_noticed(site):
    site["/"], site["/a"] = in_turn(links("/logout", "/a"), "Members only"), "Members only"
    report = check(site / "/", cookies=cookie_file(), mirror="m")
    assert "ended during the run" in report.shortfall and not mirrored(site)


def test_cookies_for_another_purpose_have_a_way_out(site):
    site["/"], site["/login"] = links("/login"), "ok"
    assert "--no-login-check" in check(site / "/", cookies=cookie_file()).shortfall
    assert check(site / "/", cookies=cookie_file(), no_login_check=True).is_ok


def test_a_form_for_changing_the_password_is_no_offer_to_sign_in(site):
    site["/"] = "<input type=password name=old_password><input type=password name=new>"
    assert check(site / "/", cookies=cookie_file()).is_ok


@pytest.mark.parametrize("by_redirect", [False, True])
def test_cookies_that_the_start_renews_are_sent_and_the_state_still_serves(site, by_redirect):
    nights = itertools.count()

    def start_page(request):
        if request.headers["cookie"] != "sid=good":
            return links("/logout", "/a")
        renewal = [f"Set-Cookie: sid=new{next(nights)}"]
        page = reply(200, links("/logout", "/a"), headers=renewal)
        return redirect("/", 302, renewal) if by_redirect else page

    site["/"], site["/a"] = start_page, tagged("ok")
    assert all(crawl(site / "/", cookies=cookie_file(), state="s.db").is_ok for _ in range(2))
    sent = [request.headers for request in site.log if request.target == "/a"]
    assert [headers["cookie"] for headers in sent] == ["sid=new0", "sid=new1"]
    assert "if-none-match" in sent[1] and b"new0" not in Path("s.db").read_bytes()


def test_a_renewed_cookie_may_be_deleted_or_set_back(site):
    site["/"] = redirect("/home", 302, ["Set-Cookie: next=1", "Set-Cookie: sid=new"])
    site["/home"] = reply(200, links("/back"), headers=["Set-Cookie: next=; Max-Age=0"])
    set_back = redirect("/back", 302, ["Set-Cookie: sid=good"])
    site["/back"] = lambda request: "ok" if is_member(request) else set_back
    assert check(site / "/", cookies=cookie_file()).is_ok
    assert [r.headers["cookie"] for r in site.log if r.target == "/back"] == ["sid=new", "sid=good"]


def test_a_stopped_run_with_a_login_is_mirrored_once_it_is_resumed(site):
    site["/"], site["/a.html"] = links("/logout", "/a.html"), site.silence
    options = {"cookies": cookie_file(), "mirror": "m", "timeout": 0}
    assert not check(site / "/", max_time=0.3, **options).complete and not mirrored(site)
    site["/a.html"] = "ok"
    assert check(site / "/", resume=True, **options).is_ok and len(mirrored(site)) == 2


def serve_login_form(site, action="/session"):
    fields = '<input type=hidden name=csrf value="a&amp;b"><input name=who><input name=pw '
    fields += "type=password><input type=checkbox name=x><button name=go value=1><button name=no>"
    form = f'<form><input name=q></form><form method=POST action="{action}">{fields}</form>'
    site["/login"] = reply(200, form, headers=["Set-Cookie: pre=1"])
    sessions = itertools.count()

    def sign_in(request):
        sent = dict(urllib.parse.parse_qsl(request.body.decode(), keep_blank_values=True))
        right = {"csrf": "a&b", "who": "ann", "pw": "s3cret ü", "go": "1"}
        if sent == right and "pre=1" in request.headers["cookie"]:
            return redirect("/admin/", 303, [f"Set-Cookie: sid=good{next(sessions)}"])
        return site.routes["/login"]

    page = tagged(links("/logout", "/gone"))
    site["/session"] = sign_in
    site["/"] = lambda request: page(request) if is_member(request) else redirect("/login", 302)
    return {"login": site / "/login", "username": "ann", "password": "s3cret ü"}


def test_a_login_form_may_come_late_in_a_large_page(site):
    login = serve_login_form(site)
    form = site.routes["/login"].partition(b"\r\n\r\n")[2]
    site["/login"] = reply(200, b" " * 600_000 + form, headers=["Set-Cookie: pre=1"])
    assert check(site / "/", **login).complete


def test_signing_in_through_a_form_keeps_the_state_useful_and_holds_no_secret(site):
    login = serve_login_form(site)
    for _ in range(2):
        report = crawl(site / "/", state="s.db", **login)
        assert (broken(report), report.complete) == ([site / "/gone"], True)
    assert any("if-none-match" in request.headers for request in site.log)
    assert not any("authorization" in request.headers for request in site.log)
    assert not site.hits("/admin/") and not re.search(b"s3cret|good", Path("s.db").read_bytes())


def test_a_failed_sign_in_is_an_incomplete_run_that_leaves_no_history(site, mail):
    login = serve_login_form(site)
    options = {"state": "s.db", "when": "change", **mail.options}
    report = check(site / "/", **{**login, "password": "wrong"}, **options)
    assert report.exit_status == 2 and "check the name and the password" in report.shortfall
    assert len(mail.messages) == 1 and check(site / "/", **login, **options).fixed == []


@pytest.mark.parametrize(
    ("target", "answer", "cause"),
    [
        ("/login", reply(404), "gave 404"),
        ("/login", reply(401), "leave out --login"),
        ("/login", [], "gave connect"),
        ("/login", "<div id=app></div><script>draw()</script>", "no form"),
        ("/login", "<form><input name=who><input type=password name=pw></form>", "no form"),
        ("/session", reply(403), "check the name and the password"),
        ("/session", redirect("/", 303), "check the name and the password"),
    ],
)
def test_a_failed_sign_in_is_reported_with_its_cause(site, target, answer, cause):
    login = serve_login_form(site)
    site[target] = answer
    report = crawl(site / "/", output="r.json", **login)
    assert report.exit_status == 2 and cause in report.shortfall
    assert json.loads(Path("r.json").read_text())["incomplete"] == report.shortfall
    assert site.hits("/session") == (target == "/session")
    assert not any("s3cret" in request.target for request in site.log)


def test_signing_in_obeys_the_time_limit(site):
    login = serve_login_form(site)
    site["/login"] = site.silence
    assert "--max-time" in check(site / "/", max_time=0.2, timeout=0, **login).shortfall


def test_a_login_without_a_password_sends_nothing(site):
    with pytest.raises(UsageError, match="password"):
        check(site / "/", login=site / "/login", username="ann")
    assert site.log == []


def test_the_start_page_tells_whether_signing_in_worked(site):
    login = serve_login_form(site)
    cookies = ["Set-Cookie: sid=good; Path=/", "Set-Cookie: sid=; Path=/session; Max-Age=0"]
    site["/session"] = reply(403, headers=cookies)
    report = crawl(site / "/", **login)
    assert (broken(report), report.complete) == ([site / "/gone"], True)


FIELDS = "<input name=u><input type=password name=p>"
FORM = f"<form method=post>{FIELDS}"


def posted(site, markup, kind="text/html; charset=utf-8"):
    """Sign in through a form, and return the request that sent it."""
    welcome = redirect("/", 303, ["Set-Cookie: sid=good; Path=/"])
    site.fallback = lambda r: welcome if r.method == "POST" else reply(200, markup, kind)
    site["/"] = lambda request: links("/logout") if is_member(request) else reply(401)
    assert check(site / "/", login=site / "/in/form?x=1", username="ann", password="ä").is_ok
    (request,) = [request for request in site.log if request.method == "POST"]
    return request


@pytest.mark.parametrize(
    ("markup", "body"),
    [
        (FORM + "<select name=s><option>a<option value=b selected>c</select>", "{}&s=b"),
        (FORM + "<select name=s><option disabled>a<option> b </select>", "{}&s=b"),
        (FORM + "<textarea name=t>\na\n&lt;</textarea>", "{}&t=a%0D%0A%3C"),
        (FORM + "<input type=radio name=r value=a><input type=radio name=r checked>", "{}&r=on"),
        (
            FORM + "<input name=d disabled><input type=reset name=r><input type=date name=e>",
            "{}&e=",
        ),
        (FORM + "<input type=image name=i><input type=submit name=s>", "{}&i.x=0&i.y=0"),
        (FORM + "<input name=no form=other></form><input name=outside>", "{}"),
        ("<form method=post id=f></form>" + FIELDS.replace(">", " form=f>"), "{}"),
        (FORM.replace("name=u", "type=email name=u"), "{}"),
        (f"{FORM}<input type=password name=again></form>{FORM}", "{}"),
        (FORM + "<select name=s multiple><option>a</select>", "{}"),
        (FORM + "<input type=password name=decoy hidden>", "{}&decoy="),
        (f"<form method=post><input type=password name=new_password></form>{FORM}", "{}"),
        (f"<table><form method=post><tr><td>{FIELDS}</table></form>", "{}"),
    ],
)
def test_a_form_sends_the_fields_that_a_browser_would(site, markup, body):
    assert posted(site, markup).body.decode() == body.format("u=ann&p=%C3%A4")


@pytest.mark.parametrize(
    ("markup", "target"),
    [
        ("<base href=/b/>" + FORM, "/in/form?x=1"),
        (f"<base href=/b/><form method=post action=go#top>{FIELDS}", "/b/go"),
        (f"<form action=no>{FIELDS}<button formmethod=post formaction=go>", "/in/go"),
    ],
)
def test_a_form_goes_where_a_browser_would_send_it(site, markup, target):
    assert posted(site, markup).target == target


@pytest.mark.parametrize(
    ("attribute", "charset"), [("", "latin1"), ("accept-charset=latin1", "utf-8")]
)
def test_a_form_is_sent_in_its_charset(site, attribute, charset):
    request = posted(
        site, f"<form method=post {attribute}>{FIELDS}", f"text/html;charset={charset}"
    )
    assert request.body == b"u=ann&p=%E4"


def test_a_form_may_be_multipart(site):
    request = posted(site, f"<form method=post enctype=multipart/form-data>{FIELDS}")
    head = f"Content-Type: {request.headers['content-type']}\r\n\r\n".encode()
    sent = {
        part.get_param("name", header="content-disposition"): part.get_payload(decode=True)
        for part in email.message_from_bytes(head + request.body).get_payload()
    }
    assert sent == {"u": b"ann", "p": "ä".encode()}


def test_a_resumed_run_does_not_replay_what_a_lost_login_was_told(site):
    login = serve_login_form(site)
    site["/"], site["/a"] = links("/logout", "/a"), in_turn(redirect("/login", 302), reply(404))
    assert "--max-urls" in check(site / "/", state="s.db", max_urls=2, **login).shortfall
    assert broken(check(site / "/", state="s.db", resume=True, **login)) == [site / "/a"]


@pytest.mark.parametrize("by_redirect", [False, True])
def test_the_password_goes_only_to_a_named_origin(site, other, by_redirect):
    login = serve_login_form(site, "/hop" if by_redirect else other / "/collect")
    site["/hop"] = redirect(other / "/collect", 307)
    assert "the password would go to" in check(site / "/", **login).shortfall
    assert other.log == []


@pytest.mark.parametrize("name", ["json", "html", "plain"])
def test_a_token_in_a_start_url_is_shown_nowhere(site, name):
    url = site / "/?access_token=t0ken9f3a"
    site.fallback = redirect("/gone?from=t0ken9f3a")
    site["/gone?from=t0ken9f3a"] = reply(404)
    site["/?access_token=t0ken9f3a"] = links("#no", "/x?access_token=t0ken9f3a")
    done = run(url, "-Svv", "-f", name, "--log", "log", "--write-baseline", "known", "--state", "s")
    written = done.stdout + done.stderr + Path("log").read_text() + Path("known").read_text()
    assert "/gone" in written and "t0ken" not in written
    assert check(url, baseline="known").is_ok
    assert os.name != "posix" or os.stat("s").st_mode & 0o777 == 0o600


@pytest.mark.parametrize("key", ["key", "code"])
def test_a_secret_is_hidden_by_its_place_and_not_by_its_spelling(site, key):
    site[f"/?{key}=products"] = links("/products/gone", f"/gone?{key}=products")
    lines = run(site / f"/?{key}=products").stdout.splitlines()
    assert sorted(lines) == [
        f"404: {site / p}" for p in (f"/gone?{key}=REDACTED", "/products/gone")
    ]


@pytest.mark.parametrize(
    "to", ["/sso?to=%2F%253Ftoken%253Dt0k%252Ben9f3", "//[/?token=t0k%2Ben9f3"]
)
def test_a_token_stays_hidden_when_redirects_escape_or_garble_it(site, to):
    site["/?token=t0k%2Ben9f3"], site["/a"] = links("/a"), redirect(to)
    report = run(site / "/?token=t0k%2Ben9f3", "-f", "json").stdout
    assert "REDACTED" in report and "en9f3" not in report


# == Workers =======================================================================================


def requests_by_helpers(monkeypatch):
    """Make the threads of this process useless, so that only helpers can get a run done."""
    monkeypatch.setattr(linkcheck.Threads, "submit", lambda *_: pytest.fail("a helper has died"))


def test_spawned_helpers_do_the_work_and_give_the_same_report(site, monkeypatch):
    random_site(site, seed=6)
    alone = facts(crawl(site / "/", processes=0))
    requests_by_helpers(monkeypatch)
    assert facts(crawl(site / "/", processes=2)) == alone


def test_the_commands_helpers_do_the_work_under_any_name(site):
    random_site(site, seed=6)
    text = SCRIPT.read_text(encoding="utf-8")
    fallback = "if helper.is_ready] or [self.threads]"
    assert fallback in text
    write({"other name": text.replace(fallback, "if helper.is_ready]")})
    arguments = site / "/", "-r", "-f", "json", "--print-all", "--processes"
    assert finish(start(*arguments, 2, script="other name")).stdout == run(*arguments, 0).stdout


def test_a_program_without_a_main_guard_may_ask_for_helpers():
    write({"s/a.html": links("gone"), "program.py": "print('once')\nimport linkcheck\n"})
    with open("program.py", "a") as program:
        program.write("print(*linkcheck.check('s', processes=2).error_pages)")
    shutil.copy(SCRIPT, "linkcheck.py")
    assert finish(start(script="program.py")).stdout == "once\ns/gone\n"


def children_of(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


def is_running(pid):
    with contextlib.suppress(OSError):
        return " Z " not in Path(f"/proc/{pid}/stat").read_text()


@linux_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_no_helper_outlives_the_command(site, name):
    site["/"] = site.silence
    process = start(site / "/", "--processes", 2, "--timeout", 0)
    wait_until(lambda: site.log)
    helpers = children_of(process)
    process.send_signal(getattr(signal, name))
    finish(process)
    wait_until(lambda: not any(map(is_running, helpers)))
    assert len(helpers) == 2


@linux_only
def test_a_helper_that_dies_is_an_error_and_no_verdict(site):
    site["/"] = site.silence
    process = start(site / "/", "--processes", 1, "--timeout", 0)
    wait_until(lambda: site.log)
    os.kill(int(children_of(process)[0]), signal.SIGKILL)
    done = finish(process)
    assert (done.returncode, done.stdout) == (2, "") and "helper process has died" in done.stderr


@posix_only
def test_a_helper_that_dies_before_it_is_listened_to_is_an_error_too(site, monkeypatch):
    spawn = linkcheck.Helper.spawn
    monkeypatch.setattr(linkcheck.Helper, "spawn", lambda *given: (spawn(*given), given[0].reap()))
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(UsageError, match="helper process has died"):
        check(site / "/", processes=1, max_time=PATIENCE)


def test_a_stalled_request_holds_up_no_other_of_its_batch(site):
    site["/"], site["/250"] = links(*range(500)), site.silence
    with start(site / "/", "--timeout", 0, "--per-host", 2) as process:
        lines = {process.stdout.readline() for _ in range(499)}
        process.kill()
    assert len(lines) == 499


@linux_only
@pytest.mark.parametrize("limit", ["-n 24", "-v 400000"])
def test_low_limits_make_a_run_narrower(site, limit):
    site["/"] = links(*range(200))
    command = f'ulimit {limit}; exec "$0" "$1" "$2" -rq --per-host 200'
    arguments = ["bash", "-c", command, sys.executable, SCRIPT, site / "/"]
    done = subprocess.run(arguments, capture_output=True)
    assert (done.returncode, len(done.stdout.splitlines()), done.stderr) == (1, 200, b"")


def test_a_run_goes_on_when_no_thread_can_be_started(site, monkeypatch):
    def refuse(thread, start=threading.Thread.start):
        if thread.name.startswith("linkcheck"):
            raise RuntimeError("can't start new thread")
        start(thread)

    site["/"] = links(*range(20))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert len(broken(check(site / "/"))) == 20


def test_a_request_that_finds_no_file_descriptor_is_made_later(site, monkeypatch):
    lacking, open_socket = deque([False] * 4 + [True, True]), linkcheck.Dialer.open

    def open_if_any(*arguments):
        if lacking and lacking.popleft():
            raise OSError(errno.EMFILE, "Too many open files")
        return open_socket(*arguments)

    site["/"], site.fallback = links(*range(20)), [reply()]
    monkeypatch.setattr(linkcheck.Dialer, "open", open_if_any)
    assert check(site / "/", retries=0).summary["ok"] == 21 and not lacking


# == Politeness ====================================================================================


def test_requests_to_a_host_are_capped(site):
    crowd, inside, most = threading.Barrier(3), [], []

    def count(request):
        inside.append(request)
        most.append(len(inside))
        crowd.wait(PATIENCE)
        inside.pop()
        return "ok"

    site["/"], site.fallback = links(*range(6)), count
    assert check(site / "/", per_host=3).is_ok and max(most) == 3


@pytest.mark.parametrize(
    ("is_ours", "headers", "fewest", "most"),
    [(True, [], 9, 16), (True, ["Age: 1"], 17, 64), (False, ["Age: 1"], 5, 8)],
)
def test_applications_and_other_sites_get_fewer_requests_at_once_than_our_files(
    site, other, is_ours, headers, fewest, most
):
    server, inside, crowds = site if is_ours else other, [], []

    def distant(request):
        inside.append(request)
        crowds.append(len(inside))
        time.sleep(0.1)
        inside.pop()
        return reply(200, titled(request.target), headers=headers)

    start_page = links(*(server / f"/{n}" for n in range(5 * most)))
    site["/"] = lambda request: distant(request) and reply(200, start_page, headers=headers)
    site.fallback = other.fallback = distant
    assert crawl(site / "/").is_ok and fewest <= max(crowds) <= most


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("overload", [reply(500), reply(403), []], ids=["500", "403", "reset"])
def test_a_small_pool_that_we_overload_gives_no_false_alarm(site, size, overload):
    pool, overloaded = threading.Semaphore(size), threading.Event()

    def page(request):
        if not pool.acquire(blocking=False):
            overloaded.set()
            return overload
        overloaded.wait(PATIENCE)
        time.sleep(0.002)
        pool.release()
        return titled(request.target)

    site["/"], site["/bug"], site.fallback = links(*range(60), "/bug"), reply(500), page
    report = crawl(site / "/")
    assert (problems(report), report.complete) == ({site / "/bug": "broken status"}, True)
    assert overloaded.is_set()


def test_an_accepted_hosts_overload_is_read_past_too(site, other):
    site["/"], busy = links(other / "/a", other / "/b"), "Could not connect to the database"
    other["/a"], other["/b"] = in_turn(busy, links("/")), in_turn(busy, links("/gone"))
    other["/"] = "Home"
    assert broken(crawl(site / "/", accepted_hosts=other.host)) == [other / "/gone"]


def test_an_overload_behind_a_redirect_that_sets_a_cookie_is_read_past_too(site):
    site["/"], busy = links("/to-a", "/to-b"), "Could not connect to the database"
    site["/to-a"], site["/to-b"] = (redirect(to, 302, ["Set-Cookie: a=1"]) for to in ("/a", "/b"))
    site["/a"], site["/b"] = in_turn(busy, links("/")), in_turn(busy, links("/gone"))
    assert broken(crawl(site / "/")) == [site / "/gone"]


def test_an_overload_that_redirects_is_read_past_though_one_url_always_fails(site):
    site["/"], site["/error"], busy = links("/a", "/b"), "Too busy", redirect("/error", 302)
    site["/a"], site["/b"] = busy, in_turn(busy, links("/gone"))
    assert broken(crawl(site / "/")) == [site / "/gone"]


def test_pages_that_an_overloaded_application_answered_with_200_are_read_again(site):
    asked = Counter()

    def page(request):
        asked[request.target] += 1
        if int(request.target[1:]) % 5 == 0 and asked[request.target] <= 1 + (
            request.target == "/5"
        ):
            return "Could not connect to the database"
        return titled("Page", "/", *["/gone"] * (request.target == "/5"))

    site["/"], site["/gone"], site.fallback = titled("Home", *range(12)), reply(404), page
    assert broken(crawl(site / "/", per_host=1)) == [site / "/gone"]


@pytest.mark.parametrize(
    ("status", "hits"), [(429, 3), (502, 3), (503, 3), (500, 3), (522, 3), (404, 1)]
)
def test_only_passing_failures_are_retried(site, status, hits):
    site["/"], site["/x"] = links("/x"), reply(status)
    assert (check(site / "/").pages[site / "/x"].status, site.hits("/x")) == (status, hits)


class Clock:
    now = 1000.0

    def monotonic(self):
        return self.now


def simulate(monkeypatch, urls, server, internal=False, **options):
    """Run the scheduler on a simulated clock. `server(url, now)` gives a Response and its delay."""
    clock, starts, out, connections = Clock(), [], [], 0
    monkeypatch.setattr(linkcheck, "time", clock)
    monkeypatch.setattr(linkcheck, "FIRST_BACKOFF", 0.5)
    monkeypatch.setattr(linkcheck, "LARGEST_BATCH", 1)
    access = linkcheck.Access(linkcheck.load_options(options), linkcheck.Targets(urls[:1]))
    scheduler = linkcheck.Scheduler(access)
    for url in urls:
        scheduler.add(linkcheck.Job(url), internal)
    while len(scheduler.finished) < len(urls):
        scheduler.check_stalls()
        for batch in scheduler.due_batches():
            ((key, job),) = batch.jobs.items()
            starts.append((clock.now - Clock.now, job.url))
            response, delay = server(job.url, clock.now - Clock.now)
            is_reused, connections = len(out) < connections, max(connections, len(out) + 1)
            answer = key, response._replace(timing=linkcheck.Timing(delay, is_reused))
            out.append((clock.now + delay, len(starts), batch, [answer]))
        out.sort()
        dues = [clock.now + linkcheck.TICK, *scheduler.timers.values(), *(due for due, *_ in out)]
        clock.now = max(clock.now, min(dues)) + 1e-6
        while out and out[0][0] <= clock.now:
            *_, batch, answers = out.pop(0)
            scheduler.receive(batch, linkcheck.Progress(0, answers, True))
    return {job.url: r.status or r.error for job, r in scheduler.finished}, starts


def numbered(count, host="a.test"):
    return [f"http://{host}/{n}" for n in range(count)]


PAGE = linkcheck.Response(200, covers=linkcheck.READ_NOTHING)
OK = PAGE, 0.05
SILENT = linkcheck.Response(error="timeout", transient=True), 10


def test_delay_spaces_the_starts_of_requests(monkeypatch):
    _, starts = simulate(monkeypatch, numbered(20), lambda *_: OK, delay="1-2")
    gaps = [later[0] - earlier[0] for earlier, later in zip(starts, starts[1:])]
    assert 1 <= min(gaps) < max(gaps) <= 2.001


def test_retry_after_pauses_one_host_while_others_go_on(monkeypatch):
    def server(url, now):
        refused = "a.test" in url and now < 1
        return (linkcheck.Response(429, retry_after=30), 0.05) if refused else OK

    answers, starts = simulate(monkeypatch, numbered(20) + numbered(99, "b.test"), server)
    assert set(answers.values()) == {200}
    assert not [url for when, url in starts if 5 < when < 30 or (when > 5 and "b.test" in url)]


@pytest.mark.parametrize("count", [1, 3, 300])
def test_a_silent_host_costs_about_one_timeout(monkeypatch, count):
    answers, starts = simulate(monkeypatch, numbered(count), lambda *_: SILENT)
    tries = Counter(url for _, url in starts)
    assert starts[-1][0] < 2.2 and set(tries.values()) == {2} and len(starts) <= 8
    assert all((answers[url] == "timeout") == (url in tries) for url in answers)
    assert set(answers.values()) <= {"timeout", "host-down"}


def test_silent_hosts_hold_up_no_others_and_still_overlap_their_tries(monkeypatch):
    silent = [url for n in range(4) for url in numbered(9, f"silent{n}.test")]
    server = lambda url, now: SILENT if "silent" in url else OK  # noqa: E731
    answers, starts = simulate(monkeypatch, silent + numbered(400), server, threads=40)
    assert max(when for when, _ in starts) < 6 and list(answers.values()).count(200) == 400


@pytest.mark.parametrize("count", [1, 20])
def test_a_url_that_stalls_once_gets_its_second_chance(monkeypatch, count):
    asked = Counter()

    def server(url, now):
        asked[url] += 1
        return SILENT if asked[url] == 1 else OK

    answers, _ = simulate(monkeypatch, numbered(count), server)
    assert set(answers.values()) == {200}


def queueing_server(workers, waits):
    """A server 20 ms away whose workers take 10 ms for an answer."""
    free = [0.0] * workers

    def server(url, now):
        begins = max(now + 0.01, min(free))
        free[free.index(min(free))] = begins + 0.01
        waits.append(begins - now - 0.01)
        return PAGE, begins + 0.02 - now

    return server


@pytest.mark.parametrize(
    ("workers", "options", "seconds"),
    [
        (999, {"internal": True}, (3.7, 3.9)),
        (4, {"internal": True}, (4.9, 5.6)),
        (999, {}, (7.4, 7.7)),
        (999, {"internal": True, "per_host": 16}, (3.7, 3.9)),
    ],
)
def test_the_window_fits_the_server(monkeypatch, workers, options, seconds):
    waits = []
    _, starts = simulate(monkeypatch, numbered(2000), queueing_server(workers, waits), **options)
    assert seconds[0] < starts[-1][0] < seconds[1] and sorted(waits)[1800] < 0.05


def test_a_site_of_files_gets_16_new_connections_at_a_time(monkeypatch):
    server = lambda url, now: (PAGE._replace(ready_made=True), 0.05)  # noqa: E731
    _, starts = simulate(monkeypatch, numbered(400), server, internal=True)
    waves = Counter(round(when / 0.05) for when, _ in starts)
    assert list(waves.values())[:6] == [4, 20, 36, 52, 64, 64]


@pytest.mark.parametrize(
    ("answer", "is_made"),
    [(OK, True), ((linkcheck.Response(404), 0.1), True), ((linkcheck.Response(404), 0.05), False)],
)
def test_an_application_behind_a_site_of_files_gets_its_own_limit(monkeypatch, answer, is_made):
    files = [f"http://a.test/manual/{n}/" for n in range(1000)]
    made = [f"http://a.test/shop/{n}/" for n in range(50)]
    file = PAGE._replace(ready_made=True), 0.05
    server = lambda url, now: file if "manual" in url else answer  # noqa: E731
    _, starts = simulate(monkeypatch, files + made, server, internal=True)

    def most_at_once(urls):
        times = [when for when, url in starts if url in urls]
        return max(sum(0 <= other - when < 0.049 for other in times) for when in times)

    assert (most_at_once(files), most_at_once(made) <= 16) == (64, is_made)


@pytest.mark.parametrize(
    "failure",
    [linkcheck.Response(502), linkcheck.Response(503), linkcheck.Response(error="connect")],
)
@pytest.mark.parametrize("count", [22, 300])
def test_a_host_that_goes_down_is_waited_for_and_then_given_up(monkeypatch, failure, count):
    def down_until(end):
        return lambda url, now: (failure, 0.05) if 0.12 < now < end else OK

    answers, _ = simulate(monkeypatch, numbered(count), down_until(25))
    assert set(answers.values()) == {200}
    answers, starts = simulate(monkeypatch, numbered(count), down_until(999))
    assert set(answers.values()) == {200, "host-down"} and 30 < starts[-1][0] < 40
    assert len(starts) < 70


@pytest.mark.parametrize("per_host", [1, 8])
def test_slow_urls_condemn_no_others(monkeypatch, per_host):
    urls = numbered(60)
    server = lambda url, now: SILENT if url in urls[:40] else OK  # noqa: E731
    answers, _ = simulate(monkeypatch, urls, server, per_host=per_host)
    assert [answers[url] for url in urls] == ["timeout"] * 40 + [200] * 20


def page_titled(title):
    return linkcheck.Response(200, page=linkcheck.Page("html", "", b"", b"", title=title))


def test_an_outage_retracts_all_that_full_batches_can_have_in_flight():
    watch, count = linkcheck.OutageWatch(), linkcheck.WINDOW_FOR_FILES * linkcheck.LARGEST_BATCH
    watch.note(linkcheck.Job("http://a.test/"), page_titled("home"))
    for url in numbered(count):
        watch.note(linkcheck.Job(url), linkcheck.Response(404))
    assert watch.doubt_latest()
    assert [job.url for job in watch.retract()] == numbered(count)


MOODS = [
    *map(page_titled, "abc"),
    *map(linkcheck.Response, (200, 404, 403, 429, 500)),
    linkcheck.Response(503, retry_after=100),
    linkcheck.Response(error="connect", transient=True),
    linkcheck.Response(error="timeout", transient=True),
]


def moody_server(pick):
    """It answers at random, and now and then changes its odds. Each answer names its URL."""
    weights = []

    def answer(url):
        if not weights or pick.random() < 0.02:
            weights[:] = [pick.random() ** pick.choice([1, 8, 30]) for _ in MOODS]
        response = pick.choices(MOODS, weights)[0]._replace(detail=url)
        return response, 10 if response.error == "timeout" else pick.choice([0.002, 0.05])

    return answer


def send_due_batches(scheduler, server, clock, out):
    scheduler.check_stalls()
    for batch in scheduler.due_batches():
        answers, end, is_cut_short = [], clock.now, False
        for key, job in batch.jobs.items():
            response, delay = (None, 0) if is_cut_short else server(job.url)
            answers.append((key, response))
            end, is_cut_short = end + delay, is_cut_short or response.retryable
        out.append((end, batch, answers))
    out.sort(key=lambda entry: entry[0])


@pytest.mark.parametrize("first_seed", range(0, 1000, 250))
def test_whatever_a_host_does_each_job_ends_with_its_own_answer(monkeypatch, first_seed):
    access = linkcheck.Access(linkcheck.load_options({}), linkcheck.Targets(numbered(1)))
    for seed in range(first_seed, first_seed + 250):
        pick, clock, out = random.Random(seed), Clock(), []
        monkeypatch.setattr(linkcheck, "time", clock)
        scheduler, server = linkcheck.Scheduler(access), moody_server(pick)
        pending = set(numbered(pick.choice([1, 3, 20, 120])))
        for url in sorted(pending):
            scheduler.add(linkcheck.Job(url), internal=True)
        while pending or scheduler.hosts["a.test"].awaits_control:
            send_due_batches(scheduler, server, clock, out)
            assert out or scheduler.timers, f"seed {seed} waits for nothing"
            dues = [clock.now + 1, *scheduler.timers.values(), *(end for end, *_ in out)]
            clock.now = max(clock.now, min(dues)) + 1e-6
            while out and out[0][0] <= clock.now:
                _, batch, answers = out.pop(0)
                scheduler.receive(batch, linkcheck.Progress(0, answers, True))
            for job, response in linkcheck.drained(scheduler.finished):
                assert not response or response.detail in ("", job.url)
                pending.discard(job.url)


def test_two_controls_in_one_batch_take_no_other_jobs_answer():
    host, urls = linkcheck.Host(linkcheck.load_options({}), deque()), numbered(99)
    host.watch.note(linkcheck.Job("http://a.test/"), PAGE)
    host.batch_size = 8
    for job in host.watch.job(), host.watch.job(), *map(linkcheck.Job, urls):
        host.add(job)
    batch = host.start_batch()
    for key, job in batch.jobs.items():
        host.receive(batch, key, PAGE._replace(detail=job.url))
    assert [(job.url, answer.detail) for job, answer in host.finished] == [(u, u) for u in urls[:6]]


def test_a_host_that_never_answered_is_not_tested_once_it_has_no_jobs():
    host = linkcheck.Host(linkcheck.load_options({}), deque())
    host.back_off()
    host.settle()
    assert not (host.wants_turn or host.awaits_control)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("rate", [0.5, 1, 5, 50])
@pytest.mark.parametrize("count", [3, 6, 200])
def test_a_rate_limiter_is_outwaited(monkeypatch, status, rate, count):
    served = [-9.0]

    def limiter(url, now):
        if now - served[-1] < 1 / rate:
            return linkcheck.Response(status), 0.05
        served.append(now)
        return OK

    answers, starts = simulate(monkeypatch, numbered(count), limiter)
    assert set(answers.values()) == {200} and starts[-1][0] < 10 + 3 * count / rate


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("window", [2, 5, 10])
def test_a_quota_for_each_window_of_time_is_outwaited(monkeypatch, status, window):
    used = Counter()

    def quota(url, now):
        used[now // window] += 1
        return OK if used[now // window] <= 20 else (linkcheck.Response(status), 0.05)

    answers, starts = simulate(monkeypatch, numbered(60), quota)
    assert set(answers.values()) == {200} and starts[-1][0] < 40 + 3 * window


@pytest.mark.parametrize("pause", [0, 60, 86400])
def test_a_host_that_always_refuses_is_given_up(monkeypatch, pause):
    refusal = linkcheck.Response(429, retry_after=pause), 0.05
    answers, starts = simulate(monkeypatch, numbered(300), lambda *_: refusal)
    assert set(answers.values()) == {429, "rate-limit"} and starts[-1][0] < 20 + 2 * min(pause, 60)


@pytest.mark.parametrize("status", [429, 503])
def test_urls_that_are_always_refused_do_not_stall_a_healthy_host(monkeypatch, status):
    urls = numbered(400)

    def server(url, now):
        refused = url in urls[1::2] or (url == urls[0] and now < 0.1)
        return (linkcheck.Response(status), 0.05) if refused else OK

    answers, starts = simulate(monkeypatch, urls, server)
    assert [answers[url] for url in urls] == [200, status] * 200 and starts[-1][0] < 120


def test_a_host_that_only_fails_has_each_link_tried(monkeypatch):
    answers, starts = simulate(
        monkeypatch, numbered(300), lambda *_: (linkcheck.Response(503), 0.05)
    )
    assert set(answers.values()) == {503} and len(starts) == 900 and starts[-1][0] < 30


def test_a_link_found_after_its_host_was_given_up_is_still_tried(site, other, monkeypatch):
    monkeypatch.setattr(linkcheck, "MOST_SILENCES", 2)
    site["/"], other["/silent"] = links(other / "/silent", "/late"), other.silence
    given_up = threading.Event()
    give_up = linkcheck.Host.give_up
    monkeypatch.setattr(linkcheck.Host, "give_up", lambda host: give_up(host) or given_up.set())
    site["/late"] = after(given_up, links(other / "/gone"))
    assert crawl(site / "/", timeout=0.3, retries=50).pages[other / "/gone"].status == 404


def test_giving_up_on_the_site_itself_is_no_success(site, monkeypatch):
    monkeypatch.setattr(linkcheck, "PATIENCE", 0)
    site["/"], site.fallback = links(*range(99)), reply(429)
    assert crawl(site / "/").exit_status == 2


def test_retry_after_may_be_a_date_on_the_servers_clock(site):
    dates = ["Date: Mon, 01 Jan 2001 00:00:00 GMT", "Retry-After: Mon, 01 Jan 2001 00:05:00 GMT"]
    site["/"], site["/x"] = links("/x"), reply(429, headers=dates)
    assert problems(check(site / "/")) == {site / "/x": "unverified rate-limit"}
    assert site.hits("/x") == 1


def test_retry_after_in_seconds_is_no_dead_link_and_an_endless_one_ends_the_run(site):
    site["/"], site.fallback = links(*range(40)), reply(503, headers=["Retry-After: 120"])
    report = check(site / "/")
    assert (set(problems(report).values()), report.exit_status) == ({"unverified rate-limit"}, 2)
    assert len(site.log) < 20


@pytest.mark.parametrize(
    "answer", [reply(503, headers=["cf-mitigated: challenge"]), reply(503, "<p>Just a moment...")]
)
def test_a_bot_challenge_is_unverified(site, answer):
    site["/"], site["/x"] = links("/x"), answer
    assert problems(check(site / "/")) == {site / "/x": "unverified refused"}
    assert site.hits("/x") == 1


@pytest.mark.parametrize("seed", range(3))
def test_passing_faults_change_no_verdict(site, seed):
    random_site(site, seed)
    calm, pick = facts(crawl(site / "/")), random.Random(seed)
    cut_off = [reply(200, links("/phantom") * 9)[:-20]]
    faults = [[], cut_off, reply(502), reply(503), reply(504), site.silence]

    def faulty(answers):
        def answer(request):
            chosen = answers.popleft() if len(answers) > 1 else answers[0]
            return chosen(request) if callable(chosen) else chosen

        return answer

    for path, answer in list(site.routes.items()):
        bad = [pick.choice(faults) for _ in range(2) if pick.random() < 0.2]
        site[path] = faulty(deque([*bad, answer]))
    assert facts(crawl(site / "/", timeout=1, retries=4)) == calm


# == Store and history =============================================================================


@pytest.mark.parametrize("seed", range(5))
def test_stopping_anywhere_and_resuming_equals_an_unbroken_run(site, seed, no_controls):
    random_site(site, seed)
    whole, requests = facts(crawl(site / "/")), len(site.log)
    site.log.clear()
    assert not crawl(site / "/", state="s.db", max_urls=1 + seed * 3).complete
    assert facts(crawl(site / "/", state="s.db", resume=True)) == whole
    assert len(site.log) == requests


def committed_urls():
    """The URLs that s.db would hold after a kill now. The run locks it, so a copy is read.

    New rows reach the file before their commit is over. The journal is copied last, so that it
    takes those back.
    """
    with contextlib.suppress(OSError, sqlite3.DatabaseError):
        for suffix in "", "-journal":
            shutil.copy(f"s.db{suffix}", f"copy.db{suffix}")
        with contextlib.closing(sqlite3.connect("copy.db")) as database:
            return [url for (url,) in database.execute("SELECT key FROM facts")]
    return []


def test_a_killed_run_resumes(site):
    site["/"], site["/a"], site["/b"] = links("/a"), links("/b", "/#no"), site.silence
    process = start(site / "/", "-r", "--state", "s.db", "--timeout", 0)
    wait_until(lambda: site.hits("/b") and site / "/a" in committed_urls())
    with pytest.raises(UsageError, match="in use by another run"):
        check(site / "/", state="s.db")
    process.kill()
    finish(process)
    site["/b"] = "ok"
    assert broken(crawl(site / "/", state="s.db", resume=True)) == [site / "/#no"]
    assert site.hits("/a") == 1


def test_cold_cached_and_revalidated_runs_agree(site):
    random_site(site, seed=7)
    cold = facts(crawl(site / "/", state="s.db", strict=True, show_source=True))
    site.log.clear()
    assert facts(crawl(site / "/", state="s.db", strict=True, show_source=True)) == cold
    assert sum("if-none-match" in request.headers for request in site.log) > 10


def test_only_young_external_successes_are_reused(site, other):
    site["/"], site["/ours"] = links("/ours", other / "/ok", other / "/moved"), "ok"
    other["/ok"], other["/moved"] = "ok", redirect("/gone")
    check(site / "/", state="s.db")
    site["/ours"], other["/moved"] = reply(404), redirect("/ok")
    assert (broken(check(site / "/", state="s.db")), other.hits("/ok")) == ([site / "/ours"], 1)
    check(site / "/", state="s.db", cache_max_age=0)
    assert other.hits("/ok") == 2


@pytest.mark.parametrize("change", [{"types": "img"}, {"username": "ann"}, {"user_agent": "x"}])
def test_facts_are_not_reused_under_options_that_could_change_them(site, change):
    site["/"] = tagged(links("/gone"))
    check(site / "/", state="s.db", **change)
    assert broken(check(site / "/", state="s.db")) == [site / "/gone"]
    assert not any("if-none-match" in request.headers for request in site.log)


def test_no_problem_rests_on_a_cached_answer(site, other):
    site["/"] = links(other / "/#a", other / "/moved")
    other["/"] = "<p id=a>"
    other["/moved"] = redirect(site / "/a")
    site["/a"] = "ok"
    check(site / "/", state="s.db", anchors="all")
    site["/"], site["/a"] = links(other / "/#b", other / "/#c", other / "/moved"), reply(404)
    other["/"], other["/moved"] = "<p id=b>", "ok"
    assert broken(check(site / "/", state="s.db", anchors="all")) == [other / "/#c"]


def test_a_cached_redirect_fails_no_run(site, other):
    site["/"], other["/x"], other["/y"] = links(other / "/x"), in_turn(redirect("/y"), "ok"), "ok"
    passes = [check(site / "/", state="s.db", fail_on="redirect").is_ok for _ in range(2)]
    assert passes == [False, True]


def test_the_state_is_committed_while_a_request_stalls(site):
    site["/"], site["/silent"] = links("/silent"), site.silence
    with start(site / "/", "--state", "s.db", "--timeout", 0) as process:
        wait_until(lambda: site.hits("/silent") and committed_urls())
        process.kill()
    with contextlib.closing(sqlite3.connect("s.db")) as database:
        assert database.execute("SELECT key FROM facts").fetchall() == [(site / "/",)]


def test_a_page_modified_this_very_second_is_not_revalidated_by_its_time(site):
    now = "Mon, 01 Jan 2001 00:00:00 GMT"
    site["/"] = reply(headers=[f"Date: {now}", f"Last-Modified: {now}", 'ETag: "3a4fc880-0"'])
    for _ in range(2):
        check(site / "/", state="s.db")
    assert not [name for name in site.log[1].headers if name.startswith("if-")]


def test_no_secret_is_stored(site):
    site["/"] = redirect("/in", 302, ["Set-Cookie: sid=c00kie"])
    site["/in"] = "ok" + links("/page")
    site["/page"] = f'<a href="/gone">http://ann:s3cret@{site.host}/</a>'
    crawl(f"http://ann:s3cret@{site.host}/", header="X-Token: t0ken", state="s.db", log="s.log")
    stored = b"".join(path.read_bytes() for path in Path().iterdir())
    assert b"/gone" in stored
    assert not [s for s in (b"s3cret", BASIC[6:].encode(), b"t0ken", b"c00kie") if s in stored]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        (None, "not a linkcheck state file"),
        ("CREATE TABLE theirs (x)", "not a linkcheck state file"),
        (f"PRAGMA application_id = {linkcheck.APPLICATION_ID}; PRAGMA user_version = 99", "newer"),
    ],
)
def test_a_file_that_is_not_ours_is_left_whole(site, sql, message):
    write({"s.db": "" if sql else "x" * 1024})
    with contextlib.closing(sqlite3.connect("s.db")) as database:
        database.executescript(sql or "")
    before = Path("s.db").read_bytes()
    with pytest.raises(UsageError, match=message):
        check(site / "/", state="s.db")
    assert (Path("s.db").read_bytes(), site.log) == (before, [])


def test_a_python_without_sqlite_says_so(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlite3", None)
    with pytest.raises(UsageError, match="sqlite3"):
        check(site / "/", state="s.db")


FORMAT_1 = r"""
PRAGMA application_id = 1282304835; PRAGMA user_version = 1;
CREATE TABLE facts (key TEXT PRIMARY KEY, asked TEXT, run INTEGER, checked REAL, response TEXT);
INSERT INTO facts VALUES('http://h.test/','efb5950fab14b4e1',1,1.7989010246412670612e+09,
    '{"status": 200, "location": null, "covers": 3, "condition": ["If-None-Match",
    "\"851623094\""], "saved": null}');
INSERT INTO facts VALUES('http://h.test/gone','efb5950fab14b4e1',1,0.0,'{"status": 404,
    "location": null, "covers": 3, "condition": null, "saved": null}');
CREATE TABLE pages (key TEXT PRIMARY KEY, links TEXT, places BLOB, markup BLOB, rest TEXT);
INSERT INTO pages VALUES('http://h.test/',
    'http://h.test/gone',X'0100000001000000',X'6100006C696E6B','{"kind": "html", "anchors": [],
    "sheets": [], "padded": [], "rules": ""}');
CREATE TABLE problems (targets TEXT, url TEXT, link TEXT, verdict TEXT, since TEXT, seen REAL,
    reach TEXT, pages TEXT, PRIMARY KEY (targets, url));
INSERT INTO problems VALUES('f01cc3c8a31c8a82','http://h.test/gone','http://h.test/gone','broken',
    '2027-01-02T14:43:44Z',1.79890102464301276201e+09,'0d70f0797ccf3581','http://h.test/');
CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, targets TEXT, started REAL,
    total INTEGER, broken INTEGER, unverified INTEGER);
INSERT INTO runs VALUES(1,'f01cc3c8a31c8a82',1.79890102463834333423e+09,2,1,0);
CREATE TABLE salt (value BLOB);
INSERT INTO salt VALUES(X'F635418886243B80DA342F758BECF729');
"""


def test_a_state_file_of_format_1_opens_whole(other, monkeypatch):
    with contextlib.closing(sqlite3.connect("s.db")) as database:
        database.executescript(FORMAT_1)
    monkeypatch.setenv("http_proxy", other / "")
    with linkcheck.Run(["http://h.test/"], linkcheck.load_options({"state": "s.db"})) as opened:
        assert opened.open_store().load_page("http://h.test/").links == ["http://h.test/gone"]
    other["http://h.test/"] = links("/gone")
    report = check("http://h.test/", state="s.db")
    assert [run.broken for run in report.trend] == [1, 1]
    (result,) = report.problems
    assert result.url == "http://h.test/gone"
    assert result.new is False
    assert result.since == "2027-01-02T14:43:44Z"
    assert result.sources == [("http://h.test/", 1, 1, "a", "link", None)]


# What 2.0 wrote while it mirrored the site of `as_release_2_left_it`, with the times made recent.
FORMAT_2 = r"""
PRAGMA application_id = 1282304835; PRAGMA user_version = 2;
CREATE TABLE facts (key TEXT PRIMARY KEY, asked TEXT, run INTEGER, checked REAL, response TEXT);
INSERT INTO facts VALUES('http://h.test/','51ecde8f0da658bc',1,strftime('%s'),'{"status": 200,
    "location": null, "covers": 3, "condition": ["If-None-Match", "\"4147141494\""], "saved": 94}');
INSERT INTO facts VALUES('http://h.test/gone','51ecde8f0da658bc',1,strftime('%s'),'{"status": 404,
    "location": null, "covers": 3, "condition": null, "saved": null}');
INSERT INTO facts VALUES('http://far.test/','51ecde8f0da658bc',1,strftime('%s'),'{"status": 200,
    "location": null, "covers": 0, "condition": null, "saved": null}');
INSERT INTO facts VALUES('http://h.test/d/index.html','51ecde8f0da658bc',1,strftime('%s'),
    '{"status": 200, "location": null, "covers": 3, "condition": ["If-None-Match",
    "\"869321424\""], "saved": 3}');
CREATE TABLE pages (key TEXT PRIMARY KEY, links TEXT, places BLOB, markup BLOB, rest TEXT);
INSERT INTO pages VALUES('http://h.test/','http://h.test/gone
http://h.test/d/index.html
http://far.test/',X'010000000200000003000000010000000100000001000000',
    X'6100610061000000006C696E6B006C696E6B006C696E6B','{"kind": "html", "anchors": [],
    "sheets": [], "padded": [], "assets": [], "refresh": null, "title": "", "traits": [],
    "fingerprints": ["431fd529a4f855d2", "431fd529a4f855d2", "431fd529a4f855d2"], "text": ""}');
INSERT INTO pages VALUES('http://h.test/d/index.html','',X'',X'','{"kind": "html", "anchors": [],
    "sheets": [], "padded": [], "assets": [], "refresh": null, "title": "", "traits": [],
    "fingerprints": [], "text": ""}');
CREATE TABLE problems (targets TEXT, url TEXT, link TEXT, verdict TEXT, since TEXT, seen REAL,
    reach TEXT, pages TEXT, PRIMARY KEY (targets, url));
INSERT INTO problems VALUES('f01cc3c8a31c8a82','http://h.test/gone','http://h.test/gone','broken',
    '2027-01-04T20:05:05Z',strftime('%s'),'7b49d57b8835216a','http://h.test/');
CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, targets TEXT, started REAL,
    total INTEGER, broken INTEGER, unverified INTEGER, signed_in INTEGER);
INSERT INTO runs VALUES(1,'f01cc3c8a31c8a82',strftime('%s'),4,1,0,0);
CREATE TABLE salt (value BLOB);
INSERT INTO salt VALUES(X'59FF9EACB4DEB213CDB473E865A120E7');
"""
PAGE_OF_RELEASE_2 = links("/gone", "/d/index.html", "http://far.test/")


@pytest.fixture
def as_release_2_left_it(other, monkeypatch):
    """A mirror with its state, a baseline, and the proxy that serves their unchanged site."""
    write({"m/h.test/index.html": PAGE_OF_RELEASE_2, "m/h.test/d/index~a605e5cf576e.html": "old"})
    heading = "# Known link problems, as PAGE LINK. Delete a line to have it fail again."
    write({"known.txt": f"{heading}\n\n/ /gone\n", "m/.linkcheck/state.db": ""})
    with contextlib.closing(sqlite3.connect("m/.linkcheck/state.db")) as database:
        database.executescript(FORMAT_2)
    monkeypatch.setenv("http_proxy", other / "")
    other["http://h.test/"] = tagged(PAGE_OF_RELEASE_2)
    other["http://h.test/d/index.html"] = tagged("old")
    return other


@pytest.mark.parametrize("options", [{"state": "m/.linkcheck/state.db"}, {"mirror": "m"}])
def test_a_state_file_of_format_2_keeps_its_history_and_its_cache(as_release_2_left_it, options):
    report = crawl("http://h.test/", **options)
    (result,) = report.problems
    assert (result.url, result.new) == ("http://h.test/gone", False)
    assert (result.since, [run.broken for run in report.trend]) == ("2027-01-04T20:05:05Z", [1, 1])
    assert result.sources == [("http://h.test/", 1, 1, "a", "link", None)]
    fetched = {r.target for r in as_release_2_left_it.log if "if-none-match" not in r.headers}
    assert fetched <= {"http://h.test/", "http://h.test/gone"}  # A problem's page is read again.


def test_a_mirror_of_release_2_loses_no_file_and_gains_plain_names(as_release_2_left_it):
    check("http://h.test/", mirror="m")
    names = "index.html", "d/index.html", "d/index~a605e5cf576e.html"
    texts = [Path("m/h.test", name).read_text() for name in names]
    assert texts == [PAGE_OF_RELEASE_2, "old", "old"]


def test_a_baseline_of_release_2_still_excuses(as_release_2_left_it):
    report = check("http://h.test/", baseline="known.txt", external="ignore")
    assert report.is_ok and report.pages["http://h.test/gone"].reason == "baseline"


def test_a_dead_link_that_is_excused_is_not_fixed():
    write({"a.md": "[x](gone.md)"})
    check("a.md", state="s.db")
    write({"a.md": f"[x](gone.md) {IGNORE}"})
    assert check("a.md", state="s.db").fixed == []
    write({"a.md": f"[x](#top) [y](one.md) {IGNORE}"})
    assert check("a.md", state="s.db").fixed == ["gone.md"]


def test_the_history_holds_however_a_target_is_typed():
    write({"docs/a.md": "[x](gone.md)"})
    check("docs", state="s.db")
    assert not check("./docs", state="s.db").has_news
    write({"docs/a.md": "No link."})
    assert len(check(os.path.abspath("docs"), state="s.db").fixed) == 1


def test_history_tells_new_from_old_and_fixed(site):
    site["/"] = links("/stays", "/mended", "/removed", "#mended")
    first = check(site / "/", state="s.db")
    site["/"] = links("/stays", "/mended", "/new", "#mended") + "<p id=mended>"
    site["/mended"] = "ok"
    second = check(site / "/", state="s.db")
    assert [(r.url, r.new) for r in second.problems] == [
        (site / "/new", True),
        (site / "/stays", False),
    ]
    assert second.problems[1].since == first.pages[site / "/stays"].since
    assert second.fixed == [site / "/#mended", site / "/mended", site / "/removed"]
    assert [run.broken for run in second.trend] == [4, 2]


@pytest.mark.parametrize(
    ("answer", "options"),
    [(reply(500), {}), (None, {"depth": 0}), (None, {"exclude": "gone"}), (None, {"max_urls": 1})],
)
def test_a_problem_that_was_out_of_sight_is_neither_fixed_nor_new(site, answer, options):
    site["/"] = links("/a")
    site["/a"] = in_turn(*filter(None, [links("/gone"), answer]), links("/gone"))
    crawl(site / "/", state="s.db")
    assert crawl(site / "/", state="s.db", **options).fixed == []
    assert crawl(site / "/", state="s.db").pages[site / "/gone"].new is False


def test_a_page_that_was_held_back_fixes_nothing_and_keeps_its_baseline(site):
    site["/"], site["/a?1"] = links("/a"), links("/gone")
    site["/a"] = in_turn(links("?1"), "<meta name=robots content=nofollow>" + links("?1"))
    reports = [crawl(site / "/", state="s.db", write_baseline="known.txt") for _ in range(2)]
    assert (reports[1].pages[site / "/a?1"].reason, reports[1].fixed) == ("nofollow", [])
    assert "/a?1 /gone" in Path("known.txt").read_text()


def test_a_page_that_was_not_read_fixes_nothing_and_keeps_its_baseline(site):
    site["/"] = in_turn(links("/admin/", "/old", "/3"), links("/admin/"))
    site["/admin/"], site["/old"] = links("/1"), links("/2")
    crawl(site / "/", state="s.db", write_baseline="known.txt")
    report = crawl(site / "/", state="s.db", write_baseline="known.txt", username="ann")
    assert report.fixed == [site / "/3"]
    assert Path("known.txt").read_text().endswith("\n\n/admin/ /1\n/old /2\n")


def test_a_known_dead_link_is_new_on_one_more_page_and_not_on_one_fewer(site):
    site["/"], news = links("/a", "/gone"), []
    for page in "ok", "ok", links("/gone"), links("/gone"), "ok":
        site["/a"] = page
        news += [result.new for result in crawl(site / "/", state="s.db").problems]
    assert news == [True, False, True, False, False]


@pytest.mark.parametrize(
    ("changes", "is_fixed"),
    [
        ({"/a": "The link has been removed"}, True),
        ({"/gone": "ok"}, True),
        ({"/gone": reply(429)}, False),
        ({"/a": reply(403)}, False),
        ({"/a": redirect("/login", 302), "/login": "ok"}, False),
        ({"/": "The link to its page has been removed"}, False),
    ],
)
def test_fixed_means_that_the_link_works_or_its_page_was_read_without_it(site, changes, is_fixed):
    site["/"], site["/a"] = links("/a"), links("/gone")
    crawl(site / "/", state="s.db")
    site.routes.update(changes)
    assert crawl(site / "/", state="s.db").fixed == [site / "/gone"] * is_fixed


def test_a_link_in_doubt_that_dies_is_news(site, other):
    site["/"] = links(other / "/")
    other["/"] = in_turn(reply(403), reply(404), reply(403), reply(404))
    news = [check(site / "/", state="s.db").has_news for _ in range(4)]
    assert news == [True, True, False, False]


@linux_only
def test_news_that_could_not_be_printed_stays_new(site):
    with open("/dev/full", "wb") as full:
        command = [sys.executable, SCRIPT, site / "/", "--state", "s.db", "--when", "change"]
        assert subprocess.run(command, stdout=full).returncode == 2
    assert check(site / "/", state="s.db").has_news


def test_a_redirect_that_no_longer_fails_is_not_fixed(site):
    site["/"], site["/old"] = links("/old"), redirect("/")
    check(site / "/", state="s.db", fail_on="redirect")
    assert check(site / "/", state="s.db").fixed == []


def test_a_run_that_ended_is_not_resumed(site):
    site["/"], site["/login"] = in_turn(redirect("/login"), "ok"), "ok"
    assert [check(site / "/", state="s.db", resume=True).exit_status for _ in range(2)] == [2, 0]


def test_old_runs_and_their_facts_are_pruned(site, monkeypatch):
    monkeypatch.setattr(linkcheck, "RUNS_KEPT", 2)
    site.fallback = "ok"
    for n in range(5):
        site["/"] = links(f"/{n}")
        crawl(site / "/", state="s.db")
    with contextlib.closing(sqlite3.connect("s.db")) as database:
        counts = [
            database.execute(f"SELECT count(*) FROM {t}").fetchone() for t in ("runs", "pages")
        ]
    assert counts == [(2,), (3,)]


# == Scope, verdicts and the crawl =================================================================


@pytest.mark.parametrize("internal", ["ignore", "check", "follow"])
@pytest.mark.parametrize("external", ["ignore", "check", "follow"])
def test_policies(site, other, internal, external):
    site["/"], site["/1"], other["/1"] = links("/1", other / "/1"), links("/2"), links("/2")
    check(site / "/", internal=internal, external=external)
    reach = {"ignore": [0, 0], "check": [1, 0], "follow": [1, 1]}
    hits = [[server.hits("/1"), server.hits("/2")] for server in (site, other)]
    assert hits == [reach[internal], reach[external]]


@pytest.mark.parametrize(
    ("prefix", "covered"),
    [("h.test", "abc"), ("https://H.test/docs/", "ab"), ("h.test:81", "c"), ("/docs", "abd")],
)
def test_prefixes_match_whole_hosts_and_segments(prefix, covered):
    urls = (
        "http://h.test/docs",
        "http://h.test/docs/x",
        "http://h.test:81/docs2",
        "http://h.test.x/docs",
    )
    covers = linkcheck.Prefixes([prefix], "--ignore").covers
    assert "".join(name for name, url in zip("abcd", urls) if covers(url)) == covered


def test_each_redirect_hop_passes_the_policy(site, other):
    site["/"] = links("/out", "/in")
    site["/out"] = redirect(other / "/")
    site["/in"] = redirect("/x")
    report = crawl(site / "/", external="ignore", exclude="/x$")
    assert [r.reason for r in report.results] == [None, "excluded", "ignored"]
    assert (other.log, site.hits("/x")) == ([], 0)


def test_no_redirects_max_redirects_and_include(site):
    site["/"], site["/a"], site["/b"] = links("/a", "/other"), redirect("/b"), redirect("/c")
    first = check(site / "/", no_redirects=True, include="/a$").pages
    assert (first[site / "/a"].status, first[site / "/a"].moved_to) == (301, site / "/b")
    assert (first[site / "/other"].reason, site.hits("/b")) == ("excluded", 0)
    reasons = [check(site / "/a", max_redirects=n).results[0].reason for n in (1, 2)]
    assert reasons == ["redirect-loop", "status"]


def test_stylesheets_are_read_and_other_pages_are_not(site, other):
    site["/"] = f'<link rel=stylesheet href="{other / "/a.css"}">' + links("/page", "/plain.css")
    other["/a.css"] = reply(200, '@import "b.css";', "text/css")
    other["/b.css"] = site["/plain.css"] = reply(200, "a{b:url(gone)}", "text/css")
    site["/page"] = links("/deep")
    report = check(site / "/")
    assert broken(report) == [other / "/gone"] and "not followed (-r)" in report.statistics()[3]


@pytest.mark.parametrize(
    ("answer", "inside", "outside"),
    [
        (reply(401), "broken status", "unverified refused"),
        (reply(999), "broken status", "unverified refused"),
        (reply(429), "unverified rate-limit", "unverified rate-limit"),
        (reply(410), "broken status", "broken status"),
        (redirect("/users/Sign_In?to=x", 302), "unverified login", "unverified login"),
        (redirect("/blog/login-tips"), None, None),
    ],
)
def test_verdicts_at_home_and_abroad(site, other, answer, inside, outside):
    site["/"], site["/x"], other["/x"] = links("/x", other / "/x"), answer, answer
    site.fallback = other.fallback = "ok"
    found = problems(check(site / "/", retries=0))
    assert (found.get(site / "/x"), found.get(other / "/x")) == (inside, outside)


@pytest.mark.parametrize(
    ("accept", "left"),
    [
        ("anchor", "connect refused status"),
        ("connect, refused", "anchor status"),
        ("400-499, Connect", "anchor"),
    ],
)
def test_reasons_may_be_accepted_like_statuses(site, other, closed_port, accept, left):
    site["/"] = links("#no", "/gone", other / "/", f"http://127.0.0.1:{closed_port}/")
    other["/"] = reply(403)
    reasons = [result.reason for result in check(site / "/", accept=accept).problems]
    assert sorted(reasons) == left.split()


@pytest.mark.parametrize(
    ("path", "to", "verdict"),
    [
        ("/blog/post", "/", "unverified soft-404"),
        ("/en/blog/post", "/en/", "unverified soft-404"),
        ("/index.html", "/", None),
        ("/blog/post", "/?p=1", None),
        ("/blog/post", "/posts/1", None),
    ],
)
def test_a_deep_link_that_falls_to_another_sites_home_is_unverified(site, other, path, to, verdict):
    site["/"], other[path], other[to] = links(other / path), redirect(to), "ok"
    assert problems(check(site / "/")).get(other / path) == verdict


@pytest.mark.parametrize("mark", ["role=button", "ONCLICK=go()", "data-remote=true"])
def test_the_anchor_or_406_of_a_control_for_a_script_is_unverified(site, mark):
    controls = "".join(
        f"<a href={href} {mark}>Go</a>" for href in ("#tab", "/js", "/gone", "#both")
    )
    site["/"], site["/js"] = controls + links("#both"), reply(406)
    assert problems(check(site / "/")) == {
        site / "/#tab": "unverified script",
        site / "/js": "unverified script",
        site / "/gone": "broken status",
        site / "/#both": "broken anchor",
    }


@pytest.mark.parametrize(
    ("content", "verdict"), [("", "unverified script"), ("Some text. " * 30, "broken anchor")]
)
def test_an_anchor_on_a_page_that_a_script_draws_is_unverified(site, content, verdict):
    site["/"], site["/a"] = links("/a#x"), f"<div id=app>{content}</div><script>draw()</script>"
    assert problems(check(site / "/")) == {site / "/a#x": verdict}


UPGRADE = "upgrade-insecure-requests"


@pytest.mark.parametrize(
    ("head", "headers", "blocked"),
    [
        ("", [], ["a.css", "a.js", "frame"]),
        (f"<meta http-equiv=Content-Security-Policy content={UPGRADE}>", [], []),
        ("", [f"Content-Security-Policy: default-src *; {UPGRADE}"], []),
    ],
)
def test_what_browsers_block_on_an_https_page_is_broken(
    secure, certificate, head, headers, blocked
):
    page = (
        "<script src=@a.js></script><link rel=stylesheet href=@a.css><iframe src=@frame></iframe>"
    )
    page += "<img src=@a.png><a href=@page><link rel=canonical href=@page>"
    secure["/"] = reply(200, head + page.replace("@", "Http://h.test/"), headers=headers)
    report = check(secure / "/", ca_file=certificate, external="ignore")
    assert problems(report) == {f"http://h.test/{name}": "broken mixed-content" for name in blocked}


def test_a_scheme_one_slip_from_http_is_a_bad_url(site):
    slips = [f"{scheme}://h.test/" for scheme in ("htp", "htps", "httpss", "ttps", "htpts")]
    site["/"] = links(*slips, "ftp://h.test/", "ssh://h.test/")
    assert problems(check(site / "/")) == dict.fromkeys(slips, "broken bad-url")


def test_a_site_behind_a_login_does_not_pass(site, other):
    site["/"] = redirect(other / "/sso/start")
    other["/sso/start"] = redirect("/form")
    other["/form"] = links("/x")
    report = crawl(site / "/")
    assert (report.exit_status, problems(report)) == (2, {site / "/": "unverified login"})


@pytest.mark.parametrize(
    ("paths", "walled"),
    [
        ("/a /login /form", True),
        ("/sso/a /login", True),
        ("/a /sso /a/", False),
        ("/login /sso", False),
        ("/sso/a /v2/sso/a", False),
    ],
)
def test_a_chain_through_a_sign_in_is_a_wall_unless_it_comes_back(site, paths, walled):
    *hops, end = paths.split()
    site.routes.update({path: redirect(to) for path, to in zip(hops, [*hops[1:], end])})
    site[end] = "ok"
    assert (check(site / hops[0]).results[0].reason == "login") == walled


def test_pages_beyond_the_depth_are_not_read(site):
    site["/"], site["/a"], site["/big"] = links("/a"), links("/big"), "x" * 9999
    assert problems(crawl(site / "/", depth=1, max_page_size=999)) == {}


def test_anchors(site, other):
    sound = "#", "#TOP", "#:~:text=a", "#ø:~:text=a", "#/a", "#!a", "#%C3%B8", "/old#a", "/own#no"
    site["/"] = '<p id="ø">' + links(*sound, "/f.pdf#no", "#Ø", "/old#no", other / "/#no")
    site["/old"], site["/own"], site["/new"] = redirect("/new"), redirect("/new#a"), "<a name=a>"
    site["/f.pdf"], other["/"] = reply(200, "%PDF", "application/pdf"), "ok"
    assert broken(check(site / "/")) == [site / "/#%C3%98", site / "/old#no"]
    assert other / "/#no" in broken(check(site / "/", anchors="all"))
    assert check(site / "/", anchors="none").is_ok and check(site / "/", exclude="#").is_ok


def test_a_range_of_lines_needs_both_its_ends():
    write({"a.html": "<a id=3></a><a id=7></a>" + links("#3-7", "#3-8")})
    assert broken(check("a.html")) == ["a.html#3-8"]


def test_an_anchor_wanted_after_its_page_went_unread_is_still_checked(site, other):
    asked = threading.Event()
    site["/"], site["/late"] = links(other / "/", "/late"), after(asked, links(other / "/#no"))
    other["/"] = lambda request: asked.set() or "ok"
    assert broken(crawl(site / "/", anchors="all")) == [other / "/#no"]


def test_strict_blames_only_the_padded_occurrences(site):
    site["/"], site["/ok"] = links("/ok", " /ok"), "ok"
    (result,) = check(site / "/", strict=True).problems
    assert (result.reason, [source.line for source in result.sources]) == ("whitespace", [2])


def test_a_start_url_that_moves_late_still_decides_what_is_internal(site, other):
    first_read = threading.Event()
    site["/fast"] = lambda request: first_read.set() or links(other / "/page")
    site["/slow"] = after(first_read, redirect(other / "/"))
    other["/"] = "ok"
    other["/page"] = links("/gone")
    assert broken(crawl(site / "/fast", site / "/slow", external="ignore")) == [other / "/gone"]


def test_a_self_nesting_path_ends(site):
    site.fallback = links("more/")
    assert problems(crawl(site / "/")) == {site / ("/more" * 5 + "/"): "unverified trap"}


@pytest.mark.parametrize("option", [{"max_urls": 20}, {"max_time": 0.2}])
def test_an_endless_calendar_ends_at_a_limit_that_is_named(site, option):
    site.fallback = lambda request: links(f"/{int(request.target[1:]) + 1}")
    report = crawl(site / "/0", max_variants=10**6, **option)
    assert (report.complete, report.exit_status) == (False, 2)
    assert linkcheck.flag_of(*option) in report.shortfall
    assert f"under {site.host}/" in report.shortfall


def sequential_crawl(pages, most):
    """Return the depth of each URL and whether it is alive."""
    found, queue, read = {}, deque([("/", 0)]), set()
    while queue:
        path, depth = queue.popleft()
        chain = [path]
        while isinstance(pages.get(chain[-1]), str) and chain[-1] not in chain[:-1]:
            chain.append(pages[chain[-1]])
        alive = isinstance(pages.get(chain[-1]), list)
        found.setdefault(path, (depth, alive))
        if alive and depth <= most and chain[-1] not in read:
            read.add(chain[-1])
            queue += [(target, depth + 1) for target in pages[chain[-1]]]
    return found


@pytest.mark.parametrize("seed", range(12))
def test_any_order_of_answers_matches_a_sequential_crawl(site, monkeypatch, seed, no_controls):
    pages, pick, add = random_site(site, seed), random.Random(seed), linkcheck.Scheduler.add

    def add_late(scheduler, job, internal):
        add(scheduler, job, internal)
        pick.shuffle(scheduler.host(job.url).queue)

    monkeypatch.setattr(linkcheck.Scheduler, "add", add_late)
    results = crawl(site / "/", depth=seed % 6, per_host=2, anchors="none").results
    found = {r.url[len(site / "") :]: (r.depth, r.verdict == "ok") for r in results}
    assert found == sequential_crawl(pages, seed % 6)
    assert len(site.log) == len({request.target for request in site.log})


# == Live sites ====================================================================================


def titled(title, *urls):
    return f"<title>{title}</title>" + links(*urls)


def word(number):
    """A word of its own for each number, as real articles have."""
    return "".join("abcdefghij"[int(digit)] for digit in str(number)) + "ing"


def query_of(request):
    return dict(urllib.parse.parse_qsl(request.target.partition("?")[2]))


def shop(request):
    chosen = query_of(request)
    filters = ({**chosen, name: value} for name in "abcdef" for value in ("red", "big", "old"))
    queries = [urllib.parse.urlencode(sorted(each.items())) for each in filters]
    return titled(" ".join(chosen.values()), *(f"/x?{query}" for query in queries), "/gone")


def calendar(request):
    day = datetime.date(*map(int, re.findall(r"\d+", request.target) or (2027, 1, 1)))
    days = [day + datetime.timedelta(step) for step in (-1, 1)]
    return titled(f"{day:%A %d %B %Y}", *(f"/x/{each:%Y/%m/%d}/" for each in days), "/gone")


def session_ids(request):
    sid = f"{zlib.crc32(request.target.encode()):032x}"
    return titled("Home", f"/x?sid={sid}", f"/y?sid={sid}", f"/z;jsessionid={sid}", "/gone")


def list_whose_rows_carry_its_query(request):
    if not request.target.startswith("/x?") and request.target != "/x":
        return titled(request.target.split("/")[2])
    query = urllib.parse.quote(request.target[3:] or "a=0", safe="")
    return shop(request) + links(*(f"/row/{n}/?filters={query}" for n in range(30)))


def calendar_with_an_id(request):
    month = int(query_of(request).get("month", 0))
    return titled(f"Month {month}", f"/x?cal_id=3&month={month + 1}", "/gone")


@pytest.mark.parametrize(
    "endless", [shop, list_whose_rows_carry_its_query, calendar, calendar_with_an_id, session_ids]
)
def test_an_endless_site_ends_complete(site, endless):
    site["/"], site["/gone"], site.fallback = links("/x"), reply(404), endless
    report = crawl(site / "/", max_variants=20, max_urls=400)
    assert (report.complete, broken(report)) == (True, [site / "/gone"])
    assert f"--max-variants ended {site / '/'}" in report.statistics()[3]
    assert {r.reason for r in report.results} == {None, "status", "variant"}


def test_an_endless_calendar_is_one_result_and_a_pager_beside_it_is_read_in_full(site):
    site["/"], site.fallback = links("/x?month=0", "/b?page=0"), calendar_with_an_id
    site["/gone"], site["/b?page=30"] = "ok", reply(404)
    for n in range(30):
        site[f"/b?page={n}"] = titled("Thread", f"/b?page={n + 1}") + word(n)
    report = crawl(site / "/", max_variants=5)
    assert problems(report) == {
        site / "/b?page=30": "broken status",
        site / "/x?*": "unverified variant",
    }
    assert report.pages[site / "/x?*"].detail == "1 more address not requested"
    levels = "broken", "unverified"
    runs = [crawl(site / "/x?month=0", max_variants=5, fail_on=level) for level in levels]
    assert [each.exit_status for each in runs] == [0, 1]


OUTAGES = {
    "503": reply(503),
    "521": reply(521),
    "404": reply(404),
    "maintenance": titled("Back soon") + "Down for maintenance",
    "notice": reply(200, "Back soon", "text/plain"),
}


def serve_with_outage(site, trouble, repeats):
    """Six chains of pages, of which one ends in a dead link. The site goes down half way, and comes
    back once it has been asked `repeats` times for pages that it had served.
    """
    served, asked_again = set(), []

    def page(request):
        if len(served) >= 24 and len(asked_again) < repeats:
            asked_again.extend(served & {request.target})
            return trouble
        if request.target == "/gone":
            return reply(404)
        served.add(request.target)
        n = int(request.target[1:])
        return titled(word(n), *[n + 6] * (n < 42), *["/gone"] * (n == 47))

    site["/"], site.fallback = links(*range(6)), page


@pytest.mark.parametrize("name", OUTAGES)
def test_what_was_answered_during_an_outage_is_asked_again(site, name):
    serve_with_outage(site, OUTAGES[name], repeats=3)
    report = crawl(site / "/", mirror="m")
    assert (problems(report), report.complete) == ({site / "/gone": "broken status"}, True)
    texts = [path.read_text() for path in mirrored(site).values()]
    assert len(texts) == 49 and "Back soon" not in "".join(texts)


@pytest.mark.parametrize("name", OUTAGES)
def test_an_outage_that_lasts_condemns_nothing_and_can_be_resumed(site, monkeypatch, name):
    monkeypatch.setattr(linkcheck, "PATIENCE", 0.05)
    serve_with_outage(site, OUTAGES[name], repeats=10**6)
    report = crawl(site / "/", state="s.db")
    assert (broken(report), report.exit_status) == ([], 2)
    serve_with_outage(site, None, repeats=0)
    assert broken(crawl(site / "/", state="s.db", resume=True)) == [site / "/gone"]


def test_an_outage_that_redirects_to_a_notice_is_asked_again(site):
    site["/notice"] = titled("Back soon")
    serve_with_outage(site, redirect("/notice", 302), repeats=3)
    assert broken(crawl(site / "/")) == [site / "/gone"]


def test_a_notice_that_ends_a_single_chain_of_pages_is_an_outage(site):
    asked = Counter()

    def page(request):
        n = int(request.target[1:])
        asked[n] += 1
        if asked[25] and sum(asked.values()) < 29:
            return redirect("/notice", 302)
        return titled(word(n), n + 1 if n < 30 else "/gone")

    site["/notice"], site["/gone"], site.fallback = titled("Back soon"), reply(404), page
    assert broken(crawl(site / "/0")) == [site / "/gone"]


def test_the_links_of_an_outages_notice_are_retracted_with_it(site):
    site["/logo.png"] = reply(404)
    serve_with_outage(site, titled("Back soon") + "<img src=/logo.png>", repeats=3)
    assert problems(crawl(site / "/")) == {site / "/gone": "broken status"}
    assert site.hits("/logo.png")


def test_an_outage_is_seen_on_a_site_that_answers_not_modified(site):
    site["/"], site.fallback = tagged(titled("Home", *range(8))), "Page"
    assert crawl(site / "/", state="s.db").is_ok
    site["/"] = in_turn(b"HTTP/1.1 304 X\r\n\r\n", reply(404), b"HTTP/1.1 304 X\r\n\r\n")
    site.fallback = lambda request: reply(404) if site.hits("/") < 4 else "Page"
    site.log[:] = [site.log[0]]
    assert crawl(site / "/", state="s.db", per_host=1).is_ok and site.hits("/") > 3


def test_an_outage_that_redirects_to_the_home_page_retracts_none_of_its_links(site):
    serve_with_outage(site, redirect("/", 302), repeats=3)
    site["/"], site["/dead"] = links("/dead", *range(6)), reply(404)
    assert broken(crawl(site / "/")) == [site / "/dead", site / "/gone"]


def test_a_control_that_redirects_unlike_any_other_answer_is_no_outage(site):
    dead = [f"/gone{n}" for n in range(12)]
    site["/"], site["/p"] = titled("Home", "/p"), in_turn(titled("List", *dead), redirect("/", 302))
    report = crawl(site / "/")
    assert report.complete and site.hits("/p") <= 4 and len(broken(report)) == 12


def test_one_page_that_keeps_changing_is_no_overload(site):
    numbers = itertools.count()
    site["/"], site["/quote"] = links(*range(5)), lambda request: word(next(numbers))
    site.fallback = redirect("/quote", 302)
    assert crawl(site / "/").is_ok and site.hits("/2") == 1


def test_a_stylesheet_is_no_control():
    watch = linkcheck.OutageWatch()
    for url in "http://a.test/", "http://a.test/style.css":
        watch.note(linkcheck.Job(url), PAGE)
    assert watch.job().url == "http://a.test/"


def test_a_control_has_the_cookie_that_the_start_page_renewed(site):
    site["/"] = reply(200, titled("Home", *range(6)), headers=["Set-Cookie: sid=new"])
    site.fallback = titled("Item")
    crawl(site / "/", cookies=cookie_file(), no_login_check=True)
    assert [r.headers["cookie"] for r in site.log if r.target == "/"] == ["sid=good", "sid=new"]


def test_a_folders_index_is_sound_though_it_is_the_folders_stand_in(site):
    site.catches_all = True
    site["/"] = links("/doc/index.html", "/doc/setup.html", "/doc/gone.html")
    site["/doc/setup.html"] = titled("Setup", "/")
    site.fallback = lambda r: titled("Manual", "/") if "/doc/" in r.target else reply(404)
    assert problems(crawl(site / "/")) == {site / "/doc/gone.html": "unverified soft-404"}


def test_a_start_urls_spent_token_is_no_outage(site):
    site["/?token=s3cret"], site["/bad"] = in_turn(links("/bad"), reply(403)), reply(500)
    report = check(site / "/?token=s3cret")
    assert problems(report) == {site / "/bad": "broken status"} and report.complete
    assert site.hits("/?token=s3cret") == 2


def test_a_control_that_has_itself_gone_is_no_outage(site):
    dead = [f"/gone{n}" for n in range(12)]
    site["/"], site["/p"] = titled("Home", "/p"), in_turn(titled("List", *dead), reply(404))
    report = crawl(site / "/")
    assert report.complete and set(broken(report)) == {site / path for path in dead}


def test_a_maintenance_page_on_a_small_site_fixes_nothing(site, monkeypatch):
    monkeypatch.setattr(linkcheck, "PATIENCE", 0.05)
    home, notice = titled("Home", "/p"), titled("Back soon")
    site["/"], site["/p"] = home, titled("List", "/gone")
    assert broken(crawl(site / "/", state="s.db")) == [site / "/gone"]
    site["/"], site["/p"] = in_turn(home, notice), notice
    report = crawl(site / "/", state="s.db")
    assert (report.fixed, report.exit_status) == ([], 2)


def test_a_page_with_a_session_in_its_address_is_not_new_every_night(site):
    site.fallback = lambda request: links("/gone") if "sid" in request.target else reply(404)
    news = []
    for night in range(3):
        site["/"] = links(f"/p?sid={night}")
        news += [result.new for result in crawl(site / "/", state="s.db").problems]
    assert news == [True, False, False]


@pytest.mark.parametrize("status", [403, 500])
def test_a_rate_limiter_is_outwaited_whatever_it_answers(monkeypatch, status):
    served = [-9.0]

    def limiter(url, now):
        if now - served[-1] < 0.2:
            return linkcheck.Response(status), 0.05
        served.append(now)
        return OK

    answers, starts = simulate(monkeypatch, numbered(100), limiter, internal=True)
    assert set(answers.values()) == {200} and len(starts) < 250


def test_an_offer_of_safe_keeps_an_escaped_route_as_it_is(site):
    site["/"] = links("/i?route=%2Fserver%2Fsql", "/i?route=%2Fserver%2Fdrop")
    offers = check(site / "/", username="ann:s3cret").statistics()
    assert sum("  --safe " in line for line in offers) == 2


def test_pagination_and_a_wiki_among_its_histories_are_read_to_the_end(site):
    def wiki(request):
        n, is_history = int(query_of(request)["id"]), "rev" in request.target
        histories = (f"/w?id={n}&rev={rev}" for rev in range(3))
        return titled("History") if is_history else titled(word(n), *histories, f"/w?id={n + 1}")

    site["/"], site["/w?id=40"], site.fallback = links("/b?page=0", "/w?id=0"), reply(404), wiki
    for n in range(40):
        site[f"/b?page={n}"] = titled(word(99 + n), f"/b?page={n + 1}", f"/post?id={n}")
        site[f"/post?id={n}"] = "ok"
    site["/b?page=40"] = reply(404)
    assert broken(crawl(site / "/", max_variants=5)) == [site / "/b?page=40", site / "/w?id=40"]


def test_pagination_is_read_to_the_end_where_the_posts_are_of_its_family(site):
    site["/"] = links("/?paged=0")
    for n in range(40):
        site[f"/?paged={n}"] = titled(f"Blog, page {n}", f"/?paged={n + 1}", f"/?p={n}")
        site[f"/?p={n}"] = titled(word(n))
    assert broken(crawl(site / "/", max_variants=5)) == [site / "/?paged=40"]


def test_resuming_while_the_site_is_down_condemns_nothing(monkeypatch):
    monkeypatch.setattr(linkcheck, "PATIENCE", 0)
    with Site() as site:
        site["/"], site.fallback = links(*range(30)), [reply()]
        check(site / "/", state="s.db", max_urls=5)
    report = check(site / "/", state="s.db", resume=True)
    assert (broken(report), report.exit_status) == ([], 2)


def test_what_a_page_outside_the_family_links_to_is_always_checked(site):
    site["/"], site.fallback = links(*(f"/x?{n}" for n in range(30))), "the same"
    assert crawl(site / "/", max_variants=1).summary["ok"] == 31


@pytest.mark.parametrize("staging", [False, True])
def test_a_nofollow_page_spawns_no_queries_unless_the_start_is_marked_too(site, staging):
    mark = '<meta name=ROBOTS content="noindex, nofollow">'
    site["/"] = mark * staging + links("/a", "/b")
    site["/a"], site["/b"] = mark + links("/a?1", "/a?2", "/gone"), links("/a?2")
    want = ["/a?1"] * staging + ["/a?2", "/gone"]
    assert broken(crawl(site / "/")) == [site / path for path in want]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (["noindex, NoFollow"], "nofollow"),
        (["none"], "nofollow"),
        (["nofollow", "noarchive"], "nofollow"),
        (["noindex"], "status"),
        (["googlebot: nofollow"], "status"),
    ],
)
def test_a_header_may_mark_a_page_nofollow(site, values, reason):
    headers = [f"X-Robots-Tag: {value}" for value in values]
    site["/"], site["/a"] = links("/a"), reply(200, links("/a?1"), headers=headers)
    assert crawl(site / "/").pages[site / "/a?1"].reason == reason


@pytest.mark.parametrize(
    ("fallback", "verdict"),
    [
        (lambda r: titled("Not found") + f"No {r.target} at {time.time_ns()}", "broken"),
        (lambda r: titled(r.target[1:]) + "<h1>Sorry, we couldn't find that</h1>", "broken"),
        (redirect("/404.html", 302), "broken"),
        (redirect("/", 302), "unverified"),
        (titled("Welcome", "/"), "unverified"),
    ],
)
def test_a_page_that_any_name_gives_is_a_soft_404(site, fallback, verdict):
    site.catches_all, site.fallback = True, fallback
    site["/"] = titled("Home", "/typo", "/errors", "/404.html", "/index.html") + "<img src=/logo>"
    site["/errors"], site["/404.html"] = titled("What Not Found means"), titled("Hm")
    site["/index.html"] = redirect("/")
    report = check(site / "/")
    assert problems(report) == {
        site / "/logo": "broken soft-404",
        site / "/typo": f"{verdict} soft-404",
    }
    assert sum("linkcheck-probe-" in request.target for request in site.log) == 1
    assert not any("probe" in result.url for result in report.results)


@pytest.mark.parametrize("title", ["Shop", "Not found"])
def test_one_folder_may_have_a_stand_in(site, title):
    site.catches_all = True
    site.fallback = lambda r: titled(title, "/") if "/products/" in r.target else reply(404)
    site["/"], site["/products/1"] = links("/products/1", "/products/999"), titled("Teapot", "/")
    assert problems(crawl(site / "/")) == {site / "/products/999": "unverified soft-404"}


def test_the_folders_of_a_static_site_are_not_probed(site):
    site.catches_all, site["/"] = True, links("/d/a", "/d/b")
    site["/d/a"] = site["/d/b"] = reply(200, titled("Manual"), headers=["Age: 1"])
    assert crawl(site / "/").is_ok
    assert not [request for request in site.log if "/d/linkcheck-probe-" in request.target]


def test_the_probe_stands_beside_the_start_and_obeys_robots(site):
    site.catches_all, site["/d/a"] = True, "ok"
    check(site / "/d/a")
    site["/robots.txt"] = reply(200, "User-agent: *\nDisallow: /d/link", "text/plain")
    check(site / "/d/a", robots=True)
    assert [r.target[:19] for r in site.log if "probe" in r.target] == ["/d/linkcheck-probe-"]


def test_a_soft_404_does_not_replace_a_mirrored_page(site):
    site.catches_all, site.fallback = True, titled("Not found")
    site["/"], site["/a.html"] = links("/a.html"), in_turn("precious", site.fallback)
    assert [check(site / "/", mirror="m").is_ok for _ in range(2)] == [True, False]
    assert mirrored(site)["a.html"].read_text() == "precious"


def test_a_small_page_with_a_script_is_a_page(site):
    site["/"] = (
        "<h1>Ann's teapots</h1>Write to " + links("mailto:a@b.test") + "<script>x()</script>"
    )
    assert crawl(site / "/").is_ok


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (reply(200, "{}", "application/json"), "no page"),
        ("<html><body></body></html>", "an empty page"),
        ("<noscript>Turn it on</noscript><div id=app></div><script>draw()</script>", "JavaScript"),
        ("<div id=app></div><script>draw()</script>" + links("/"), "JavaScript"),
    ],
)
def test_a_crawl_that_had_nothing_to_read_is_incomplete(site, answer, cause):
    site["/"] = answer
    assert cause in crawl(site / "/").shortfall and check(site / "/").is_ok


def test_a_crawl_whose_start_is_dead_is_incomplete_and_a_check_of_it_is_broken(site):
    assert [run(site / "/", *flags).returncode for flags in (["-r"], [])] == [2, 1]


def test_a_link_that_locks_a_wiki_page_is_held_back_without_a_login_too(site):
    site["/"] = links("/w?id=a&do=edit")
    assert check(site / "/").results[1].reason == "action"


@pytest.fixture
def no_names(monkeypatch):
    look_up = socket.getaddrinfo

    def only_addresses(name, *arguments, **options):
        if name.endswith(b".test"):
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return look_up(name, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_addresses)
    return [f"http://h{n}.test/" for n in range(3)]


def test_with_no_network_outside_links_are_unverified(site, no_names):
    site["/"] = links(*no_names)
    report = check(site / "/", write_baseline="known.txt")
    assert set(problems(report).values()) == {"unverified offline"}
    assert "--external ignore" in report.shortfall and not os.path.exists("known.txt")


def test_dead_hosts_beside_a_cached_live_one_are_broken(site, other, no_names):
    site["/"], other["/"] = links(*no_names, other / "/"), "ok"
    assert [broken(check(site / "/", state="s.db")) for _ in range(2)] == [no_names] * 2


def test_a_proxy_that_is_down_condemns_nothing(monkeypatch, closed_port):
    write({"a.md": "<http://h.test/>"})
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{closed_port}")
    report = check("a.md")
    assert problems(report) == {"http://h.test/": "unverified offline"}
    assert "proxy" in report.shortfall


def test_an_incomplete_run_fixes_nothing_resumes_and_is_no_news_again(site):
    site["/"], site["/err"] = links("/old"), reply(500)
    check(site / "/", state="s.db")
    site["/"], site["/old"] = links("/old", "/err", "/gone", "/late"), "ok"
    first = check(site / "/", state="s.db", max_urls=4)
    assert (first.fixed, first.pages[site / "/gone"].new) == ([], True)
    site["/err"] = site["/late"] = "ok"
    second = check(site / "/", state="s.db", resume=True)
    assert second.fixed == [site / "/err", site / "/old"] and site.hits("/gone") == 1
    assert [result.new for result in second.problems] == [False]


def test_a_doubt_in_a_baseline_excuses_no_death(site, other):
    site["/"], other["/"] = links(other / "/"), in_turn(reply(403), reply(403), reply(404))
    check(site / "/", write_baseline="known.txt")
    runs = [check(site / "/", baseline="known.txt", fail_on="unverified") for _ in range(2)]
    assert [report.is_ok for report in runs] == [True, False]


def test_a_disguised_e_mail_link_is_no_link(site):
    site["/"] = links("/cdn-cgi/l/email-protection#a1")
    assert check(site / "/").is_ok and len(site.log) == 1


def test_no_line_looks_better_than_its_verdict(site, closed_port):
    down = f"http://127.0.0.1:{closed_port}/"
    site["/"], site["/wiki"], site["/login"] = links("/wiki", down), redirect("/login", 302), "ok"
    lines = run(site / "/", "--print-all").stdout.splitlines()
    assert sorted(lines) == [f"200: {site / '/'}", f"connect: {down}", f"login: {site / '/wiki'}"]
    run(down, "-o", "dead.lst")
    assert Path("dead.lst").read_text() == f"connect: {down}\n"


# == Baselines and hints ===========================================================================


def test_a_baseline_excuses_old_occurrences_on_any_origin(site, other):
    site["/"], site["/two"] = links("/old", "/two", "#lost", "/paid"), "ok"
    assert crawl(site / "/", write_baseline="known.txt").is_ok
    other["/"], other["/two"] = "\n" + links("/old", "/two", "#lost"), "ok"
    done = run(other / "/", "-r", "--baseline", "known.txt")
    assert (done.returncode, done.stdout) == (0, "") and "1 baseline entry no longer" in done.stderr
    other["/two"] = links("/old")
    (result,) = crawl(other / "/", baseline="known.txt").problems
    assert [source.page for source in result.sources] == [other / "/two"]


def test_rewriting_a_baseline_keeps_the_comments_of_entries_that_remain():
    write({"my site/a.html": links("z", "new")})
    old = "\ufeff# Ours\n\n# Gone\na/b c\n# Above\nmy%20site/a.html my%20site/z  # Beside\n"
    write({"known.txt": old.replace("\n", "\r\n")})
    check("./my site/", write_baseline="known.txt")
    assert Path("known.txt").read_text().split("\n")[1:] == [
        *("# Ours", "", "my%20site/a.html my%20site/new"),
        *("# Above", "my%20site/a.html my%20site/z  # Beside", ""),
    ]
    assert check(os.path.abspath("my site"), baseline="known.txt").is_ok


def test_a_broken_start_url_is_never_excused_and_empties_no_baseline(site):
    write({"known.txt": "/ /\n"})
    assert not check(site / "/", baseline="known.txt", write_baseline="known.txt").is_ok
    assert Path("known.txt").read_text().endswith("\n/ /\n")


def test_a_baseline_keeps_the_entries_of_a_page_that_is_down(site):
    site["/"], site["/p"] = links("/p"), reply(500)
    write({"known.txt": "/p /x # ticket\n/ /paid\n"})
    crawl(site / "/", write_baseline="known.txt")
    assert Path("known.txt").read_text().split("\n")[2:] == ["/ /p", "/p /x # ticket", ""]


def test_a_baseline_can_excuse_a_padded_link_to_a_start_page():
    write({"s/a.html": links(" a.html")})
    assert not check("s", strict=True).is_ok and check("s", strict=True, write_baseline="b").is_ok
    assert check("s", strict=True, baseline="b").is_ok


def test_a_file_that_is_no_baseline_is_not_overwritten(site):
    write({"notes.txt": "three precious words"})
    with pytest.raises(UsageError, match=r"notes\.txt:1"):
        check(site / "/", write_baseline="notes.txt")


def test_a_baseline_names_a_file_without_an_ending_so_that_it_can_be_read_back(other):
    write({"NOTES": other / "/gone"})
    assert check("NOTES", write_baseline="b").is_ok and check("NOTES", baseline="b").is_ok


@pytest.mark.parametrize(
    ("href", "hint"),
    [
        ("Setup.html", "s/setup.html"),
        ("setup.htm", "s/setup.html"),
        ("guide/instlal.html", "s/guide/install.html"),
        ("install.html", "s/guide/install.html"),
        ("setup", "s/setup.html, with --pretty-urls"),
        ("/guide/../v2/deep.html", "s/out/v2/deep.html, with --root s/out/"),
        ("setup.html#requirments", "#requirements"),
        ("setup.html#First_Steps", "#first-steps"),
        ("setup.html#step-3", None),
        ("setup.html#section-4.2", None),
        ("www.h.test/a", None),
        ("logo@2x.png", None),
        ("ounds.html", None),
        ("bonds.html", "s/bounds.html"),
        ("boundz.html", None),
        ("out/v1/deep.html", None),
        ("www.example.md", None),
        ("Guide/", None),
        ("chapter3.html", None),
        ("rounds.html", None),
        ("other/index.html", None),
    ],
)
def test_hints_name_the_only_near_miss(href, hint):
    names = "guide/install", "out/v2/deep", "chapter2", "bounds", "sounds"
    write({f"s/{name}.html": "" for name in names})
    write(
        {
            "s/index.html": links(href),
            "s/setup.html": "<p id=requirements><p id=first-steps><p id=step-2><p id=section-4.1>",
        }
    )
    assert [result.hint for result in check("s").problems] == [hint]


@pytest.mark.parametrize(
    ("page", "href", "namesake", "is_fixed"),
    [
        ("a.html", "old/logo.png", "art/logo.png", True),
        ("docs/a.html", "config", ".git/config", False),
        ("site/index.html", "logo.png", "art/logo.png", False),
        ("a.html", "v1/guide.html", "v2/guide.html", False),
        ("a.html", "/img/logo.png", "web/img/logo.png", False),
    ],
)
def test_a_file_of_the_same_name_is_not_always_the_one_that_moved(page, href, namesake, is_fixed):
    write({page: links(href, "/b.html"), namesake: "", "b.html": ""})
    assert [bool(result.fix) for result in check(".").problems] == [is_fixed]


def test_a_crawl_gives_hints_from_the_urls_seen_alive(site):
    site["/"], site["/docs/pricing"] = links("/docs/pricing", "/docs/prcing"), "ok"
    assert crawl(site / "/").problems[0].hint == site / "/docs/pricing"


def test_a_known_route_excuses_no_other_with_its_ending():
    routes = [f"{top}/guide/{name}" for top in ("", "/v1") for name in "abc"]
    write({"mkdocs.yml": "", **{f"docs{route}.md": "Text" for route in routes}})
    page = "".join(f"[x]({route})" for route in [*routes, "/v1/guide/setup"])
    write({"docs/index.md": page})
    check("docs", write_baseline="known.txt")
    write({"docs/index.md": page + "[x](/guide/setup)"})
    assert broken(check("docs", baseline="known.txt")) == ["/guide/setup"]


# == Reports =======================================================================================


@pytest.mark.parametrize(
    ("href", "first_failing"),
    [("http://[", "network"), ("/gone", "broken"), ("/slow", "unverified"), ("/old", "redirect")],
)
def test_each_fail_level_includes_those_before_it(site, href, first_failing):
    site["/"], site["/slow"], site["/old"] = links(href), reply(429), redirect("/", 308)
    levels = linkcheck.FAIL_LEVELS
    failing = [level for level in levels if not check(site / "/", fail_on=level, retries=0).is_ok]
    assert failing == list(levels[levels.index(first_failing) :])


@pytest.fixture
def hostile(site):
    text = (
        "=1+1 &lt;script&gt;x&lt;/script&gt; ``a`` \x1b[31m\x01\x9b\u202e &#10;::error::%0A ]]&gt;"
    )
    site["/"] = f'<a href="/gone" title="\x1b\n">{text}</a>' + links(
        "/old", "javascript:x()", "//<b>"
    )
    site["/old"], site["/ok"] = redirect("/ok"), "ok"
    return lambda name, **options: rendered(site / "/", format=name, show_source=True, **options)


@pytest.mark.parametrize("name", sorted({*linkcheck.FORMAT_NAMES} - {"patch"}))
def test_every_format_is_repeatable_and_free_of_control_characters(hostile, name):
    first, second = (
        re.sub(r"\d+\.\d\d\b|checked on .*", "", hostile(name, print_all=True)) for _ in range(2)
    )
    assert first == second and "/gone" in first and first.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", sorted({*linkcheck.FORMAT_NAMES} - {"patch"}))
def test_a_nul_in_a_link_its_text_or_a_header_is_survived(site, name):
    site["/"] = reply(200, '<a href="/gone">a\0b</a>', headers=["Refresh: 0; url=/a\0b"])
    write({"mkdocs.yml": "", "a.md": "[x\0](a%00b) [y](/a%00b.png) [z](x%00.md) [w](%FF.md)"})
    text = rendered(site / "/", "a.md", format=name, show_source=True, state="s.db")
    assert "/gone" in text and "\0" not in text


def test_json(hostile, site):
    report = json.loads(hostile("json"))
    assert report["summary"] == {"total": 5, "ok": 2, "broken": 2, "unverified": 0, "skipped": 1}
    assert [(r["url"], r["reason"]) for r in report["results"]] == [
        ("//<b>", "bad-url"),
        (site / "/gone", "status"),
    ]
    old = next(r for r in json.loads(hostile("json", print_all=True))["results"] if r["redirects"])
    assert (old["status"], old["redirects"]) == (200, [{"status": 301, "url": site / "/ok"}])


def test_csv_holds_no_formula(hostile):
    rows = list(csv.DictReader(io.StringIO(hostile("csv"))))
    assert [row["text"][:5] for row in rows] == ["link", "'=1+1"]


def test_junit_fails_exactly_when_the_run_does(hostile):
    for options, failures in [({}, 2), ({"fail_on": "never"}, 0), ({"report_type": "summary"}, 1)]:
        suite = ElementTree.fromstring(hostile("junit", **options).encode())[0]
        assert len(suite.findall("*/failure")) == int(suite.get("failures")) == failures
        assert len(suite.findall("testcase")) == int(suite.get("tests"))


def test_github_annotations_point_into_files_from_the_top_of_the_work_tree(monkeypatch):
    write({".git": "", "d/a,b.md": "\n  [x](100%25.md)"})
    monkeypatch.chdir("d")
    line = "::error title=Broken link,file=d/a%2Cb.md,line=2,col=3::d/a,b.md:2:3: 404 ./100%25.md\n"
    assert rendered(".", format="github") == line


def test_a_junit_failure_says_in_its_text_what_failed():
    write({"a.md": "[x](A.md)"})
    failure = ElementTree.fromstring(rendered("a.md", format="junit").encode()).find(".//failure")
    assert failure.text == "404 A.md (did you mean a.md?)\na.md:1:1 x"


def test_the_review_page_leads_with_news_explains_and_has_the_counts_of_the_summary(site):
    site["/"], site["/old"] = links("/stays", "/mended"), redirect("/é")
    check(site / "/", state="s.db")
    site["/"], site["/%C3%A9"] = links("/stays", "/größe", "/old", "mailto:a@b.test"), "ok"
    report = check(site / "/", state="s.db", output="r.html")
    page = Path("r.html").read_text(encoding="utf-8")
    tiles = {name: int(n) for n, name in re.findall(r"<b>(\d+)</b>(\w+)</a>", page)}
    counts = {name: report.summary[name] for name in ("broken", "skipped", "ok")}
    assert tiles == {"new": 1, "fixed": 1, "redirected": 1, **counts, "ok": counts["ok"] - 1}
    assert page.index("/größe</a>") < page.index("/stays</a>")
    assert "/größe</a>" in page and "Correct the link" in page and "/é</a> instead" in page
    assert check("r.html", external="ignore").is_ok  # Every tile and bar has its section.


@pytest.fixture
def with_lists(site):
    """The options of a run that will find /mended fixed, and /lonely an orphan."""
    site["/"], site["/lonely"] = links("/mended"), "ok"
    site["/sitemap.xml"] = reply(200, sitemap("urlset", site / "/", site / "/lonely"), "text/xml")
    options = {"sitemap": True, "state": "s.db"}
    check(site / "/", **options)
    site["/mended"] = "ok"
    return options


@pytest.mark.parametrize(
    ("name", "fixed", "orphan"),
    [
        ("lines", "fixed: {}\n", "orphan: {}\n"),
        ("plain", r"Fixed.*\s+{}\n", r"Orphan pages.*\s+{}\n"),
        ("markdown", r"Fixed.*\s+- \W?{}", r"Orphan pages.*\s+- \W?{}"),
        ("github", "::notice title=Fixed::{}\n", "::notice title=Orphan pages::{}\n"),
        ("json", r'"fixed": \["{}"\]', r'"orphans": \["{}"\]'),
        ("html", '"fixed"><a [^>]*href="{}"', '"orphan"><a [^>]*href="{}"'),
    ],
)
def test_fixed_links_and_orphans_are_listed(site, with_lists, name, fixed, orphan):
    done = run(site / "/", "--sitemap", "--state", with_lists["state"], "-f", name)
    text = done.stderr if name == "lines" else done.stdout
    assert re.search(fixed.format(site / "/mended"), text)
    assert re.search(orphan.format(site / "/lonely"), text)


def test_csv_has_a_row_for_a_fixed_link(site, with_lists):
    rows = csv.DictReader(io.StringIO(rendered(site / "/", format="csv", **with_lists)))
    assert (site / "/mended", "fixed") in [(row["url"], row["verdict"]) for row in rows]


def test_junit_counts_fixed_links_and_orphans_and_does_not_fail(site, with_lists):
    suite = ElementTree.fromstring(rendered(site / "/", format="junit", **with_lists).encode())[0]
    assert suite.get("failures") == "0"
    assert re.search("1 page in the sitemap.* 1 fixed", suite.findtext("system-out"))


def test_page_text_is_no_markup_in_markdown_or_html(hostile):
    assert "<" not in re.sub(r"(`+).*?\1", "", hostile("markdown"))
    page = linkcheck.html_links([hostile("html")])
    assert all(value.startswith(("http://127.0.0.1", "#")) for value in page.values)
    assert {"broken", "redirected", "skipped"} <= set(page.anchors)
    assert hostile("html").count("<script") == 1 and "<b>/" not in hostile("html")


def test_report_types_and_permanent_redirects(hostile, site):
    shown = [hostile("plain", report_type=kind) for kind in ("summary", "errors", "all")]
    moved = f"200 {site / '/old'} -> {site / '/ok'}"
    assert [("/gone" in text, moved in text) for text in shown] == [(0, 0), (1, 0), (1, 1)]


# == Patches =======================================================================================


def patched(*targets, **options):
    check(*targets, output="fix.patch", **options)
    subprocess.run(["git", "apply", "fix.patch"], check=True)


@pytest.mark.parametrize(
    ("name", "page", "before", "after"),
    [
        ("d/p.md", "[Setup.md]({} 't') `Setup.md`", "Setup.md", "setup.md"),
        ("d/p.md", "[a][r]\n\n[r]: <./setup.md#{}>", "requirments", "requirements"),
        ("d/p.md", "[a](/d/a.md) ![b]({}?raw)", "/d/logo.png", "/img/logo.png"),
        ("d/p.md", "[a](cintro.md) <img src={}>", "logo.png", "../img/logo.png"),
        ("a b/é.html", "<img alt='logo.png' srcset='x 1x, {} 2x'>", "logo.png", "../img/logo.png"),
        ("p.html", '<base href="/d/"><p style="b:url({})">', "logo.png", "../img/logo.png"),
        ("p.css", "a{{b:url( '{}' )}}", "Img/logo.png", "img/logo.png"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_a_patch_rewrites_links_in_their_style_and_no_other_byte(
    name, page, before, after, encoding
):
    def saved(address):
        return f"é\n\n{page.format(address)}\nend".replace("\n", "\r\n").encode(encoding)

    repository({"d/setup.md": "# Requirements", "d/intro.md": "", "d/a.md": "", "img/logo.png": ""})
    write({name: saved(before)})
    patched(".", external="ignore")
    assert Path(name).read_bytes() == saved(after)


def test_a_patch_follows_only_permanent_redirects_that_end_well(other):
    moves = {"/old": "/new?a&b", "/home": "/", "/in": "/login", "/dead": "/gone", "/d/x": "/d/"}
    other.routes.update({path: redirect(to) for path, to in moves.items()})
    other["/now"], other["/gone"], other.fallback = redirect("/new", 302), reply(404), "ok"
    rest = [other / path for path in ("/now", *list(moves)[1:])]
    repository({"p.html": links(other / "/old#part", *rest), "p.md": f"See {other / '/old'}."})
    patched(".")
    assert Path("p.html").read_text() == links(other / "/new?a&amp;b#part", *rest)
    assert Path("p.md").read_text() == f"See {other / '/new?a&b'}."


def test_a_patch_counts_past_front_matter_and_leaves_a_file_that_lacks_the_anchor():
    page = "---\ntitle: x\n---\n[a]({}#there) [b](B.md#absent)\n"
    repository({"a.md": page.format("B.md"), "b.md": "# There"})
    patched(".")
    assert Path("a.md").read_text() == page.format("b.md")


def test_among_a_generators_sources_a_patch_writes_only_what_the_generator_will_find():
    page = "# Install & run\n[a]({}) [b](far.md) ![c](moved.png) [d](#instal-run) [e](/g/Near)"
    repository(dict.fromkeys(["mkdocs.yml", "docs/g/near.md", "docs/far.md", "docs/moved.png"], ""))
    write({"docs/g/a.md": page.format("Near.md")})
    patched(".")
    assert Path("docs/g/a.md").read_text() == page.format("near.md")


@pytest.mark.parametrize(
    "files",
    [
        {"mkdocs.yml": "", "docs/a.md": "[x](NEWS.md) ![l](a.png)", "NEWS.md": "", "a.png": ""},
        {"Home.md": "[x](Setup) [y](Usage)", "Setup.md": "[z](Home)", "Usage.md": ""},
        {"docs/index.md": "[x](setup.html) [y](usage)", "docs/setup.md": "", "docs/usage.md": ""},
        {".gitignore": "Notes.md\n", "README.md": "[x](notes.md)", "Notes.md": ""},
        {"config/mkdocs.yml": "", "manual/a.md": "## Foo - bar\n[x](#foo-bar)\n"},
    ],
)
def test_a_patch_touches_no_link_that_may_work_and_makes_none_that_may_not(files):
    repository(files)
    assert rendered(".", format="patch") == ""


def test_a_patch_leaves_an_excused_link():
    page = f"[x](Guide.md) {IGNORE}\n[y]({{}})\n"
    repository({"a.md": page.format("Guide.md"), "guide.md": ""})
    patched(".")
    assert Path("a.md").read_text() == page.format("guide.md")


@posix_only
def test_a_patch_does_not_follow_a_symbolic_link_out_of_its_folder():
    write({"README.md": "[x](docs/setup.md)\n", "docs/setup.md": "Text"})
    os.symlink("../README.md", "docs/index.md")
    done = run("docs", "-f", "patch")
    assert (done.returncode, done.stdout) == (1, "")


def test_a_patch_leaves_a_link_that_moved_to_a_home_page_which_leads_on(site):
    site["/doc/a"], site["/"], site["/docs/intro"] = redirect("/"), redirect("/docs/intro", 302), ""
    site["/doc/b"] = redirect("/docs/intro")
    write({"a.md": f"[a]({site / '/doc/a'}) [b]({site / '/doc/b'})\n"})
    assert (
        f"+[a]({site / '/doc/a'}) [b]({site / '/docs/intro'})" in run("a.md", "-f", "patch").stdout
    )


# == E-mail ========================================================================================


class MailHandler(socketserver.StreamRequestHandler):
    rbufsize = 0

    def setup(self):
        if self.server.begins_with_tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        super().setup()

    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        while line := self.rfile.readline():
            self.server.commands.append(line.decode().strip())
            verb = line[:4].upper()
            greeting = b"250-hello\r\n250-STARTTLS\r\n250 AUTH PLAIN"
            answers = {
                b"EHLO": greeting,
                b"STAR": b"220 go",
                b"AUTH": b"235 ok",
                b"QUIT": b"221 bye",
            }
            if verb == b"DATA":
                self.request.sendall(b"354 go\r\n")
                data = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.messages.append(
                    email.message_from_bytes(data, policy=email.policy.default)
                )
            self.request.sendall(
                (b"550 no" if b"nobody" in line else answers.get(verb, b"250 ok")) + b"\r\n"
            )
            if verb == b"STAR":
                self.request = self.server.tls.wrap_socket(self.request, server_side=True)
                self.rfile = self.request.makefile("rb")


@pytest.fixture
def mail():
    with Server(MailHandler) as server:
        server.commands, server.messages, server.begins_with_tls = [], [], False
        server.options = {"address": "a@x.test, b@x.test", "smtp": "127.0.0.1", "port": server.port}
        yield server


def test_mail_has_a_text_and_an_html_part_and_is_sent_only_when_due(site, mail):
    site["/"], site["/ok"] = links("/gone"), "ok"
    check(site / "/ok", when="error", **mail.options)
    check(site / "/", when="error", subject="Cassé", **mail.options)
    (message,) = mail.messages
    assert (message["subject"], len(message["to"].addresses)) == ("Cassé", 2)
    assert all("/gone" in message.get_body([kind]).get_content() for kind in ("plain", "html"))


def test_mail_leads_with_the_news_attaches_the_page_and_is_silent(site, mail, closed_port):
    site["/"] = links("/stays", "/mended")
    check(site / "/", state="s.db")
    site["/"] = links("/stays", f"http://127.0.0.1:{closed_port}/", "mailto:skipped@b.test")
    flags = [f"--{name}={value}" for name, value in mail.options.items()]
    done = run(site / "/", "-q", "--state", "s.db", *flags)
    (message,) = mail.messages
    (attachment,) = message.iter_attachments()
    assert (done.stdout, done.stderr) == ("", "")
    assert message["subject"].startswith("1 new, 1 fixed. 2 broken links")
    titles = re.findall(r"(?m)^(\w.*) \(1\)", message.get_body(["plain"]).get_content())
    assert titles == ["New", "Fixed", "As before"]
    assert "/stays" in attachment.get_content() and "skipped@" not in attachment.get_content()


@pytest.mark.parametrize("is_port_465", [False, True])
def test_the_mail_login_goes_only_over_verified_tls(
    site, mail, tls, certificate, monkeypatch, is_port_465
):
    assert linkcheck.IMPLICIT_TLS_PORT == 465
    if is_port_465:  # Only root may listen there, so our port takes its place.
        monkeypatch.setattr(linkcheck, "IMPLICIT_TLS_PORT", mail.port)
        mail.begins_with_tls = True
    mail.tls, login = tls, {"tls": True, "smtp_username": "ann", "smtp_password": "pw"}
    with pytest.raises(UsageError, match="CERTIFICATE_VERIFY_FAILED"):
        check(site / "/", **login, **mail.options)
    assert not any(command.startswith("AUTH") for command in mail.commands)
    check(site / "/", ca_file=certificate, **login, **mail.options)
    assert len(mail.messages) == 1 and any(command.startswith("AUTH") for command in mail.commands)
    assert ("STARTTLS" in mail.commands) != is_port_465


def test_mail_lists_fixed_links_and_orphans(site, mail, with_lists):
    check(site / "/", when="change", **with_lists, **mail.options)
    words = " ".join(mail.messages[0].get_body(["plain"]).get_content().split())
    assert words.startswith(f"Fixed (1) {site / '/mended'} Orphan pages (1) {site / '/lonely'}")


def test_the_greeting_is_a_full_name_or_an_address(site, mail, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "laptop")
    check(site / "/", **mail.options)
    assert mail.commands[0].lower() == "ehlo [127.0.0.1]"


def test_mail_stays_small_however_many_places_a_link_has(mail):
    write({f"s/{n}.html": links("gone") * 9 for n in range(300)})
    check("s", **mail.options)
    (message,) = mail.messages
    assert len(bytes(message)) < 25_000
    assert "25 of 2700 places" in next(message.iter_attachments()).get_content()


def test_undelivered_mail_is_printed_and_its_news_stays_new(site, mail):
    site["/"] = links("/gone")
    arguments = [site / "/", "--state", "s.db", "-W", "change"]
    arguments += ["-s", "127.0.0.1", "--port", mail.port]
    done = run(*arguments, "-a", "a@x.test,nobody@x.test")
    assert done.returncode == 2 and "/gone" in done.stdout and "nobody@x.test" in done.stderr
    for _ in range(2):
        assert run(*arguments, "-a", "a@x.test").returncode == 1
    assert len(mail.messages) == 2


# == Runs and the API ==============================================================================


def test_the_api(site, capfd):
    site["/"], site["/one"] = links("/one"), links("/gone")
    report = crawl(site / "/", verbose=2)
    assert (len(report.pages), report.is_ok, check(site / "/").is_ok) == (3, False, True)
    assert report.pages[site / "/one"].sources[0].page == site / "/"
    once = linkcheck.crawl_with_options([site / "/"], {"run-once": True, "workers": 10})
    assert len(once.pages) == 2 and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("options", [{}, {"processes": 1}, {"max_time": 0.3, "timeout": 0}])
def test_the_api_leaves_nothing_behind(site, options):
    site["/"] = site.silence if "max_time" in options else links("/gone")
    before = signal.getsignal(signal.SIGINT), set(logging.root.manager.loggerDict)
    assert not check(site / "/", **options).is_ok
    assert (signal.getsignal(signal.SIGINT), set(logging.root.manager.loggerDict)) == before
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("linkcheck")]


def test_the_api_may_be_called_from_many_threads(site):
    random_site(site, seed=8)
    with linkcheck.ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(crawl, [site / "/"] * 4))
    assert all(facts(report) == facts(reports[0]) != [] for report in reports)


@pytest.mark.parametrize("name", ["output", "write_baseline", "state", "log", "cookies", "ca_file"])
def test_a_bad_path_is_found_before_any_request(site, name):
    with pytest.raises(UsageError, match="no/such"):
        check(site / "/", **{name: "no/such"})
    assert site.log == []


@pytest.mark.parametrize(
    "options", [{"output": "a.md"}, {"output": "s", "state": "s"}, {"output": "d/"}]
)
def test_an_output_may_not_take_the_place_of_another_file(options):
    write({"a.md": "text"})
    with pytest.raises(UsageError, match="cannot write"):
        check("a.md", **options)


@pytest.mark.parametrize("option", ["output", "log", "write_baseline", "state"])
@pytest.mark.parametrize("name", ["s/index.html", "s/a.md", "c.ini", ".netrc"])
def test_no_output_touches_a_file_that_the_run_reads(option, name):
    files = {"s/index.html": "Home", "s/a.md": "# A", "c.ini": "[linkcheck]\n", ".netrc": "# No"}
    write(files)
    with pytest.raises(UsageError, match=re.escape(name)):
        check("s", config="c.ini", **{option: name})
    assert Path(name).read_text() == files[name]


@pytest.mark.parametrize(
    ("target", "option", "name", "text"),
    [
        ("d/a.md", "output", "d/linked.md", "# X"),
        ("d", "output", "d/policy.md", "# No broken links, please\nOur policy"),
        ("d", "write_baseline", "d/_redirects", "/old / 301\n"),
        ("d", "write_baseline", "d/CNAME", "docs.h.test\n"),
    ],
)
def test_a_file_that_is_only_linked_to_or_looks_like_ours_is_kept(target, option, name, text):
    write({"d/a.md": "[x](linked.md#x)", name: text})
    with pytest.raises(UsageError, match=re.escape(name)):
        check(target, **{option: name})
    assert Path(name).read_text() == text


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("list.txt", ["-", "-o"]),
        ("c.ini", ["d", "--log"]),
        pytest.param("README.md", ["d", "-o"], marks=posix_only),
    ],
)
def test_a_file_read_through_stdin_a_variable_or_a_symlink_is_kept(monkeypatch, name, arguments):
    files = {"d/a.md": "", "list.txt": "d\n", "c.ini": "[linkcheck]\n", "README.md": "# Ours"}
    write(files)
    monkeypatch.setenv("LINKCHECK_CONFIG", "c.ini")
    if name == "README.md":
        os.symlink("../README.md", "d/index.md")
    with open("list.txt") as listed:
        command = [sys.executable, SCRIPT, *arguments, name]
        done = subprocess.run(command, stdin=listed, capture_output=True)
    assert (done.returncode, Path(name).read_text()) == (2, files[name])
    assert b"cannot write" in done.stderr


@pytest.mark.parametrize("name", ["s/r.md", "s/r.html", "s/r.txt"])
def test_the_report_of_an_incomplete_run_may_be_replaced(other, name):
    write({"s/a.html": links(*(other / f"/{n}" for n in range(3)))})
    other.fallback = "ok"
    assert [check("s", output=name, max_urls=n).exit_status for n in (1, 99)] == [2, 0]


@pytest.mark.parametrize("name", linkcheck.FORMAT_NAMES)
@pytest.mark.parametrize("page", ["ok", links("gone")], ids=["sound", "broken"])
def test_our_own_outputs_inside_a_target_may_be_replaced(name, page):
    write({"s/index.html": page})
    options = {
        "output": "s/r.out",
        "log": "s/x.log",
        "state": "s/x.db",
        "write_baseline": "s/b.txt",
    }
    assert facts(check("s", format=name, **options)) == facts(check("s", format=name, **options))


@linux_only
def test_a_log_on_a_full_disk_does_not_cost_the_report(site):
    done = run(site / "/", "--log", "/dev/full")
    assert (done.returncode, done.stdout) == (
        2,
        f"404: {site / '/'}\n",
    )
    assert "the log" in done.stderr


def test_logs_have_levels_and_rotate(site):
    site["/"] = links("/gone")
    for verbose in 0, 0, 1, 2:
        check(site / "/", log="run.log", log_rotate=2, verbose=verbose)
    assert sorted(os.listdir()) == ["run.log", "run.log.1", "run.log.2"]
    levels = [
        set(re.findall("[A-Z]{4,}", Path(name).read_text())) for name in ("run.log", "run.log.1")
    ]
    assert levels == [{"DEBUG", "INFO", "WARNING"}, {"INFO", "WARNING"}]


def test_the_log_has_what_strict_condemns(site):
    site["/"] = links(" /")
    check(site / "/", strict=True, log="run.log")
    assert f"WARNING whitespace {site / '/'}" in Path("run.log").read_text()


# == Command =======================================================================================


def test_data_goes_to_stdout_and_the_rest_to_stderr(site, closed_port):
    site["/"] = links("/gone", f"http://127.0.0.1:{closed_port}/", "mailto:a@b.test")
    done = run(site / "/")
    assert (done.returncode, done.stdout) == (1, f"404: {site / '/gone'}\n")
    assert done.stderr.startswith(f"linkcheck: error: http://127.0.0.1:{closed_port}/ - connect")
    assert f"\n{site / '/'}:1:1: 404 {site / '/gone'}\n" in done.stderr
    assert re.search(
        r"Checked 3 total links in \d+\.\d\d seconds\.\n2 internal, 1 external\.\n"
        r"1 network/parsing errors, 1 link errors\.\n1 skipped \(scheme",
        done.stderr,
    )


def test_quiet_print_all_and_newlines(site):
    site["/"] = links("/gone")
    out, err = start("-q", site / "/", "--print-all", "--newline", "mac").communicate()
    assert (out.decode(), err) == (f"200: {site / '/'}\r404: {site / '/gone'}\r", b"")


def test_targets_come_from_stdin_and_may_stand_between_options(site):
    write({"-odd.md": "[x](gone)"})
    listed = f"\ufeff# Sites\r\n {site / '/a'} \r\n\r\n".encode()
    done = run(site / "/b", "-q", "-", "--", "-odd.md", stdin=listed)
    assert sorted(done.stdout.split()[1::2]) == ["gone", site / "/a", site / "/b"]


def test_a_list_and_a_config_file_may_be_utf_16(site, monkeypatch):
    site["/"] = links("/gone", "/other")
    write({"c.ini": "[linkcheck]\r\nexclude = other\r\n".encode("utf-16")})
    monkeypatch.setenv("LINKCHECK_CONFIG", "c.ini")
    assert run("-", stdin=f"{site / '/'}\r\n".encode("utf-16")).stdout == f"404: {site / '/gone'}\n"


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--prin", "."],
        ["--pasword=s3cret", "."],
        ["--depth"],
        ["-"],
        ["-D", "s3cret"],
        ["h.test", "-H", "a:s3cret@["],
        ["mailto:a@h.test"],
    ],
)
def test_a_bad_command_is_one_line_and_exit_2(arguments):
    done = run(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "s3cret" not in done.stderr


def test_a_tag_that_holds_no_links_is_refused():
    write({"a.html": links("gone")})
    known, unknown = (run("a.html", "-t", tag) for tag in ("a", "anchor"))
    assert (known.returncode, unknown.returncode, unknown.stdout) == (1, 2, "")
    assert "--types: expected some of a, " in unknown.stderr


def test_our_own_bug_exits_with_2_and_says_so(site):
    program = "import linkcheck, zlib; zlib.decompressobj = None; linkcheck.command()"
    site["/"] = reply(200, gzip.compress(links("/gone").encode()), headers=[GZIP])
    command = [sys.executable, "-B", "-c", program, site / "/"]
    done = subprocess.run(command, cwd=SCRIPT.parent, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "TypeError" in done.stderr and done.stderr.endswith("this is a bug in linkcheck\n")


def test_output_files_and_when(site):
    site["/"], site["/ok"] = links("/gone"), "ok"
    done = run(site / "/", "-o", "r.json")
    assert done.stdout == "" and "/gone" not in done.stderr and "written to r.json" in done.stderr
    assert json.loads(Path("r.json").read_text())["summary"]["broken"] == 1
    assert run(site / "/", "-o", "r.csv", "-c").stdout == Path("r.csv").read_text()
    done = run(site / "/ok", "-o", "none.json", "--when", "error", "--print-all")
    assert (done.stdout, done.stderr, Path("none.json").exists()) == ("", "", False)


@posix_only
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_results_stream_and_a_signal_reports_what_is_known(site, name, status):
    site["/"], site["/silent"] = links("/gone", "/silent"), site.silence
    process = start(site / "/", "--timeout", 0)
    assert process.stdout.readline().decode() == f"404: {site / '/gone'}\n"
    process.send_signal(getattr(signal, name))
    done = finish(process)
    assert done.returncode == status and "Checked 2" in done.stderr and "1 link left" in done.stderr


def test_a_signal_that_comes_twice_at_once_counts_once_and_a_later_one_ends_the_run(monkeypatch):
    write({"a.md": ""})
    clock = Clock()
    presenter = linkcheck.Presenter(linkcheck.Run(["a.md"], linkcheck.load_options({})), None)
    monkeypatch.setattr(linkcheck, "time", clock)
    monkeypatch.setattr(linkcheck.sys, "platform", "win32")  # Which sets no alarm in this process.
    presenter.interrupt(signal.SIGTERM, None)
    presenter.interrupt(signal.SIGTERM, None)
    clock.now += 1
    with pytest.raises(KeyboardInterrupt):
        presenter.interrupt(signal.SIGTERM, None)


def test_progress_verbosity_and_hints_go_to_stderr(site):
    shown = threading.Event()
    site["/"], site["/setup"] = links("/Setup", "/setup"), after(shown, "ok")
    process = start(site / "/", "-P", "-v")
    progress, read = sorted(process.stderr.readline().decode() for _ in range(2))
    assert re.match(r"\d+ done, \d+ queued", progress)
    assert read.startswith(f"read {site / '/'} (depth 0)")
    shown.set()
    done = finish(process)
    assert done.stdout == f"404: {site / '/Setup'}\n"
    assert f"(did you mean {site / '/setup'}?)" in done.stderr


@posix_only
def test_closed_streams_and_an_output_that_is_a_stream():
    write({"a.md": "[x](gone)", "log": "before\n"})
    command = '"$0" "$1" a.md -o /dev/stdout >>log 2>&- <&-; "$0" "$1" a.md --accept 404 >&- 2>&-'
    assert subprocess.run(["sh", "-c", command, sys.executable, SCRIPT]).returncode == 0
    assert Path("log").read_text() == "before\n404: gone\n"


def test_a_closed_pipe_ends_the_run_quietly(site):
    closed = threading.Event()
    site["/"] = after(closed, links("/gone"))
    with start(site / "/") as process:
        process.stdout.close()
        closed.set()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@linux_only
@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_progress_and_colour(site, monkeypatch, no_color):
    shown, (ours, theirs), screen = threading.Event(), os.openpty(), b""
    site["/"], site["/gone"] = links("/gone"), after(shown, reply(404))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    with subprocess.Popen([sys.executable, SCRIPT, site / "/"], stdout=theirs, stderr=theirs):
        while b"link errors" not in screen:
            screen += os.read(ours, 1000)
            if b" done, 1 queued" in screen:
                shown.set()
    os.close(ours)
    os.close(theirs)
    assert (b"\r\x1b[K404: " if no_color else b"\r\x1b[K\x1b[31m404\x1b[0m: ") in screen


# == README ========================================================================================


@posix_only
def test_the_readmes_commands_give_the_output_that_it_shows(tmp_path, monkeypatch):
    shutil.copytree(SCRIPT.with_name(".demo"), tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("PYTHONPATH", str(SCRIPT.parent))
    functions = (
        f'python3() {{ "{sys.executable}" "$@"; }}; linkcheck() {{ python3 "{SCRIPT}" "$@"; }}'
    )
    blocks = re.findall(r"(?s)```console\n(.*?)```", README.read_text(encoding="utf-8"))
    steps = re.findall(r"(?m)^\$ (.*\n(?:> .*\n)*)((?:[^$].*\n|\n)*?)(?=\$ |\Z)", "".join(blocks))

    def comparable(text):
        return sorted(re.sub(r"\d\.\d\d seconds", "", text).splitlines())

    with Server(functools.partial(http.server.SimpleHTTPRequestHandler, directory="site")) as demo:
        for command, shown in steps:
            command = command.replace("\n> ", "\n").replace("linkcheck.py", "linkcheck")
            script = f"{functions}; exec 2>&1; {command}".replace("8000", str(demo.port))
            output = subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout
            assert comparable(output.replace(str(demo.port), "8000")) == comparable(shown)
    assert len(steps) == "".join(blocks).count("$ ") > 8
