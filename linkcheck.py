#!/usr/bin/env python3
"""Find the dead links of a web site, a directory of HTML, or Markdown files.

    linkcheck.py https://example.com -r         report = linkcheck.crawl("https://example.com")

Facts are collected first and judged afterwards:

    targets -> Crawler (one thread, owns all state) -> Job -> worker: fetch and extract
                  ^                                                |
                  +------------------- Response <------------------+
    Responses -> verdicts -> Report -> formats -> stdout, file, e-mail

Each section has one job and uses only the sections above it:

    Options       every option, declared once for flags, config keys and keywords
    Records       what passes between the sections
    URLs          resolving links as the WHATWG URL standard does
    Targets       what the user typed, as start URLs and paths
    CSS           links in stylesheets
    HTML          the streaming link extractor
    Markdown      links and heading anchors, as GitHub renders them
    Sitemaps      the URLs that a sitemap lists
    Robots        robots.txt, by RFC 9309
    Pages         from a body's bytes to a Page of absolute links
    Files         a directory, served as a static host would serve it
    Writing       files that are written whole or not at all
    Mirror        naming, cleaning and saving a site's files
    Access        who is sent which password, header and cookie
    Connections   pooled sockets with deadlines, as a urllib handler
    Fetching      from one Job to one Response
    Workers       the thread pool, and helper processes for CPU-bound work
    Politeness    when each host is asked, and asked again
    Store         facts kept between runs, in SQLite
    Scope         what is internal, skipped or followed
    Verdicts      from a chain of Responses to a Result
    Crawl         the owner of all state
    Findings      results with their places, read off the finished crawl
    Baselines     known problems that do not fail a run
    Hints         what a dead link probably meant
    Report        the findings and their statistics, and whether they pass
    History       what is new, still broken or fixed
    Formats       the Report as text
    Review page   the Report as HTML
    E-mail        the Report as a message
    Runs          one run from start to end, and the Python API
    Command       arguments, the terminal, signals and the exit status

A script is compiled at every start, so modules that only some runs need are imported late.
"""

from __future__ import annotations

import argparse
import base64
import codecs
import contextlib
import errno
import functools
import gc
import hashlib
import heapq
import html
import http.client
import io
import ipaddress
import itertools
import logging
import os
import posixpath
import queue
import random
import re
import signal
import socket
import struct
import sys
import threading
import time
import traceback
import unicodedata
import urllib.request
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from email.utils import mktime_tz, parsedate_tz
from html.entities import html5 as named_references
from html.parser import HTMLParser
from typing import IO, TYPE_CHECKING, Any, NamedTuple, NoReturn, Union
from urllib.parse import quote, unquote, unquote_plus, unquote_to_bytes

if TYPE_CHECKING:
    import ssl
    from email.message import EmailMessage

__all__ = ["Report", "Result", "Source", "UsageError", "check", "crawl", "crawl_with_options"]
__version__ = "1.0.0"


# == Text ==========================================================================================

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
STRAY_BYTES = "linkcheck-stray-bytes"


def read_stray_bytes(error: UnicodeError) -> tuple[str, int]:
    """In a text that names no charset, what is not UTF-8 is windows-1252, as in a browser."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(STRAY_BYTES, read_stray_bytes)


def byte_order_mark(data: bytes) -> bytes:
    return next(filter(data.startswith, BYTE_ORDER_MARKS), b"")


def decoded(chunks: Iterable[bytes], codec: str | None) -> Iterator[str]:
    """Yield text whose lines all end with a line feed. `codec` is None if none was declared."""
    errors = "replace" if codec else STRAY_BYTES
    characters = codecs.getincrementaldecoder(codec or "utf-8")(errors)
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    for chunk in chunks:
        text = decoder.decode(chunk)
        yield text.replace("\0", "\ufffd") if b"\0" in chunk else text
    yield decoder.decode(b"", True)


def text_of(data: bytes) -> str:
    mark = byte_order_mark(data)
    return "".join(decoded([data[len(mark) :]], BYTE_ORDER_MARKS.get(mark)))


def printable(text: str) -> str:
    """Return text on one line, with nothing in it that could steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


@functools.lru_cache(maxsize=512)
def compiled(pattern: str) -> re.Pattern[str]:
    """Compile a pattern on first use, so that runs which do not need it do not pay for it."""
    return re.compile(pattern)


def match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


# == Options =======================================================================================


class UsageError(ValueError):
    """The job cannot be done as asked: a bad option, a missing input or an unwritable output."""


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Turn trouble with the user's own files into a UsageError, so no link is blamed for it."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{what}: {error.strerror or error}") from None


def read_text(path: str, what: str) -> str:
    with failing_as(f"cannot read the {what} {path}"), open(path, "rb") as file:
        return text_of(file.read())


def whole(least: int, most: int = 10**9) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.isdecimal() and least <= int(text[:20]) <= most):
            raise ValueError(f"expected a whole number from {least} to {most:,}, not {text!r}")
        return int(text)

    return convert


def one_of(*words: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(f"expected one of {', '.join(words)}, not {text!r}")
        return text.lower()

    return convert


def switch(text: str) -> bool:
    yes, no = ("yes", "true", "on", "1"), ("no", "false", "off", "0")
    return one_of(*yes, *no)(text) in yes


def loudness(text: str) -> int:
    return whole(0)(text) if text.isdecimal() else switch(text)


def quantity(text: str, units: dict[str, int], example: str) -> float:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d*)?|\.\d+) ?([a-z]*)", text.lower())
    if not match or match[2] not in units:
        raise ValueError(f"expected {example}, not {text!r}")
    return float(match[1]) * units[match[2]]


def duration(text: str) -> float:
    units = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
    return quantity(text, units, "a duration such as 90, 90s, 15m, 2h or 1d")


def size(text: str) -> int:
    units = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
    return int(quantity(text, units, "a size such as 500k or 32M"))


def span(text: str, convert: Callable[[str], Any]) -> tuple[Any, Any]:
    """Read `LOW-HIGH`, or one value that stands for both."""
    low, dash, high = text.partition("-")
    ends = convert(low.strip() or text), convert(high.strip() if dash else low)
    if ends[0] > ends[1]:
        raise ValueError(f"the range {text!r} runs backwards")
    return ends


def pause(text: str) -> tuple[float, float]:
    return span(text, duration)


def statuses(text: str) -> tuple[int, int]:
    return span(text, whole(100, 999))


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{text!r} is no regular expression: {error}") from None


def one_line(text: str) -> str:
    if re.search(r"[\0-\x08\n-\x1f\x7f\x85\u2028\u2029]", text):
        raise ValueError("line breaks and control characters are not allowed")
    return text


def header_field(text: str) -> tuple[str, str]:
    name, colon, value = one_line(text).partition(":")
    if not colon or not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name.strip(), re.ASCII):
        raise ValueError("expected 'Name: value'")  # The text itself may hold a secret.
    return name.strip().title(), value.strip()


def mailbox(text: str) -> str:
    address = r"[-\w+=%'#$&*/^~]+(\.[-\w+=%'#$&*/^~]+)*(@[-\w]+(\.[-\w]+)*)?"
    if not re.fullmatch(rf"""([-\w .'+]*|"[^"\\]*" ?)<{address}>|{address}""", text):
        raise ValueError(f"{text!r} is no e-mail address")
    return one_line(text)


class Option(NamedTuple):
    group: str
    usage: str  # Other spellings, then the value's name: `A,B` takes a list and `...` repeats.
    help: str
    convert: Callable[[str], Any] = one_line
    default: str | None = None

    @property
    def aliases(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def metavar(self) -> str:
        return " ".join(word for word in self.usage.split() if not word.startswith("-"))

    @property
    def repeats(self) -> bool:
        return self.usage.endswith(("A,B", "..."))

    def parse(self, given: object) -> Any:
        """Convert what a flag, a config key or a keyword gave."""
        if isinstance(given, Mapping):
            given = [f"{name}: {value}" for name, value in given.items()]
        if isinstance(given, tuple) and self.convert is pause:
            given = "-".join(map(as_text, given))
        if self.metavar in ("FILE", "DIR"):
            given = os.path.expanduser(as_text(given))
        if not self.repeats:
            return self.convert(as_text(given))
        items = given if isinstance(given, (list, tuple, set, frozenset, range)) else [given]
        separator = "[,\n]" if self.usage.endswith("A,B") else "\n"
        parts = (part.strip() for item in items for part in re.split(separator, as_text(item)))
        return tuple(self.convert(part) for part in parts if part)


def as_text(value: object) -> str:
    if isinstance(value, re.Pattern):
        flags = "".join(flag for flag in "aimsx" if value.flags & re.RegexFlag[flag.upper()])
        return (flags and f"(?{flags})") + str(value.pattern)
    if isinstance(value, (str, int, float, os.PathLike)):
        return str(os.fspath(value) if isinstance(value, os.PathLike) else value)
    raise ValueError(f"expected text or a number, not a {type(value).__name__}")


def option_group(title: str) -> Callable[..., Any]:
    return functools.partial(Option, title)


crawling = option_group("what is crawled")
requests = option_group("requests")
access = option_group("access")
local = option_group("files and directories")
reports = option_group("reports")
mailing = option_group("e-mail")
memory = option_group("between runs")

POLICY = one_of("check", "ignore", "follow")
FAIL_LEVELS = "never", "network", "broken", "unverified", "redirect"
FORMAT_NAMES = "lines", "plain", "json", "csv", "junit", "github", "markdown", "html"
NEWLINES = {"dos": "\r\n", "mac": "\r", "unix": "\n", "system": os.linesep}
HOST_KEYS = "header", "username", "password", "delay", "per_host", "accept", "insecure"


class Options:
    """The settings of a run. An attribute's name is its flag, its config key and its keyword."""

    recursive: bool = crawling("-r", "follow internal links", switch)
    internal: str = crawling("POLICY", "check, ignore or follow internal links", POLICY, "check")
    external: str = crawling("POLICY", "check, ignore or follow external links", POLICY, "check")
    depth: int | None = crawling("-d N", "read pages up to N clicks away; implies -r", whole(0))
    run_once: bool = crawling("-N", "read only the start pages: --depth 0", switch)
    accepted_hosts: tuple[str, ...] = crawling("-H A,B", "more internal hosts: host or host:port")
    within: str | None = crawling("PREFIX", "follow only pages under this URL")
    ignore: tuple[str, ...] = crawling("-i A,B", "skip these host/path prefixes")
    exclude: tuple[re.Pattern[str], ...] = crawling("REGEX...", "skip matching URLs", regex)
    include: tuple[re.Pattern[str], ...] = crawling("REGEX...", "skip all other URLs", regex)
    types: tuple[str, ...] = crawling("-t A,B", "only these tags; CSS is style", str.lower)
    anchors: str = crawling(
        "WHERE", "verify #fragments: none, internal or all", one_of("none", "internal", "all"),
        "internal",
    )  # fmt: skip
    strict: bool = crawling("-C", "white space around a link makes it broken", switch)
    sitemap: bool = crawling("", "also start from the sitemaps, and list orphan pages", switch)
    robots: bool = crawling("", "obey robots.txt on internal hosts", switch)
    max_urls: int = crawling("N", "stop after requesting N URLs", whole(1), "1000000")
    max_time: float = crawling("TIME", "stop after this long; 0 never does", duration, "0")
    max_page_size: int = crawling("SIZE", "read no page larger than this, unpacked", size, "32M")

    threads: int = requests("-w --workers N", "requests in flight", whole(1, 1000), "32")
    per_host: int = requests("N", "requests in flight to one host", whole(1, 1000), "8")
    processes: int | None = requests(
        "N", "helper processes; 0 for none (default: chosen by the work)", whole(0, 64)
    )
    timeout: float = requests("-T TIME", "for one whole request; 0 waits forever", duration, "10")
    retries: int = requests("N", "for time-outs, resets, 429 and 502-504", whole(0, 100), "2")
    delay: tuple[float, float] = requests(
        "TIME", "between requests to one host; MIN-MAX is random", pause, "0"
    )
    method: str = requests("METHOD", "get, or head if it will do", one_of("get", "head"), "get")
    no_redirects: bool = requests("", "report a redirect itself, as ok", switch)
    max_redirects: int = requests("N", "longest chain of redirects", whole(0, 100), "20")
    accept: tuple[tuple[int, int], ...] = requests(
        "A,B", "statuses that count as ok, such as 403,500-599", statuses
    )
    user_agent: str = requests("TEXT", "the User-Agent", one_line, f"linkcheck/{__version__}")

    username: str | None = access("-u NAME", "for Basic authentication")
    password: str | None = access("-p TEXT", "its password; also LINKCHECK_PASSWORD")
    header: tuple[tuple[str, str], ...] = access("-D TEXT...", "send 'Name: value'", header_field)
    cookies: str | None = access("FILE", "send the cookies of a Netscape cookies.txt")
    safe: tuple[re.Pattern[str], ...] = access(
        "REGEX...", "request matching links even if they look like actions", regex
    )
    ca_file: str | None = access("FILE", "trust these certificates beside the system's")
    client_cert: str | None = access("FILE", "PEM file with a client certificate and its key")
    insecure: bool = access("", "do not verify certificates", switch)

    root: str | None = local("DIR", "the directory that / means")
    site_url: str | None = local("URL", "where the root is published; links to it stay on disk")
    pretty_urls: bool = local("", "about may mean about.html", switch)

    format: str | None = reports(
        "-f FORMAT", f"{', '.join(FORMAT_NAMES)} (default: lines)", one_of(*FORMAT_NAMES)
    )
    report_type: str = reports(
        "-E TYPE", "errors, summary or all", one_of("errors", "summary", "all"), "errors"
    )
    print_all: bool = reports("", "list every link: --report-type all", switch)
    fail_on: str = reports("LEVEL", ", ".join(FAIL_LEVELS), one_of(*FAIL_LEVELS), "broken")
    output: str | None = reports("-o FILE", "write the report; the extension picks the format")
    console: bool = reports("-c", "print a written or mailed report too", switch)
    when: str = reports(
        "-W WHEN", "report always, on error or on change", one_of("always", "error", "change"),
        "always",
    )  # fmt: skip
    show_source: bool = reports("-S", "show each link's tag as written", switch)
    newline: str = reports("KIND", "dos, mac, unix or system", one_of(*NEWLINES), "system")
    quiet: bool = reports("-q", "no places, statistics or progress", switch)
    progress: bool = reports("-P", "show progress even without a terminal", switch)
    verbose: int = reports("-v", "log each page read; -vv each request too", loudness, "0")
    log: str | None = reports("FILE", "append a log to this file")
    log_rotate: int = reports("N", "start a new log and keep N earlier ones", whole(0, 999), "0")
    config: str | None = reports("FILE", "read options from an INI file; also LINKCHECK_CONFIG")

    address: tuple[str, ...] = mailing("-a A,B", "mail the report to these addresses", mailbox)
    from_: str | None = mailing("ADDRESS", "the sender (default: linkcheck@HOST)", mailbox)
    subject: str | None = mailing("TEXT", "the subject (default: the outcome)")
    smtp: str = mailing("-s HOST", "the mail server", one_line, "localhost")
    port: int | None = mailing("N", "its port (default: 25, with --tls 587)", whole(1, 65535))
    tls: bool = mailing("", "use verified STARTTLS, or plain TLS on port 465", switch)
    smtp_username: str | None = mailing("NAME", "log in to the mail server; needs --tls")
    smtp_password: str | None = mailing("TEXT", "its password; also LINKCHECK_SMTP_PASSWORD")

    baseline: str | None = memory("FILE", "pass over the problems listed in this file")
    write_baseline: str | None = memory("FILE", "list today's problems in this file, and pass")
    state: str | None = memory("FILE", "keep a cache and a history in this SQLite file")
    resume: bool = memory("", "go on from an interrupted run", switch)
    cache_max_age: float = memory("TIME", "reuse external successes this young", duration, "1d")
    mirror: str | None = memory("DIR", "save every internal page and file; implies -r")
    clean: bool = memory("", "strip active content from mirrored HTML", switch)

    hosts: Mapping[str, dict[str, Any]]  # The config file's sections, by host or host:port.
    overrides: Mapping[str, Any]  # What was given outside that file, and so beats its sections.

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(DEFAULTS, **values)

    def accepts(self, status: int) -> bool:
        return any(low <= status <= high for low, high in self.accept)


def flag_of(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def default_of(option: Option) -> Any:
    if option.default is not None:
        return option.convert(option.default)
    return () if option.repeats else False if option.convert is switch else None


OPTIONS = {name: value for name, value in vars(Options).items() if isinstance(value, Option)}
DEFAULTS = {name: default_of(option) for name, option in OPTIONS.items()}
NAMES = {flag: name for name in OPTIONS for flag in (flag_of(name), *OPTIONS[name].aliases)}
NEEDS = {
    "clean": ("mirror",),
    "log_rotate": ("log",),
    "resume": ("state", "mirror"),
    "smtp_username": ("tls",),
}


def parse_values(
    given: Mapping[str, object], where: str = "", allowed: Collection[str] = OPTIONS
) -> dict[str, Any]:
    """Convert one layer of settings, and spell out its shorthands."""
    values = {}
    for key, value in given.items():
        name = NAMES.get(flag_of(str(key)), "")
        if name not in allowed:
            raise UsageError(f"{where}unknown option {str(key).split(' ')[0]!r}")
        try:
            if value is not None:
                values[name] = OPTIONS[name].parse(value)
        except ValueError as error:
            raise UsageError(f"{where}{flag_of(name)}: {error}") from None
    if values.get("recursive") or values.get("mirror") or "depth" in values:
        values.setdefault("internal", "follow")
    elif "recursive" in values:
        values.setdefault("internal", "check")
    if values.get("run_once"):
        values["depth"] = 0
    if values.get("print_all"):
        values["report_type"] = "all"
    if values.get("output") == "-":
        values["output"] = None
    if ":" in values.get("username", ""):  # As curl takes it. No Basic user name has a colon.
        values["username"], _, values["password"] = values["username"].partition(":")
    return values


def read_ini(path: str) -> dict[str, dict[str, str]]:
    import configparser

    parser = configparser.ConfigParser(interpolation=None, default_section="")
    try:
        parser.read_string(read_text(path, "config file"), path)
    except (configparser.DuplicateOptionError, configparser.DuplicateSectionError) as error:
        advice = "given twice; put further values on indented lines"
        raise UsageError(f"{path}:{error.lineno}: {advice}") from None
    except configparser.ParsingError as error:  # Its own message quotes the line, secrets and all.
        line = getattr(error, "lineno", None) or error.errors[0][0]
        raise UsageError(f"{path}:{line}: expected 'name = value' under [linkcheck]") from None
    return {
        title: {key: bare_value(key, value) for key, value in parser[title].items()}
        for title in parser.sections()
    }


def bare_value(key: str, value: str) -> str:
    """Drop the quotes around each line and a comment after it. Free text may hold a `#`."""
    comment = r"(?:[ \t]+[#;].*)?"
    is_free_text = re.search("password|header|subject|agent", key)
    line = rf"""(?m)^(?:(["'])(.*?)\1{comment}|(.*?){"" if is_free_text else comment})$"""
    return re.sub(line, lambda match: match[2] or match[3] or "", value)


def read_config(path: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return a config file's general settings, and those for single hosts."""
    general, hosts = {}, {}
    for title, keys in read_ini(path).items():
        words, where = title.lower().split(), f"{path} [{title}]: "
        if words == ["linkcheck"]:
            general = parse_values(keys, where, OPTIONS.keys() - {"config"})
        elif len(words) == 2 and words[0] == "host" and "/" not in words[1]:
            hosts[words[1]] = parse_values(keys, where, HOST_KEYS)
        else:
            raise UsageError(f"{where}expected [linkcheck] or [host NAME]")
    return general, hosts


def load_options(given: Mapping[str, object]) -> Options:
    """Lay the given settings over the environment's, the config file's and the defaults."""
    values = parse_values(given)
    general, hosts = read_config(values["config"]) if values.get("config") else ({}, {})
    for name in "password", "smtp_password":
        if secret := os.environ.get(f"LINKCHECK_{name.upper()}"):
            general[name] = secret
    options = Options({**general, **values, "hosts": hosts, "overrides": values})
    for name, others in NEEDS.items():
        if getattr(options, name) and not any(getattr(options, other) for other in others):
            raise UsageError(f"{flag_of(name)} needs {' or '.join(map(flag_of, others))}")
    if options.when == "change" and not (options.state or options.mirror):
        raise UsageError("--when change needs --state")
    return options


# == Records =======================================================================================

# How much of a body is wanted. Each level includes those before it.
READ_NOTHING, READ_PAGE, READ_SITEMAP, READ_ROBOTS = range(4)

# A link as an extractor finds it: offset, tag, value, the tag as written, and the markup within.
Found = tuple[int, str, str, str, str]


class Links:
    """What an extractor has found in one document so far. The links are kept in columns."""

    def __init__(self) -> None:
        self.values: list[str] = []
        self.tags: list[str] = []
        self.written: list[str] = []
        self.texts: list[str] = []
        self.lines: list[int] = []
        self.columns: list[int] = []
        self.anchors: list[str] = []
        self.sheets: list[str] = []
        self.traits: set[str] = set()
        self.base: str | None = None
        self.title: str | None = None
        self.refresh: str | None = None
        # Where the next stretch of text begins.
        self.line = 1
        self.column = 1

    def add(self, found: Sequence[Found], text: str, end: int = 0) -> None:
        """Take the links of `text`, in order. The next call goes on from offset `end`."""
        fields: list[Any] = list(itertools.chain.from_iterable(found))  # zip(*) is slower.
        self.tags += fields[1::5]
        self.values += fields[2::5]
        self.written += fields[3::5]
        self.texts += fields[4::5]
        line, line_start = self.line, 1 - self.column
        lines, columns = self.lines, self.columns
        previous = 0
        for offset in (*fields[::5], end):
            newline = text.rfind("\n", previous, offset)
            if newline >= 0:
                line += text.count("\n", previous, offset)
                line_start = newline + 1
            lines.append(line)
            columns.append(offset - line_start + 1)
            previous = offset
        self.line, self.column = lines.pop(), columns.pop()

    def add_at(self, line: int, column: int, tag: str, value: str, written: str) -> None:
        self.line, self.column = line, column
        self.add([(0, tag, value, written, "")], "")

    def keep_tags(self, tags: Collection[str]) -> None:
        wanted = [tag in tags for tag in self.tags]
        columns: list[list[Any]] = [self.values, self.tags, self.written, self.texts]
        for column in *columns, self.lines, self.columns:
            column[:] = itertools.compress(column, wanted)
        self.sheets = sorted(set(self.sheets).intersection(self.values))


class Trait:
    """What a page may show about itself, beside its links."""

    NOFOLLOW = "nofollow"
    SIGN_IN = "sign-in"  # It offers a way to sign in.
    SIGN_OUT = "sign-out"
    SCRIPT = "script"
    BLANK = "blank"  # It has no text,
    SHORT = "short"  # or next to none.
    ERROR = "error"  # It says that it is an error page.


class Source(NamedTuple):
    """One occurrence of a link. Lines and columns count characters, from 1."""

    page: str
    line: int
    column: int
    tag: str
    text: str
    html: str | None = None  # The tag as written, with --show-source.


class Page(NamedTuple):
    """The links that a document uses and the anchors that it defines.

    A site has millions of occurrences, so they are packed, and unpacked only for a report.
    """

    kind: str  # html, css, markdown, robots, urlset or sitemapindex
    packed_links: str
    packed_places: bytes  # Every line, then every column.
    packed_markup: bytes  # Every tag, then every tag as written, then every text; or none.
    anchors: frozenset[str] = frozenset()
    sheets: Sequence[str] = ()  # Links that load a stylesheet.
    padded: Sequence[int] = ()  # Occurrences with white space around their value.
    rooted: Sequence[str] = ()  # In a file, the links that were written from the root.
    rules: str = ""  # The text of a robots.txt.

    @property
    def links(self) -> list[str]:
        """The absolute link of each occurrence."""
        return self.packed_links.split("\n") if self.packed_links else []


class Job(NamedTuple):
    """One hop to request."""

    key: str  # The URL, and anything else that makes this another question.
    url: str
    read: int = READ_NOTHING
    method: str = "GET"
    save: bool = False
    cookie: str = ""
    condition: tuple[str, str] | None = None  # The header that asks "only if changed".
    body: bytes | None = None


class Response(NamedTuple):
    """The facts about one hop. Judging them comes later."""

    status: int | None = None
    location: str | None = None
    page: Page | None = None
    covers: int = READ_ROBOTS  # Asking with a higher level than this would tell more.
    error: str | None = None
    detail: str = ""
    transient: bool = False
    retry_after: float = 0.0
    cookies: Sequence[str] = ()
    condition: tuple[str, str] | None = None
    saved: int | None = None  # The size of the mirrored file.
    cached: bool = False  # An earlier run was told this, and this run has not asked.

    @property
    def is_final(self) -> bool:
        """Whether asking for more of the body would tell nothing new."""
        return self.covers == READ_ROBOTS

    @property
    def is_page(self) -> bool:
        """Whether the body has links, be it read or not."""
        return bool(self.page) or self.covers == READ_NOTHING

    @property
    def refuses(self) -> bool:
        """Whether this is how a rate limiter answers."""
        return self.status in (429, 503)

    @property
    def retryable(self) -> bool:
        return self.transient or self.status in (429, 502, 503, 504)


class Redirect(NamedTuple):
    status: int
    url: str


class Unreadable(Exception):
    """A request or its body failed, for one of the reasons that a Result can give."""

    def __init__(self, reason: str, detail: str = "", transient: bool = False) -> None:
        self.response = Response(error=reason, detail=detail, transient=transient)


# == URLs ==========================================================================================

# A link is one ASCII string without white space: a site has millions, and they are stored and sent
# between processes. Its start tells its kind: a web URL, the path of a file, a Mark, or any other
# scheme. Only this section and `file_link` spell these out. No page on the web can spell a file.

WEB = "http://", "https://"
DEFAULT_PORTS = {"http": "80", "https": "443"}
LONGEST_URL = 32_768
CONTROLS_AND_SPACE = "".join(map(chr, range(33)))
SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*):")
PLAIN_PATH = re.compile(r"(?:[-\w][-\w.]{0,200}/){0,20}[-\w][-\w.]{0,200}", re.ASCII)
AUTHORITY = re.compile(r"[/\\]*([^/\\?]*)")
UNSAFE = re.compile(r"[^!-~]+")
UNSAFE_IN_PATH = re.compile(r"[^!$-;=@-\]_a-z|~]+")
UNSAFE_IN_QUERY = re.compile(r"[^!$-&(-;=?-~]+")
UNSAFE_IN_FRAGMENT = re.compile(r"[^!#-;=?-_a-~]+")
SAFE_IN_FRAGMENT = UNSAFE_IN_FRAGMENT.sub("", bytes(range(128)).decode()).encode()
NOT_IN_HOST = re.compile(r"[\0- #%/:<>?@\[\\\]^|\x7f]")


class Mark:
    """What starts a link whose verdict is known without a request."""

    MALFORMED = "!"
    UNROOTED = "~"  # It is from the root, and the root is unknown or is GitHub's.
    OUTSIDE = "<"  # It leads to this disk, but outside the repository.
    TEMPLATE = "{"  # A site generator will fill it in.
    UNBUILT = "^"  # Only the built site can tell where it leads.


MARKS = Mark.MALFORMED, Mark.UNROOTED, Mark.OUTSIDE, Mark.TEMPLATE, Mark.UNBUILT


def is_web(link: str) -> bool:
    return link.startswith(WEB)


def is_file(link: str) -> bool:
    return link.startswith("/")


def mark_of(link: str) -> str | None:
    return link[0] if link.startswith(MARKS) else None


def unmarked(link: str) -> str:
    return link[1:] if link.startswith(MARKS) else link


def is_local(link: str) -> bool:
    """Say whether a link is to a file, or would be if it could be resolved."""
    return is_file(link) or mark_of(link) not in (None, Mark.MALFORMED)


def escape(text: str, unsafe: re.Pattern[str], encoding: str = "utf-8") -> str:
    """Percent-encode what is unsafe, and leave escapes that are already there."""
    if not unsafe.search(text):
        return text
    if encoding != "utf-8":
        text = re.sub(r"[^\0-\x7f]+", lambda match: legacy_bytes(match[0], encoding), text)
    return unsafe.sub(lambda match: quote(match[0], safe="", errors="surrogateescape"), text)


def legacy_bytes(text: str, encoding: str) -> str:
    """Encode a legacy page's query. Bytes from 128 up become the surrogates that stand for them."""
    data = text.encode(encoding, "xmlcharrefreplace")
    return re.sub(rb"&#(\d+);", rb"%26%23\1%3B", data).decode("ascii", "surrogateescape")


def trim(value: str) -> str:
    value = value.strip(CONTROLS_AND_SPACE)
    return value if value.isprintable() else re.sub("[\t\n\r]", "", value)


def without_login(text: str) -> str:
    """Drop `user:password@` from anything in a text that looks like a URL."""
    return re.sub(r"(?<=//)[^/\s\0]*@", "", text) if "@" in text else text


def opaque(value: str) -> str:
    """Return a link that is never requested, in a form that is short and safe to show."""
    address = without_login(value.partition("#")[0][:2000])
    return escape(address[:100] if address[:5].lower() == "data:" else address, UNSAFE)


def resolve(address: str, base: str = "", encoding: str = "utf-8") -> str:
    """Return the link that a trimmed address without a fragment means on the page `base`."""
    if PLAIN_PATH.fullmatch(address) and base.endswith("/") and "?" not in base:
        return base + address  # As the rest would find, several times more slowly.
    scheme, rest = base[: base.find(":")], address
    relative = bool(base)
    if match := SCHEME.match(address):
        relative = match[1].lower() == scheme
        scheme, rest = match[1].lower(), address[match.end() :]
    if scheme not in DEFAULT_PORTS:
        return opaque(f"{scheme}:{rest}") if scheme else Mark.MALFORMED + opaque(address)
    try:
        if len(address) > LONGEST_URL:
            raise ValueError("too long")
        if relative and rest[:2].replace("\\", "/") != "//":
            origin, rest = origin_of(base), from_root(rest, path_of(base))
        else:
            _, authority, rest = AUTHORITY.split(rest, maxsplit=1)
            origin = f"{scheme}://{parse_site(authority.rpartition('@')[2], scheme)}"
    except ValueError:
        return Mark.MALFORMED + opaque(address)
    path, mark, query = rest.partition("?")
    return origin + parse_path(path) + mark + escape(query, UNSAFE_IN_QUERY, encoding)


def from_root(address: str, base_path: str) -> str:
    if address.startswith(("/", "\\")):
        return address
    if not address:
        return base_path
    path = base_path.partition("?")[0]
    return (path if address[0] == "?" else path[: path.rfind("/") + 1]) + address


def parse_path(path: str) -> str:
    path = escape(path.replace("\\", "/"), UNSAFE_IN_PATH) or "/"
    if "/." not in path and "/%2" not in path:
        return path
    kept: list[str] = []
    for segment in path[1:].split("/"):
        dots = segment.lower().replace("%2e", ".")
        if dots == "..":
            del kept[-1:]
        elif dots != ".":
            kept.append(segment)
    return "/".join(["", *kept, ""] if dots in (".", "..") else ["", *kept])


@functools.lru_cache(maxsize=4096)
def parse_site(authority: str, scheme: str = "") -> str:
    """Return `host` or `host:port` in its one true spelling, or raise ValueError."""
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[^:]{1,1000})(?::([0-9]{0,100}))?", authority)
    if not match or int(match[2] or 0) > 65535:
        raise ValueError("bad host or port")
    host, port = parse_host(match[1]), match[2] and str(int(match[2]))
    return f"{host}:{port}" if port and port != DEFAULT_PORTS.get(scheme) else host


def parse_host(host: str) -> str:
    if host.startswith("[") and host.endswith("]"):
        return f"[{ipaddress.IPv6Address(host[1:-1])}]"
    host = unquote(host, errors="strict")
    host = host.lower() if host.isascii() else to_ascii(host)
    if not host or NOT_IN_HOST.search(host):
        raise ValueError("bad host")
    labels = host.removesuffix(".").split(".")
    return parse_ipv4(labels) if re.fullmatch(r"\d+|0x[0-9a-f]*", labels[-1]) else host


def to_ascii(host: str) -> str:
    """Map a name as browsers do. Python's idna codec would turn faß.de into another domain."""
    visible = re.sub("[\xad\u200b\u2060\u2064\ufe00-\ufe0f\ufeff]", "", host)
    folded = (c if c in "ßς" else c.casefold() for c in unicodedata.normalize("NFKC", visible))
    name = unicodedata.normalize("NFKC", "".join(folded)).replace("。", ".")
    if "\ufffd" in name or not re.sub("[\u200c\u200d]", "", name).isprintable():
        raise ValueError("bad host")
    return ".".join(
        label if label.isascii() else "xn--" + label.encode("punycode").decode()
        for label in name.split(".")
    )


def parse_ipv4(parts: list[str]) -> str:
    """Read the decimal, octal, hexadecimal and shortened forms of an address."""
    if len(parts) > 4 or not all(re.fullmatch(r"\d+|0x[0-9a-f]*", part) for part in parts):
        raise ValueError("bad address")
    *leading, last = (
        int(part[2:] or "0", 16) if part[:2] == "0x" else int(part, 8 if part[0] == "0" else 10)
        for part in parts
    )
    if last >= 256 ** (4 - len(leading)):
        raise ValueError("bad address")
    return str(ipaddress.IPv4Address(bytes(leading) + last.to_bytes(4 - len(leading), "big")))


def origin_of(url: str) -> str:
    """Return `scheme://host:port`, or nothing for a link that is not on the web."""
    return url[: url.find("/", 8)] if is_web(url) else ""


def site_of(url: str) -> str:
    """Return `host:port`. The default ports of http and https are one site."""
    return url.split("/", 3)[2] if is_web(url) else ""


def path_of(url: str) -> str:
    """Return the path and the query."""
    return url[len(origin_of(url)) :]


def endpoint_of(url: str) -> tuple[str, str]:
    """Return the host, with any brackets, and the port."""
    host, colon, port = site_of(url).rpartition(":")
    if colon and port.isdigit():
        return host, port
    return site_of(url), DEFAULT_PORTS.get(url.partition(":")[0], "")


def host_names(url: str) -> tuple[str, str]:
    """Return the two ways in which an option can name a URL's host: without and with the port."""
    host, port = endpoint_of(url)
    return host, f"{host}:{port}"


def parse_host_name(text: str, option: str) -> str:
    name = re.split("://|@", text)[-1]
    try:
        return parse_site(name.rstrip("/"))
    except ValueError:
        raise UsageError(f"{option}: {name!r} is no host or host:port") from None


# == Actions =======================================================================================

# Applications delete, publish and sign out on a plain GET, so a request that carries a login is
# made only if its address looks like reading. The names in an address (its path's segments and its
# query's keys and values) are split into words, and the rules go by kinds of word.


# These verbs act on whatever stands beside them in an address.
DESTRUCTIVE_VERBS = word_set("""
    del delete remove destroy erase trash untrash purge wipe rollback revert undo revoke ban unban
    unsubscribe deactivate uninstall unpublish unapprove unwatch unfollow impersonate
""")
# These are also the names of ordinary pages, so they count only with an id or a query.
OTHER_VERBS = word_set("""
    accept activate add apply approve archive assign block buy cancel checkout clear clone close
    confirm copy create decline deny disable dismiss drop duplicate edit empty enable execute flag
    flush follow hide install invite join kill leave like lock mark merge move patrol pay pin
    publish rebuild refund reject rename reopen resend reset restart restore retry run save send set
    spam star start stop submit subscribe suspend switch sync toggle unblock unlock update upgrade
    vote watch
""")
# In an administration area, opening the form for something new may already create it.
ADMIN_WORDS = word_set("new editor customize compose cron import export setup repair")
ADMIN_AREAS = word_set("acp adm admin admincp administration administrator backend manage wpadmin")
# What follows one of these is a topic or a person, whatever it is called.
TOPIC_FOLDERS = word_set("""
    author blog category commands doc docs documentation faq guide guides help manual reference tag
    tags topics tutorial user users wiki
""")
TEXT_KEYS = word_set("title id q s query search tag term name page category")
COMMAND_KEYS = word_set("action do act op cmd command task operation")
READING_COMMANDS = word_set("""
    backlink browse compare detail details diff display download feed get help history home index
    info list login media print raw read recent render revisions rss search show view
""")
ASSET_ENDINGS = word_set("avif css eot gif ico jpeg jpg js mjs otf png svg ttf webp woff woff2")

SIGN_OUT = (
    r"(?:log|sign) ?(?:out|off)|(?:end|destroy|close) ?session|sessions? ?(?:end|destroy)"
    r"|abmelden|ausloggen|d[eé]connexion|se d[eé]connecter|cerrar sesi[oó]n|uitloggen"
)
SIGN_IN = r"(?:wp |service ?|user ?|special user )?(?:log|sign) ?(?:in|on)|sso"
TOKEN_KEY = (
    r"(?<!page)(?<!next)token|nonce|[cx]srf|sectok|(?:sess|post|form)key|^hash$|^[\da-f]{32}$"
)


def words_of(name: str) -> list[str]:
    """Split `deleteUser.php` into `delete` and `user`."""
    stem = compiled(r"\.(?:php\d?|[sx]?html?|as[ph]x?|jspa?|cgi|pl|py|do|action)$").sub("", name)
    return [word.lower() for word in compiled(r"[A-Z]+(?![a-z])|[^\W_][^\W_A-Z]*").findall(stem)]


def segments_of(url: str) -> list[str]:
    path = path_of(url).partition("?")[0]
    return [unquote(segment.partition(";")[0]) for segment in path.split("/") if segment]


def parameters_of(url: str) -> list[tuple[str, str]]:
    pairs = (pair.partition("=") for pair in re.split("[&;]", url.partition("?")[2]) if pair)
    return [(unquote_plus(key), unquote_plus(value)) for key, _, value in pairs]


def is_asset(url: str) -> bool:
    return url.partition("?")[0].rpartition(".")[2].lower() in ASSET_ENDINGS


def says_sign_out(name: str) -> bool:
    """A longer name is an article about it."""
    words = words_of(name)
    return len(words) <= 4 and bool(compiled(rf"(?:{SIGN_OUT})\b").search(" ".join(words)))


def says_sign_in(name: str) -> bool:
    return bool(compiled(SIGN_IN).fullmatch(" ".join(words_of(name))))


def signs_out(url: str) -> bool:
    segments = segments_of(url)[: -1 if is_asset(url) else None]
    names = [*segments, " ".join(segments[-2:]), *itertools.chain(*parameters_of(url))]
    return any(map(says_sign_out, names))


def admin_area(url: str) -> str | None:
    """Return the URL's part up to the name of an administration area, if it is in one."""
    segments = segments_of(url)
    for index, (parent, segment) in enumerate(zip(["", *segments], segments)):
        is_topic = parent.lower() in TOPIC_FOLDERS and segment.isalpha()
        if "".join(words_of(segment)) in ADMIN_AREAS and not is_topic:
            return "/".join([site_of(url), *segments[: index + 1]])
    return None


def parameter_acts(key: str, value: str) -> bool:
    key_words = words_of(key)
    name = "".join(key_words)
    if compiled(TOKEN_KEY).search(name):
        return bool(value)
    if key_words and (name.rstrip("0123456789") in COMMAND_KEYS or key_words[-1] == "action"):
        command = words_of(value)
        is_reading = not READING_COMMANDS.isdisjoint(command) and not has_verb(command)
        return bool(command) and not is_reading
    if "/" in value:  # A route, as in ?r=post/delete.
        return path_acts(value.split("/"), has_query=True)
    commands = key_words if name in TEXT_KEYS else key_words + words_of(value)[:1]
    is_verb = name in OTHER_VERBS and name not in ("start", "archive")  # Those two select pages.
    return is_verb or not DESTRUCTIVE_VERBS.isdisjoint(commands)


def has_verb(words: Collection[str]) -> bool:
    return not (DESTRUCTIVE_VERBS.isdisjoint(words) and OTHER_VERBS.isdisjoint(words))


def path_acts(segments: list[str], has_query: bool) -> bool:
    """Say whether a path holds a verb and something for it to act on."""
    undated = compiled(r"/(?:19|20)\d\d(?:/\d\d){1,2}(?=/)").sub("", "/" + "/".join(segments))
    has_id = compiled(r"(?i)/(?:\d+|(?=[a-f-]*\d)[\da-f-]{8,})(?:/|$)").search(undated)
    for parent, segment in zip(["", *segments], segments):
        words = words_of(segment)
        if not 0 < len(words) <= 3:  # A longer name is an article's.
            continue
        if (has_query or has_id) and has_verb([words[0], words[-1]]):
            return True
        is_topic = parent.lower() in TOPIC_FOLDERS or segment.endswith((".html", ".htm"))
        if len(words) == 1 and words[0] in DESTRUCTIVE_VERBS and len(segments) > 1 and not is_topic:
            return True
    return False


def looks_like_action(url: str, start_urls: Collection[str]) -> bool:
    parameters, segments = parameters_of(url), segments_of(url)
    if signs_out(url) or any(itertools.starmap(parameter_acts, parameters)):
        return True
    if is_asset(url):
        return path_acts(segments[:-1], has_query=False)
    if url.partition("?")[0] in start_urls:  # Another view of a page that the user asked for.
        return False
    if area := admin_area(url):
        words = [word for segment in segments for word in words_of(segment)]
        may_act = has_verb(words) or not ADMIN_WORDS.isdisjoint(words)
        return may_act or area not in map(admin_area, start_urls)
    return path_acts(segments, bool(parameters))


# == Targets =======================================================================================

FILE_KINDS = {
    **dict.fromkeys((".html", ".htm", ".shtml"), "html"),
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    ".xhtml": "xhtml",
    ".css": "css",
}
SITEMAP_ENDINGS = ".xml", ".xml.gz"


def file_kind(path: str) -> str | None:
    return FILE_KINDS.get(path[path.rfind(".") :].lower())


class Targets:
    """What the user asked to check."""

    def __init__(self, typed: Iterable[str]) -> None:
        self.links: list[str] = []  # Start URLs, with their fragments.
        self.paths: list[str] = []
        self.logins: dict[str, tuple[str, str]] = {}  # From `user:password@`, by origin.
        for target in typed:
            if os.path.exists(target):
                self.add_path(target)
            elif target[:5].lower() == "file:":
                self.add_path(urllib.request.url2pathname(re.sub("^//[^/]*", "", target[5:])))
            else:
                self.add_url(with_scheme(trim(target)))
        if not self.links and not self.paths:
            raise UsageError("nothing to check: give a URL, a file or a directory")

    @property
    def names(self) -> list[str]:
        return [*self.links, *self.paths]

    def add_path(self, path: str) -> None:
        if not os.path.exists(path):
            raise UsageError(f"{path}: no such file or directory")
        if not (os.path.isdir(path) or file_kind(path) or path.endswith(SITEMAP_ENDINGS)):
            raise UsageError(f"{path} is no HTML, CSS, Markdown or sitemap; for a list use - <FILE")
        self.paths.append(path)

    def add_url(self, typed: str) -> None:
        address, _, fragment = typed.partition("#")
        url = resolve(address)
        if not is_web(url):
            raise UsageError(f"{re.sub('//.*@', '//', typed)!r} is no valid http or https URL")
        if match := re.match(r"\w+:/*([^/\\?]+)@", address):
            name, _, password = match[1].partition(":")
            self.logins[origin_of(url)] = unquote(name), unquote(password)
        self.links.append(f"{url}#{escape(fragment, UNSAFE_IN_FRAGMENT)}" if fragment else url)


def with_scheme(typed: str) -> str:
    """Complete a typed address, unless it looks like a mistyped path."""
    if re.match(r"(?i)(?:https?|mailto|tel):|[a-z][a-z0-9+.-]+://", typed):
        return typed
    with contextlib.suppress(ValueError):
        return f"http://[{ipaddress.IPv6Address(typed)}]"
    first = re.split(r"[/?#]", typed)[0].rpartition("@")[2]
    host, has_port = re.subn(r":\d+$", "", first)
    if re.fullmatch(r"(?i)localhost|\d+(\.\d+){3}|\[.*\]", host):
        return "http://" + typed
    like_a_path = first.startswith(".") or "\\" in first or os.path.isdir(first) or file_kind(first)
    if like_a_path or not (has_port or "." in host):
        raise UsageError(f"{re.sub('.*:.*@', '', typed)}: no such file or directory")
    return ("https://" if "." in host else "http://") + typed


def listed_targets(text: str) -> list[str]:
    lines = (re.sub(r"^#.*|\s#(\s.*)?$", "", line.strip()).strip() for line in text.splitlines())
    return list(filter(None, lines))


# == CSS ===========================================================================================

# Every part may end at the end of the text, so that nothing unfinished is scanned twice. The
# bounds on repeated groups, here and below, bound the memory that the pattern engine takes.
CSS_STRING = r"""(?:"[^"\\\n]*(?:\\.[^"\\\n]*){0,9999}"?|'[^'\\\n]*(?:\\.[^'\\\n]*){0,9999}'?)"""
CSS_TOKEN = rf"""(?isx) (?=[/"'\\@uUiI()]) (?:
      /\*.*?(?:\*/|\Z)
    | @(?:namespace|supports|(?:-moz-)?document)\b [^;{{]*  # These name URLs and load none.
    | (?P<import>@import\s*)? (?:
          (?<![\w-]) url\(\s* (?P<url>{CSS_STRING}|[^\\)]*(?:\\.[^\\)]*){{0,9999}}) \s*\)?
        | (?P<string>{CSS_STRING}) )
    | (?P<set>image-set\() | (?P<open>\() | (?P<close>\)) | \\. )"""


def css_links(css: str, offset: int = 0) -> Iterator[tuple[Found, bool]]:
    """Yield each link, and whether it is imported. `offset` is that of the CSS in its document."""
    depth = 0  # Of parentheses within image-set(), where a plain string is a URL too.
    for match in re.finditer(CSS_TOKEN, css):
        kind = match.lastgroup
        if kind == "url" or (kind == "string" and (match["import"] or depth == 1)):
            value = css_value(match[kind])
            if value and not value.startswith("#"):
                yield (offset + match.start(), "style", value, match[0], ""), bool(match["import"])
        elif kind == "set" or (depth and kind == "open"):
            depth += 1
        elif depth and kind == "close":
            depth -= 1


def css_value(written: str) -> str:
    if written.startswith(("'", '"')):
        written = written[1:].removesuffix(written[0])
    elif re.search(r"""(?<!\\)["'(]""", written):
        return ""  # A browser drops the declaration.
    else:
        written = written.rstrip()
    return re.sub(r"(?s)\\(?:([0-9a-fA-F]{1,6})\s?|\n|(.))", css_escape, written)


def css_escape(match: re.Match[str]) -> str:
    return html.unescape(f"&#x{match[1]};") if match[1] else match[2] or ""


def stylesheet_links(css: str) -> Links:
    links, found = Links(), list(css_links(css))
    links.add([link for link, _ in found], css)
    links.sheets += [link[2] for link, imported in found if imported]
    return links


# == HTML ==========================================================================================

# A page is read in two tiers. One pattern steps over the markup that can hold no link, and takes
# the plain `<a href>` and the plain id, which between them are nearly all that matters. Wherever it
# stops, the Scanner finds the end of the tag as the HTML standard does, and html.parser reads its
# attributes. html.parser is given whole tags only, because it reads 10 MB/s, takes quadratic time
# over unfinished markup, and differs between versions in where comments and raw text end.

LINK_ATTRIBUTES = {
    **dict.fromkeys(("audio", "embed", "frame", "iframe", "input", "track"), ("src",)),
    **dict.fromkeys(("a", "image", "use", "feimage"), ("href", "xlink:href")),
    **dict.fromkeys(("img", "source"), ("src", "srcset", "data-src", "data-srcset")),
    "area": ("href",),
    "link": ("href", "imagesrcset"),
    "meta": ("content",),
    "object": ("data",),
    "script": ("src", "href", "xlink:href"),
    "video": ("src", "poster"),
}
TAGS_WITH_BACKGROUND = "body", "table", "thead", "tbody", "tfoot", "tr", "td", "th"
LINK_TAGS = sorted({*LINK_ATTRIBUTES, *TAGS_WITH_BACKGROUND, "style"})
PREVIEW_IMAGES = word_set(
    "og:image og:image:url og:image:secure_url twitter:image twitter:image:src"
)
NO_LINK_RELATIONS = word_set("preconnect dns-prefetch pingback")
RAW_TEXT = word_set("script style textarea title xmp iframe noembed noframes plaintext")
NOTABLE_TAGS = {*LINK_ATTRIBUTES, *RAW_TEXT, "base", "form", "svg", "template"}
SPACE = " \t\n\f\r"

# Any tag, as the HTML standard delimits it.
TAG_NAME = re.compile(rf"<(/?[a-zA-Z][^{SPACE}/>]*)")
ATTRIBUTE = (
    rf"([^{SPACE}/>][^{SPACE}/>=]*)"
    rf"""(?:[{SPACE}]*=[{SPACE}]*("[^"]*"?|'[^']*'?|[^{SPACE}>]*))?"""
)
SOME_ATTRIBUTES = re.compile(rf"[{SPACE}/]*(?:{ATTRIBUTE}[{SPACE}/]*){{0,64}}")
SCRIPT_MARKS = rf"(?ai)<!(?=--)|-->|</?script[{SPACE}/>]"
LINK_TEXT = r"[^<]{0,300}(?:<(?!/?[aA][\s>])[^<]{0,300}){0,12}"
LINK_TEXT_REACH = 4000  # More than LINK_TEXT can look ahead.

# The first tier. It knows only plainly written markup, and stops at anything else. No repeat in it
# gains by backtracking, and saying so is a fifth faster where Python has sound possessive repeats.
POSSESSIVE = "+" if sys.version_info >= (3, 11, 5) else ""
DULL_NAME = rf"(?!(?:{'|'.join(sorted(NOTABLE_TAGS))})[ \t\n/>])[a-z][-a-z0-9]*{POSSESSIVE}"
DULL_ATTRIBUTES = rf"""(?:[ \t\n]+{POSSESSIVE}(?:
      class="[^"]*"
    | (?!id\b|style|href|name|xlink|background|data-(?:turbo-)?method)[a-z][-a-z0-9]*{POSSESSIVE}
      (?:="[^"]*"|='[^']*'|=[^{SPACE}"'>][^{SPACE}>]*|)
    | style="[^"(&@]*(?:(?<![lLtT])\([^"(&@]*){{0,4}}"  # Neither url( nor image-set( nor @import.
    )){{0,32}}{POSSESSIVE}"""
DULL_END = rf"{DULL_ATTRIBUTES}[ \t\n]*/?>"
CAPTURED_VALUE = rf"""=["']?(
      (?<=")[^"]*(?=") | (?<=')[^']*(?=') | (?<==)[^{SPACE}"'>][^{SPACE}>]*(?![^{SPACE}>])
    )["']?"""
NEXT_PLAIN_LINK = rf"""(?x) [^<]* (?: <(?:
            /(?!svg)[a-z][a-z0-9]*{POSSESSIVE}>
          | (?:span|div|code|li|p|td)(?:\ class="[^"]*"|)>  # The commonest, tried first for speed.
          | {DULL_NAME}{DULL_END}
        ) [^<]*{POSSESSIVE} ){{0,500}}{POSSESSIVE}
    (?:   (<a{DULL_ATTRIBUTES}[ \t\n]+href{CAPTURED_VALUE}{DULL_END}) (?=(%s))
        | <(?:(?:a|{DULL_NAME}){DULL_ATTRIBUTES}[ \t\n]+id|a\ name){CAPTURED_VALUE}{DULL_END}
        | )"""


def unescape_attribute(value: str) -> str:
    """Decode character references by the rule for attributes, which leaves `&copy=1` alone."""
    if "&" not in value:
        return value
    references = r"&(?:#([xX])0*([0-9a-fA-F]+);?|#0*([0-9]+);?|([a-zA-Z0-9]+[;=]?))"
    return compiled(references).sub(character_of, value)


def character_of(reference: re.Match[str]) -> str:
    is_hexadecimal, hexadecimal, decimal, name = reference.groups()
    if name:
        return named_references.get(name, reference[0])
    number = int((hexadecimal or decimal)[:9], 16 if is_hexadecimal else 10)  # Nine are too many.
    return html.unescape(f"&#{number};") or chr(number)


def srcset_links(srcset: str) -> list[str]:
    """A candidate's URL ends at white space, so it may hold commas; its descriptors end at one."""
    candidate = rf"([^{SPACE},][^{SPACE}]*)(?:(?<=,)|[^,(]*(?:\([^)]*\)?[^,(]*){{0,9}})"
    return [url.rstrip(",") for url in re.findall(candidate, srcset)]


def refresh_links(content: str) -> list[str]:
    match = re.match(r"(?is)\s*[\d.]+(?=[\s;,])\s*[;,]?\s*(?:url\s*=\s*)?(['\"]?)(.*)", content)
    if not match:
        return []
    return [match[2].partition(match[1])[0] if match[1] else match[2].rstrip()]


class Element(NamedTuple):
    """What a start tag means for us."""

    tag: str
    attributes: dict[str, str]
    links: list[tuple[str, str]]  # The tag that each counts under, and its value.
    anchors: list[str]
    traits: list[str]


def relations(attributes: dict[str, str]) -> set[str]:
    return set(attributes.get("rel", "").lower().split())


def is_refresh(attributes: dict[str, str]) -> bool:
    return attributes.get("http-equiv", "").lower() == "refresh"


def link_attributes(tag: str, attributes: dict[str, str]) -> Sequence[str]:
    """Return the names of the attributes in which a browser would find URLs to load or offer."""
    method = attributes.get("data-method") or attributes.get("data-turbo-method") or "get"
    if tag in TAGS_WITH_BACKGROUND:
        return ("background",)
    if tag == "meta":
        name = attributes.get("property") or attributes.get("name", "")
        has_links = is_refresh(attributes) or name.lower() in PREVIEW_IMAGES
    elif tag == "input":
        has_links = attributes.get("type", "").lower() == "image"
    elif tag == "link":
        has_links = not relations(attributes) or not relations(attributes) <= NO_LINK_RELATIONS
    else:
        has_links = method.lower() == "get"  # A script sends any other as a form.
    return LINK_ATTRIBUTES.get(tag, ()) if has_links else ()


def attribute_links(tag: str, attributes: dict[str, str]) -> Iterator[tuple[str, str]]:
    for name in filter(attributes.__contains__, link_attributes(tag, attributes)):
        text = attributes[name]
        if name.startswith("data-") and "{" in text:  # A script fills this one in.
            continue
        if "srcset" in name:
            values = srcset_links(text)
        else:
            values = refresh_links(text) if is_refresh(attributes) else [text]
        for value in values:
            # Only these two can lead to the page itself.
            if tag in ("a", "area") or value.strip(SPACE)[:1] not in ("", "#"):
                yield tag, value
    if "(" in attributes.get("style", ""):
        yield from (("style", link[2]) for link, _ in css_links(attributes["style"]))


def element_traits(tag: str, attributes: dict[str, str]) -> Iterator[str]:
    is_robots = tag == "meta" and attributes.get("name", "").lower() == "robots"
    submits = tag == "form" or (tag == "a" and not link_attributes(tag, attributes))
    if tag == "script":
        yield Trait.SCRIPT
    if is_robots and says_nofollow(attributes.get("content", "")):
        yield Trait.NOFOLLOW
    if tag == "input" and attributes.get("type", "").lower() == "password":
        yield Trait.SIGN_IN
    if submits and signs_out(attributes.get("action") or attributes.get("href", "")):
        yield Trait.SIGN_OUT


def says_nofollow(directives: str) -> bool:
    return not {"nofollow", "none"}.isdisjoint(directives.lower().replace(",", " ").split())


def attribute_runs(text: str, start: int) -> list[int]:
    """Return the bounds of a tag's attributes, in runs. The last is at its `>`, if it has one."""
    bounds = [start]
    while bounds[-1] < len(text) and text[bounds[-1]] != ">":
        bounds.append(match_end(SOME_ATTRIBUTES, text, bounds[-1]))
    return bounds


class TagParser(HTMLParser):
    """Reads the attributes of one start tag."""

    # html.parser would misread these, so they pass through it percent-encoded.
    misread = re.compile(rf"[&%]|[^\S{SPACE}]|(?<==)=")

    def __init__(self, written: str, name_end: int) -> None:
        super().__init__()
        self.attributes: dict[str, str] = {}
        bounds = attribute_runs(written, name_end)
        for start, end in zip(bounds, bounds[1:]):
            run = self.misread.sub(lambda match: quote(match[0]), written[start:end])
            self.reset()
            self.feed(f"<tag {run}>")

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for name, value in attrs:  # Of two with one name, the first wins.
            self.attributes.setdefault(name, unescape_attribute(unquote(value or "")))


def parse_element(written: str) -> Element:
    name_end = match_end(TAG_NAME, written, 0)
    tag, attributes = written[1:name_end].lower(), TagParser(written, name_end).attributes
    naming = ("id", "name") if tag == "a" else ("id",)
    anchors = [attributes[name] for name in naming if name in attributes]
    links = list(attribute_links(tag, attributes))
    return Element(tag, attributes, links, anchors, list(element_traits(tag, attributes)))


memoised_element = functools.lru_cache(maxsize=4096)(parse_element)


def element_of(written: str) -> Element:
    """Most tags of a site are repeats. The huge ones, with inline images, are not remembered."""
    return memoised_element(written) if len(written) < 1000 else parse_element(written)


def script_end(text: str, start: int) -> int:
    """Find `</script`. After `<!--`, a nested `<script` takes the next one for itself."""
    commented = nested = False
    for match in compiled(SCRIPT_MARKS).finditer(text, start):
        if match[0] == "<!":
            commented = True
        elif match[0] == "-->":
            commented = nested = False
        elif match[0][1] != "/":
            nested = commented
        elif nested:
            nested = False
        else:
            return match.start()
    return len(text)


def non_tag_end(text: str, start: int, xml: bool = False) -> int:
    """Return the end of the comment, declaration or lone `<` at `start`."""
    if text.startswith("<!--", start):
        end = compiled(r"-?>").match(text, start + 4) or compiled(r"--!?>").search(text, start + 4)
        return end.end() if end else len(text)
    if not text.startswith(("<!", "<?", "</"), start):
        return start + 1
    closer = "]]>" if xml and text.startswith("<![CDATA[", start) else ">"
    found = text.find(closer, start + 2)
    return len(text) if found < 0 else found + len(closer)


class Markup(NamedTuple):
    """A tag, or with no name a comment, a declaration or a lone `<`."""

    name: str  # In lower case. An end tag's begins with a slash.
    start: int
    end: int  # Past the end of the text, if the tag is unfinished.
    content_end: int  # The end of the raw text that follows it, as in a script.
    is_empty: bool = False  # It closes itself.

    @property
    def is_start_tag(self) -> bool:
        return self.name[:1].isalpha()


class Scanner:
    """Finds where each piece of markup ends, as the HTML standard does."""

    def __init__(self, xml: bool = False) -> None:
        self.xml = xml
        self.open_svgs = 0  # Within these, as in XML, `/>` closes an element.

    def markup_in(self, text: str) -> Iterator[Markup]:
        position = 0
        while (start := text.find("<", position)) >= 0:
            markup = self.markup_at(text, start)
            self.step_over(markup)
            yield markup
            position = markup.content_end

    def markup_at(self, text: str, start: int) -> Markup:
        opening = TAG_NAME.match(text, start)
        if not opening:
            end = non_tag_end(text, start, self.xml)
            return Markup("", start, end, end)
        name = opening[1].lower()
        end = attribute_runs(text, opening.end())[-1] + 1
        as_xml = self.xml or self.open_svgs > 0 or name == "svg"
        is_empty = as_xml and text.startswith("/>", end - 2)
        if is_empty or name not in (("script", "style") if as_xml else RAW_TEXT):
            return Markup(name, start, end, end, is_empty)
        return Markup(name, start, end, max(end, raw_text_end(name, text, end)))

    def step_over(self, markup: Markup) -> None:
        if markup.name == "svg" and not markup.is_empty:
            self.open_svgs += 1
        elif markup.name == "/svg" and self.open_svgs:
            self.open_svgs -= 1


def raw_text_end(tag: str, text: str, start: int) -> int:
    if tag == "script":
        return script_end(text, start)
    end = tag != "plaintext" and compiled(rf"(?ai)</{tag}[{SPACE}/>]").search(text, start)
    return end.start() if end else len(text)


def elements_in(text: str) -> Iterator[tuple[Markup, Element]]:
    """Yield every finished tag of a document, with its attributes."""
    for markup in Scanner().markup_in(text):
        if markup.name and markup.end <= len(text):
            yield markup, element_of(text[markup.start : markup.end])


class LinkParser:
    """A streaming extractor of links and anchors."""

    least_backlog = 1 << 18  # Scanning has a cost per call, so small chunks wait for more.

    def __init__(self, xml: bool = False, texts: bool = True, nested: bool = False) -> None:
        self.scanner = Scanner(xml)
        self.next_plain_link = compiled(NEXT_PLAIN_LINK % (LINK_TEXT if texts else ""))
        self.nested = nested  # It reads a frame's srcdoc.
        self.links = Links()
        self.found: list[Found] = []
        self.backlog: list[str] = []
        self.backlog_size = 0
        self.left_over = 0
        self.open_templates = 0  # Their content is inert.

    def feed(self, data: str) -> None:
        self.backlog.append(data)
        self.backlog_size += len(data)
        # Waiting until the backlog doubles keeps an endless comment from being scanned endlessly.
        if self.backlog_size >= max(self.least_backlog, 2 * self.left_over):
            self.flush(self.backlog_size - LINK_TEXT_REACH)

    def close(self) -> Links:
        self.flush(self.backlog_size)
        return self.links

    def parse_fragment(self, text: str) -> list[Found]:
        """Return the links of some HTML within another document, and note its anchors."""
        self.found = []
        self.scan(text, len(text))
        return self.found

    def flush(self, limit: int) -> None:
        text = "".join(self.backlog)
        end = self.scan(text, limit)
        self.links.add(self.found, text, end)
        self.found = []
        self.backlog = [text[end:]]
        self.backlog_size = self.left_over = len(text) - end

    def scan(self, text: str, limit: int) -> int:
        """Read at least the markup that ends by `limit`, and return where to go on from."""
        position = 0
        while position < limit:
            if not self.open_templates:
                position = self.take_plain_markup(text, position, limit)
            start = text.find("<", position)
            if start < 0:
                return len(text)
            markup = self.scanner.markup_at(text, start)
            if markup.content_end > limit:
                return start
            self.take_markup(markup, text)
            position = markup.content_end
        return position

    def take_plain_markup(self, text: str, position: int, limit: int) -> int:
        found, anchors = self.found, self.links.anchors
        for match in self.next_plain_link.finditer(text, position):
            written, value, label, anchor = match.groups()
            if written:
                if match.end() > limit:  # Its text may be yet to come.
                    return match.start(1)
                value = unescape_attribute(value) if "&" in value else value
                found.append((match.start(1), "a", value, written, label))
            elif anchor is not None:
                anchors.append(unescape_attribute(anchor) if "&" in anchor else anchor)
            else:
                break
        return match.end()

    def take_markup(self, markup: Markup, text: str) -> None:
        self.scanner.step_over(markup)
        if markup.name == "/template" and self.open_templates:
            self.open_templates -= 1
        if not markup.is_start_tag:
            return
        element = element_of(text[markup.start : markup.end])
        if not self.open_templates:
            self.take_links(element, markup, text)
            self.take_content(element, markup, text)
        if markup.name == "template" and not markup.is_empty:
            is_shown = "shadowrootmode" in element.attributes and not self.open_templates
            self.open_templates += not is_shown

    def take_links(self, element: Element, markup: Markup, text: str) -> None:
        tag, attributes, links, anchors, traits = element
        self.links.anchors += anchors
        self.links.traits.update(traits)
        if "srcdoc" in attributes and tag == "iframe" and not self.nested:
            inner = LinkParser(nested=True).parse_fragment(attributes["srcdoc"])
            links = links + [link[1:3] for link in inner if not link[2].startswith("#")]
        if not links:
            return
        if tag == "a":
            label = text[markup.end : match_end(compiled(LINK_TEXT), text, markup.end)]
        else:
            label = html.escape(attributes["alt"][:300]) if "alt" in attributes else ""
        written = text[markup.start : min(markup.end, markup.start + 1000)]
        self.found += [(markup.start, kind, value, written, label) for kind, value in links]
        if tag == "link" and "stylesheet" in relations(attributes):
            self.links.sheets += [value for _, value in links]
        elif tag == "meta" and is_refresh(attributes):
            self.links.refresh = links[0][1]

    def take_content(self, element: Element, markup: Markup, text: str) -> None:
        if element.tag == "base" and self.links.base is None:
            self.links.base = element.attributes.get("href")
        elif element.tag == "title" and self.links.title is None:
            self.links.title = text[markup.end : markup.content_end].partition("<")[0][:300]
        elif element.tag == "style":
            for link, imported in css_links(text[markup.end : markup.content_end], markup.end):
                self.found.append(link)
                if imported:
                    self.links.sheets.append(link[2])


def html_links(chunks: Iterable[str], xml: bool = False, texts: bool = True) -> Links:
    parser = LinkParser(xml, texts)
    for chunk in chunks:
        parser.feed(chunk)
    return parser.close()


def visible_text(markup: str) -> str:
    """Return roughly what a reader sees. It serves to describe and compare, never to find links."""
    hidden = r"(?is)<(script|style|title|noscript)\b.*?(?:</\1[^>]*>?|$)|<!--.*?(?:-->|$)"
    text = compiled(hidden + r"|<[a-z/!?][^>]*>?").sub("", markup)
    return " ".join(unescape_attribute(text).split())


@functools.lru_cache(maxsize=4096)
def link_text(markup: str) -> str:
    """Return a link's words, or else its image's description."""
    descriptions = (element.attributes.get("alt") for _, element in elements_in(markup))
    text = visible_text(markup) or next(filter(None, descriptions), "")
    return printable(" ".join(text.split()))[:200]


# == Markdown ======================================================================================

FRONT_MATTER = (
    r"(?s)---[ \t]*\n(?=\s*(?:#[^\n]*\n\s*){0,50}[\"']?\w[^\n:]*:\s)"
    r".*?\n(?:---|\.\.\.)[ \t]*(?=\n|\Z)"
    r"|\+\+\+[ \t]*\n.*?\n\+\+\+[ \t]*(?=\n|\Z)"
)
BLOCK_TAGS = (
    "address|article|aside|base|basefont|blockquote|body|caption|center|col|colgroup|dd|details|"
    "dialog|dir|div|dl|dt|fieldset|figcaption|figure|footer|form|frame|frameset|h[1-6]|head|header|"
    "hr|html|iframe|legend|li|link|main|menu|menuitem|nav|noframes|ol|optgroup|option|p|param|"
    "search|section|summary|table|tbody|td|tfoot|th|thead|title|tr|track|ul"
)
INLINE_TAG = (
    r"</[a-zA-Z][-a-zA-Z0-9]*\s*>|<[a-zA-Z][-a-zA-Z0-9]*"
    r"""(?:\s+[a-zA-Z_:][-\w.:]*(?:\s*=\s*(?:[^\s"'=<>`]+|'[^']*'|"[^"]*"))?){0,64}\s*/?>"""
)
# How a block of HTML starts, and what its last line holds.
HTML_BLOCKS = {
    r"(?i)<(?:pre|script|style|textarea)(?:[ >]|$)": r"(?i)</(?:pre|script|style|textarea)>",
    r"<!--": r"-->",
    r"<\?": r"\?>",
    r"<!\[CDATA\[": r"\]\]>",
    r"<![a-zA-Z]": r">",
    rf"(?i)</?(?:{BLOCK_TAGS})(?:[ >]|/>|$)": r"^$",
}
LABEL = r"\[((?:[^\[\]\\]|\\[\s\S]){0,999})\]"
TITLE = "|".join(
    rf"\{first}[^{first}{last}\\]*(?:\\[\s\S][^{first}{last}\\]*){{0,999}}\{last}"
    for first, last in ('""', "''", "()")
)
ESCAPED = r"\\([!-/:-@\[-`{-~])"
# Each choice starts with a plain character, which lets the pattern engine skip all others.
INLINE_SPECIAL = (
    rf"{ESCAPED}|``*|<|!\[|\[|\]|w(?<![^\s*_~(]w)ww\."
    r"|h(?<![a-zA-Z]h)ttps?://|H(?<![a-zA-Z]H)(?i:ttps?)://"
)
DEEPEST_NESTING = 32
QUOTE = 0  # Among open containers; a list item is the indent of its content.


def unescape_markdown(text: str) -> str:
    return compiled(ESCAPED + r"|&#?\w{1,32};").sub(
        lambda m: m[1] or unescape_attribute(m[0]), text
    )


def destination_at(text: str, start: int) -> tuple[str, int] | None:
    """Return the link destination that starts here, and its end."""
    if text.startswith("<", start):
        match = compiled(r"<([^<>\n\\]*(?:\\.[^<>\n\\]*){0,999})>").match(text, start)
        return (unescape_markdown(match[1]), match.end()) if match else None
    depth, end = 0, len(text)
    for match in compiled(r"\\[()\\]|[()\0- ]").finditer(text, start):
        if match[0] == "(" and depth < DEEPEST_NESTING:
            depth += 1
        elif match[0] == ")" and depth:
            depth -= 1
        elif len(match[0]) == 1:
            end = match.start()
            break
    return None if depth else (unescape_markdown(text[start:end]), end)


def label_key(label: str) -> str:
    return " ".join(label.split()).casefold()


class Block(NamedTuple):
    kind: str  # text, heading or html
    offset: int
    text: str  # With the marks of quotes and lists blanked, so that offsets hold.


class BlockFinder:
    """Finds the blocks of a document that can hold links, and its link definitions."""

    def __init__(self, text: str) -> None:
        self.blocks: list[Block] = []
        self.definitions: dict[str, str] = {}
        self.containers: list[int] = []
        self.kind = ""  # Of the open block: text, table, html, fence, or none.
        self.closer = ""  # What ends an open fence or block of HTML.
        self.lines: list[str] = []
        self.start = 0
        self.offset = match_end(compiled(FRONT_MATTER), text, 0)
        for line in text[self.offset :].split("\n"):
            self.take_line(line)
            self.offset += len(line) + 1
        self.close()

    def take_line(self, line: str) -> None:
        if self.kind == "text" and line[:1].isalpha():  # The commonest line of all.
            self.lines.append(line)
            return
        wide = line.expandtabs(4).rstrip(" ")
        column, kept = self.continue_containers(wide)
        continues = kept == len(self.containers)
        if continues and self.kind == "fence":
            if compiled(self.closer).fullmatch(wide, column):
                self.close()
            return
        if continues and self.kind == "html":
            self.take_html(blank_marks(line, wide[:column]), wide[column:])
            return
        column, opened = new_containers(wide, column, continues and self.kind == "text")
        line, rest = blank_marks(line, wide[:column]), wide[column:]
        if opened or not (continues or (self.kind == "text" and not block_start(rest, True))):
            self.close()
            self.containers[kept:] = opened[: DEEPEST_NESTING - kept]
            continues = True
        if not (continues and self.kind == "text" and self.take_underline(rest)):
            self.take_leaf(line, rest)

    def continue_containers(self, wide: str) -> tuple[int, int]:
        """Return where the marks of the open containers end, and how many of them go on."""
        column = 0
        for kept, indent in enumerate(self.containers):
            if indent == QUOTE:
                mark = compiled(r" {0,3}> ?").match(wide, column)
                if not mark:
                    return column, kept
                column = mark.end()
            elif wide[column : column + indent].strip(" "):
                return column, kept
            else:
                column += indent
        return column, len(self.containers)

    def take_underline(self, rest: str) -> bool:
        """Turn the open paragraph into a heading or the head of a table, if this line says so."""
        if compiled(r" {0,3}(?:=+|-+)").fullmatch(rest):
            return self.close("heading")
        if "|" in rest and compiled(r"[ |:]*-[-|: ]*").fullmatch(rest):
            head = self.lines.pop()
            if len(cells_of(head)) == len(cells_of(rest)):
                self.close()
                self.take_row(head, self.offset - len(head) - 1)
                return True
            self.lines.append(head)
        return False

    def take_leaf(self, line: str, rest: str) -> None:
        kind, closer = block_start(rest, self.kind == "text") or ("text", "")
        if kind == "text" and self.kind == "table":
            self.take_row(line, self.offset)
            return
        if kind != "text" or self.kind != "text":
            self.close()
            self.kind, self.closer, self.start = kind, closer, self.offset
        if kind == "text":
            self.lines.append(line)
        elif kind == "html":
            self.take_html(line, rest)
        elif kind == "heading":
            title = line.replace("#", " ", len(rest.split()[0])).rstrip(" \t")
            if title.rstrip("#").endswith((" ", "\t")):
                title = title.rstrip("#")
            self.blocks.append(Block("heading", self.offset, title))

    def take_html(self, line: str, rest: str) -> None:
        self.lines.append(line)
        if compiled(self.closer).search(rest):
            self.close()

    def take_row(self, line: str, offset: int) -> None:
        self.kind = "table"
        self.blocks += [Block("text", offset + cell.start(), cell[0]) for cell in cells_of(line)]

    def close(self, paragraph_as: str = "text") -> bool:
        """End the open block, and say whether it held anything but definitions."""
        kind, text = self.kind, "\n".join(self.lines)
        self.kind, self.lines = "", []
        start = self.take_definitions(text) if kind == "text" else 0
        if start < len(text):
            kind = paragraph_as if kind == "text" else kind
            self.blocks.append(Block(kind, self.start + start, text[start:]))
        return start < len(text)

    def take_definitions(self, text: str) -> int:
        position = 0
        while label := compiled(rf"[ \t]*{LABEL}:\s*").match(text, position):
            value, end = destination_at(text, label.end()) or ("", label.end())
            tail = compiled(rf"(?:\s+(?:{TITLE}))?[ \t]*(?:\n|\Z)").match(text, end)
            if end == label.end() or not tail or not label[1].strip():
                break
            self.definitions.setdefault(label_key(label[1]), value)
            position = tail.end()
        return position


def blank_marks(line: str, marks: str) -> str:
    """Put spaces for the marks that a line starts with, which are given with tabs expanded."""
    count = len(marks) - marks.count(" ")
    return compiled(r"[^ \t]").sub(" ", line, count) if count else line


def is_rule(rest: str) -> bool:
    marks = rest.replace(" ", "")
    return len(marks) >= 3 and marks[0] in "-*_" and not marks.strip(marks[0])


def new_containers(wide: str, column: int, in_paragraph: bool) -> tuple[int, list[int]]:
    """Return where the marks of new quotes, list items and footnotes end, and which they are."""
    opened: list[int] = []
    marks = compiled(r" {0,3}(?:(> ?)|(\[\^[^\]\s]+\]: *)|([-+*]|\d{1,9}[.)])(?: {1,4}(?! )| |$))")
    while len(opened) < DEEPEST_NESTING and (mark := marks.match(wide, column)):
        if item := mark[3]:
            empty = mark.end() == len(wide)
            may_interrupt = not empty and item in ("-", "+", "*", "1.", "1)")
            if is_rule(wide[column:]) or (in_paragraph and not opened and not may_interrupt):
                break
            opened.append(mark.end() - column + empty)
        else:
            opened.append(QUOTE if mark[1] else 4)
        column = mark.end()
    return column, opened


def block_start(rest: str, in_paragraph: bool) -> tuple[str, str] | None:
    """Return the kind of block that a line starts, unless it is text, and what will close it."""
    if rest.startswith("    "):
        return None if in_paragraph else ("", "")
    rest = rest.lstrip(" ")
    if rest[:1].isalnum():
        return None
    if not rest or is_rule(rest):
        return "", ""
    if compiled(r"#{1,6}(?: |$)").match(rest):
        return "heading", ""
    if fence := compiled(r"`{3,}(?=[^`]*$)|~{3,}").match(rest):
        return "fence", rf" {{0,3}}{fence[0][0]}{{{len(fence[0])},}}"
    if rest.startswith("<"):
        for opener, closer in HTML_BLOCKS.items():
            if compiled(opener).match(rest):
                return "html", closer
        if not in_paragraph and compiled(INLINE_TAG).fullmatch(rest):
            return "html", "^$"
    return None


def cells_of(row: str) -> list[re.Match[str]]:
    start, end = len(row) - len(row.lstrip()), len(row.rstrip())
    return list(compiled(r"(?=[^|])[^|]*(?:(?<=\\)\|[^|]*){0,999}").finditer(row, start, end))


class Bracket(NamedTuple):
    start: int
    image: bool
    links_before: int
    words_before: int


class InlineFinder:
    """Finds the links and the HTML in one block, and the words that a reader sees."""

    def __init__(self, text: str, definitions: dict[str, str]) -> None:
        self.text, self.definitions = text, definitions
        self.links: list[Found] = []
        self.tags: list[tuple[int, int]] = []
        self.words: list[str] = []  # An underscore that cannot be emphasis is kept as NUL.
        self.brackets: list[Bracket] = []
        self.last_link = -1  # A link cannot hold another, so brackets before it are spent.
        self.unclosed: set[str] = set()
        self.code_marks: dict[int, deque[int]] = defaultdict(deque)
        for mark in compiled("``*").finditer(text):
            self.code_marks[len(mark[0])].append(mark.start())
        special = compiled(INLINE_SPECIAL)
        takers = {"\\": self.take_escape, "`": self.take_code, "<": self.take_angle}
        takers.update({"[": self.take_opener, "!": self.take_opener, "]": self.take_closer})
        position = 0
        while match := special.search(text, position):
            self.words.append(text[position : match.start()])
            position = takers.get(match[0][0], self.take_bare)(*match.span())
        self.words.append(text[position:])

    def keep(self, literal: str, end: int) -> int:
        self.words.append(literal.replace("_", "\0").replace("&", "&amp;"))
        return end

    def add(self, tag: str, value: str, start: int, end: int, label: str = "") -> None:
        if value or tag == "a":
            value = value.replace("\\", "%5C")  # As rendered, so a browser takes it for no slash.
            self.links.append((start, tag, value, self.text[start : min(end, start + 1000)], label))

    def take_escape(self, start: int, end: int) -> int:
        return self.keep(self.text[start + 1], end)

    def take_code(self, start: int, end: int) -> int:
        closers = self.code_marks[end - start]
        while closers and closers[0] < end:
            closers.popleft()
        if not closers:
            return end
        code = self.text[end : closers[0]]
        padded = code.startswith(" ") and code.endswith(" ") and code.strip()
        return self.keep(code[1:-1] if padded else code, closers[0] + end - start)

    def take_angle(self, start: int, end: int) -> int:
        autolink = r"<(?:([a-zA-Z][-+.a-zA-Z0-9]{1,31}:[^\0- <>]*)|([^\0- <>@\\]+@[-\w.]+))>"
        if match := compiled(autolink).match(self.text, start):
            self.add("a", match[1] or f"mailto:{match[2]}", *match.span())
            return self.keep(match[0], match.end())
        if match := compiled(INLINE_TAG).match(self.text, start):
            self.tags.append(match.span())
            return match.end()
        for opener, closer in ("<!--", "-->"), ("<?", "?>"), ("<![CDATA[", "]]>"):
            if self.text.startswith(opener, start) and closer not in self.unclosed:
                if (found := self.text.find(closer, start + 2)) >= 0:
                    return found + len(closer)
                self.unclosed.add(closer)
        return end

    def take_opener(self, start: int, end: int) -> int:
        self.brackets.append(Bracket(start, end - start == 2, len(self.links), len(self.words)))
        return end

    def take_closer(self, start: int, end: int) -> int:
        if not self.brackets:
            return end
        opener = self.brackets.pop()
        inside = opener.start + 1 + opener.image
        label = self.text[inside : min(start, inside + 1000)]
        spent = not opener.image and opener.start < self.last_link
        target = None if spent else self.inline_target(end) or self.defined_target(label, end)
        if not target:
            return end
        if opener.image:  # Its description is plain text, and no part of a heading's anchor.
            del self.links[opener.links_before :], self.words[opener.words_before :]
        else:
            self.last_link = opener.start
        self.add("img" if opener.image else "a", target[0], opener.start, target[1], label[:300])
        return target[1]

    def inline_target(self, start: int) -> tuple[str, int] | None:
        opening = compiled(r"\(\s*").match(self.text, start)
        target = destination_at(self.text, opening.end()) if opening else None
        tail = target and compiled(rf"(?:\s+(?:{TITLE}))?\s*\)").match(self.text, target[1])
        return (target[0], tail.end()) if target and tail else None

    def defined_target(self, label: str, end: int) -> tuple[str, int] | None:
        if second := compiled(LABEL).match(self.text, end):
            label, end = second[1] or label, second.end()
        value = self.definitions.get(label_key(label))
        return None if value is None else (value, end)

    def take_bare(self, start: int, end: int) -> int:
        """GitHub links a bare address, less the punctuation of the sentence around it."""
        host = compiled(r"\w[-\w.]{0,255}").match(self.text, end)
        if self.brackets or not host or "_" in "".join(host[0].rstrip("_.").split(".")[-2:]):
            return self.keep(self.text[start:end], end)
        address = trim_punctuation(
            self.text[start : match_end(compiled(r"[^\s<]*"), self.text, end)]
        )
        scheme = "http://" if address.startswith("www") else ""
        self.add("a", scheme + address, start, start + len(address))
        return self.keep(address, start + len(address))


def trim_punctuation(address: str) -> str:
    end, unopened = len(address), address.count(")") - address.count("(")
    while True:
        last = address[end - 1]
        entity = last == ";" and compiled(r"&[a-zA-Z]+;$").search(address, max(0, end - 34), end)
        if entity:
            end = entity.start()
        elif last in "?!.,:;*_~'\"" or (last == ")" and unopened > 0):
            end, unopened = end - 1, unopened - (last == ")")
        else:
            return address[:end]


def heading_slug(words: list[str]) -> str:
    title, emphases = "".join(words).strip(" \t\n")[:1000], 1
    while emphases:
        title, emphases = compiled(r"(?<!\w)(_+)(?=[^\s_])(.*?[^\s_])\1(?!\w)").subn(r"\2", title)
    title = unescape_attribute(compiled(r"\s*\n\s*").sub("", title).replace("\0", "_"))
    return "".join(filter(stays_in_slug, title.lower())).replace(" ", "-")


def stays_in_slug(character: str) -> bool:
    category = unicodedata.category(character)
    return character in " -" or category[0] in "LM" or category in ("Nd", "Nl", "Pc")


def numbered(slugs: Iterable[str]) -> list[str]:
    """Give repeated headings the suffixes -1, -2 and so on."""
    repeats: dict[str, int] = {}
    for original in slugs:
        slug = original
        while slug in repeats:
            repeats[original] += 1
            slug = f"{original}-{repeats[original]}"
        repeats[slug] = 0
    return list(repeats)


def markdown_links(chunks: Iterable[str]) -> Links:
    text = "".join(chunks)
    document, parser = BlockFinder(text), LinkParser()
    found: list[Found] = []
    slugs = []
    for kind, offset, content in document.blocks:
        if kind == "text" and not any(mark in content for mark in ("[", "<", "://", "www.")):
            continue
        tags = [(0, len(content))]
        if kind != "html":
            inline = InlineFinder(content, document.definitions)
            found += [(offset + link[0], *link[1:]) for link in inline.links]
            tags = [(start, end) for start, end in inline.tags if "=" in content[start:end]]
            if kind == "heading":
                slugs.append(heading_slug(inline.words))
        for start, end in tags:
            in_html = parser.parse_fragment(content[start:end])
            found += [(offset + start + link[0], *link[1:]) for link in in_html]
    links = parser.links
    links.add(sorted(found), text)
    links.anchors += numbered(slugs)
    links.base = None
    return links


# == Sitemaps ======================================================================================

SITEMAP_KINDS = "urlset", "sitemapindex"
SITEMAP_SIZE = 50 * 2**20  # The most that the protocol allows.


class NoSitemap(Exception):
    """The document is XML of another kind."""


class SitemapParser:
    def __init__(self) -> None:
        from xml.parsers import expat

        self.links = Links()
        self.kind = ""
        self.open: list[str] = []
        self.pieces: list[str] = []
        self.blank_lines = 0
        self.expat = expat.ParserCreate(namespace_separator=" ")
        self.expat.StartDoctypeDeclHandler = self.refuse_doctype
        self.expat.StartElementHandler = self.start
        self.expat.EndElementHandler = self.end
        self.expat.CharacterDataHandler = self.pieces.append

    def parse(self, head: bytes, rest: Iterable[bytes]) -> None:
        """Leave `kind` empty unless this is a sitemap."""
        from xml.parsers import expat

        # Templates often leave blank lines before the declaration, where XML allows none.
        content = head.removeprefix(codecs.BOM_UTF8).lstrip()
        self.blank_lines = head.count(b"\n", 0, len(head) - len(content))
        try:
            for chunk in itertools.chain([content], rest):
                self.expat.Parse(chunk)
            self.expat.Parse(b"", True)
        except (NoSitemap, expat.ExpatError, LookupError, ValueError) as error:
            if self.kind or re.search(rb"<(urlset|sitemapindex)\b", head):
                raise Unreadable("protocol", f"malformed sitemap: {error}") from None

    def refuse_doctype(self, name: str, *_: object) -> None:
        self.start(name, {})
        raise NoSitemap("a DOCTYPE, whose entities could expand without end")

    def start(self, name: str, _: object) -> None:
        tag = name.rpartition(" ")[2]
        if not self.open:
            if tag not in SITEMAP_KINDS:
                raise NoSitemap
            self.kind = tag
        self.open.append(tag)
        self.pieces.clear()
        self.place = self.expat.CurrentLineNumber, self.expat.CurrentColumnNumber

    def end(self, _: str) -> None:
        if self.open.pop() == "loc" and len(self.open) == 2:
            value = "".join(self.pieces).strip()
            line, column = self.place
            self.links.add_at(
                line + self.blank_lines, column + 1, "loc", value, f"<loc>{value}</loc>"
            )


def text_sitemap_links(text: str) -> Links | None:
    """A sitemap may also be a plain list of URLs. Return None for any other text."""
    links = Links()
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line and not is_web(line):
            return None
        if line:
            links.add_at(number, 1, "loc", line, line)
    return links if links.values else None


# == Robots ========================================================================================

ROBOTS_SIZE = 500 * 1024  # RFC 9309 asks for this much to be read, and lets the rest go.
ROBOTS_LINE = r"(?m)^[ \t]*([a-zA-Z-]+)[ \t]*:([^#\n]*)"


def robots_links(chunks: Iterable[str]) -> Links:
    links, text = Links(), "".join(chunks)
    lines = (line for line in re.finditer(ROBOTS_LINE, text) if line[1].lower() == "sitemap")
    links.add([(line.start(1), "sitemap", line[2].strip(), line[0], "") for line in lines], text)
    return links


def comparable(path: str) -> str:
    """Spell a path or a rule in the one way in which RFC 9309 compares them."""

    def respell(match: re.Match[str]) -> str:
        character = chr(int(match[1], 16))
        return character if re.match(r"(?a)[\w.~-]", character) else match[0].upper()

    return re.sub(r"%([0-9a-fA-F]{2})", respell, escape(path, UNSAFE))


def rule_matches(rule: str, path: str) -> bool:
    """Match `*` and a final `$`. Taking each piece at its first chance needs no backtracking."""
    anchored = rule.endswith("$")
    first, *pieces = rule.removesuffix("$").replace("$", "%24").split("*")
    if not path.startswith(first):
        return False
    position = len(first)
    for piece in pieces:
        position = path.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return not anchored or (path.endswith(pieces[-1]) if pieces else path == first)


def product_token(agent: str) -> str:
    return re.split(r"[^a-z_-]", agent.lower())[0] or agent[:1]


class Robots:
    """What one robots.txt asks of one user agent."""

    def __init__(self, text: str, user_agent: str) -> None:
        groups: dict[str, list[list[tuple[str, bool]]]] = defaultdict(list)
        delays: dict[str, float] = {}
        agents: set[str] = set()  # Of the current group.
        undelayed: list[str] = []
        rules: list[tuple[str, bool]] = []
        for key, value in re.findall(ROBOTS_LINE, text):
            key, value = key.lower(), value.strip()
            if key == "user-agent":
                if rules or not agents:
                    agents, undelayed, rules = set(), [], []
                if (agent := product_token(value)) not in agents:
                    agents.add(agent)
                    undelayed.append(agent)
                    groups[agent].append(rules)
            elif key in ("allow", "disallow"):
                rules.append((comparable(value), key == "allow"))
            elif key == "crawl-delay" and re.fullmatch(r"\d+\.?\d*|\.\d+", value):
                delays.update(dict.fromkeys(undelayed, float(value)))
                undelayed = []
        ours = product_token(user_agent) if product_token(user_agent) in groups else "*"
        rules = [rule for group in groups[ours] for rule in group if rule[0]]
        self.rules = sorted(rules, key=lambda rule: (len(rule[0]), rule[1]), reverse=True)
        self.delay = delays.get(ours, 0.0)

    def allows(self, url: str) -> bool:
        """The longest rule that matches decides, and Allow wins a tie."""
        path = comparable(path_of(url)).replace("*", "%2A").replace("$", "%24")
        verdicts = (allowed for rule, allowed in self.rules if rule_matches(rule, path))
        return path == "/robots.txt" or next(verdicts, True)


# == Pages =========================================================================================

CHUNK = 1 << 16
# Labels and Python codecs that mean another codec on the web.
WEB_CHARSETS = {
    label: codec
    for codec, labels in {
        "big5hkscs": "big5 cn-big5 x-big5",
        "cp874": "iso8859-11 tis-620 windows-874 dos-874",
        "cp932": "shift_jis windows-31j",
        "cp949": "euc_kr windows-949 cseuckr csksc56011987 iso-ir-149 ks_c_5601-1989 ksc_5601",
        "cp1252": "ascii iso8859-1 user-defined",
        "cp1254": "iso8859-9",
        "euc_jp": "cseucpkdfmtjapanese",
        "gb18030": "gb2312 gbk gb_2312 gb_2312-80 csgb2312",
        "iso8859-7": "sun_eu_greek",
        "iso8859-8": "visual logical",
        "iso8859-15": "csisolatin9",
        "koi8-r": "koi koi8",
        "koi8-u": "koi8-ru",
        "mac-cyrillic": "mac-ukrainian",
        "mac-roman": "mac csmacintosh",
        "utf-8": "unicode-1-1-utf-8 unicode11utf8 unicode20utf8",
        "utf-16-be": "unicodefffe",
        "utf-16-le": "utf-16 unicode ucs-2 csunicode iso-10646-ucs-2 unicodefeff",
    }.items()
    for label in labels.split()
}
WEB_CODECS = (
    r"utf-8|utf-16-[lb]e|cp(866|874|932|949|125\d)|iso8859-\d+|koi8-[ru]|mac-(roman|cyrillic)"
    r"|gb18030|big5hkscs|euc_jp|iso2022_jp"
)
CHARSET = re.compile(r"""(?i)charset\s*=\s*["']?\s*([-\w:.]{1,40})""", re.ASCII)
PAGE_KINDS = "html", "xhtml", "css"


@functools.lru_cache(maxsize=256)
def web_codec(label: str) -> str | None:
    """Return Python's codec for a charset label, unless it is no encoding of the web."""
    label = label.lower().removeprefix("x-")
    label = re.sub(r"^(?:cs)?iso[-_]?8859-?(\d+)(?:-?[ei])?$", r"iso8859-\1", label)
    try:
        name = WEB_CHARSETS.get(label) or codecs.lookup(label).name
    except LookupError:
        return None
    name = WEB_CHARSETS.get(name, name)
    return name if re.fullmatch(WEB_CODECS, name) else None


def declared_labels(head: str, kind: str) -> Iterator[str]:
    if kind == "css":
        yield from re.findall(r'^@charset "([-\w:.]{1,40})";', head[:60])
    elif kind in ("html", "xhtml"):
        # Most pages name no charset twice, so the scan can end with the last mention of one.
        end = head.lower().rfind("charset") if kind == "html" else -1
        tags = itertools.takewhile(lambda tag: tag.start < end, Scanner().markup_in(head))
        for meta in (tag for tag in tags if tag.name == "meta"):
            attributes = element_of(head[meta.start : meta.end]).attributes
            if "charset" in attributes:
                yield from CHARSET.findall(f"charset={attributes['charset']}")
            elif attributes.get("http-equiv", "").lower() == "content-type":
                yield from CHARSET.findall(attributes.get("content", ""))
        yield from re.findall(r"""^<\?xml[^>]*encoding=["']([-\w:.]{1,40})""", head[:200])


def charset_of(head: bytes, content_type: str, kind: str) -> str | None:
    """Return the codec that a document declares, looking in the HTML standard's order."""
    if mark := byte_order_mark(head):
        return BYTE_ORDER_MARKS[mark]
    for codec in filter(None, map(web_codec, CHARSET.findall(content_type))):
        return codec
    for codec in filter(None, map(web_codec, declared_labels(head.decode("latin-1"), kind))):
        return "utf-8" if codec.startswith("utf-16") else codec  # It was legible as ASCII.
    return None


def split_head(chunks: Iterable[bytes], length: int = CHUNK) -> tuple[bytes, Iterator[bytes]]:
    """Return the first `length` bytes and the rest, wherever the chunks happen to end."""
    rest, pieces, missing = iter(chunks), [], length
    while missing > 0 and (chunk := next(rest, None)) is not None:
        pieces.append(chunk)
        missing -= len(chunk)
    head = b"".join(pieces)
    return head[:length], itertools.chain([head[length:]], rest) if missing < 0 else rest


def limited(chunks: Iterable[bytes], limit: int) -> Iterator[bytes]:
    total = 0
    for chunk in chunks:
        total += len(chunk)
        if total > limit:
            raise Unreadable("too-large", f"over {limit:,} bytes, the --max-page-size")
        yield chunk


def inflated(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Unpack gzip, zlib or raw deflate a bounded piece at a time."""
    data, rest = split_head(chunks, 2)
    gzip = data == b"\x1f\x8b"
    wrapped = gzip or (data and data[0] & 15 == 8 and int.from_bytes(data, "big") % 31 == 0)
    while data:
        inflater = zlib.decompressobj(47 if wrapped else -15)
        while not inflater.eof:
            piece = inflater.decompress(data, CHUNK)
            yield piece
            data = inflater.unconsumed_tail
            if not (data or piece or inflater.eof or (data := next(filter(None, rest), b""))):
                raise Unreadable("protocol", "the compressed body was cut off", transient=True)
        data = inflater.unused_data + next(filter(None, rest), b"")
        if not (gzip and data.startswith(b"\x1f")):  # Only another member may follow.
            return


def looks_like_html(head: bytes) -> bool:
    """Sniff a body that came without a type, as browsers do."""
    tags = b"!doctype html|html|head|script|iframe|h1|div|font|table|a|style|title|b|body|br|p"
    return bool(re.match(rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:!--|(?:%b)[\s>])" % tags, head))


class ResolvedLinks(dict[str, str]):
    """The link that each address means on one page."""

    def __init__(self, link_of: Callable[[str, str, str], str], base: str, encoding: str) -> None:
        self.link_of, self.base, self.encoding = link_of, base, encoding
        self.directory = base[: base.partition("?")[0].rfind("/") + 1]

    def __missing__(self, address: str) -> str:
        """Most addresses mean the same on every page of a directory, and are resolved only once."""
        needs_page = "?" in address or address[-1:] in ":"
        link = self.link_of(address, self.base if needs_page else self.directory, self.encoding)
        self[address] = link
        return link


class Linker:
    """Makes the links of a document on the web absolute. FileLinker does the same for files."""

    def __init__(self) -> None:
        self.resolve_once = functools.lru_cache(maxsize=1 << 16)(self.link_of)

    def link_of(self, address: str, base: str, encoding: str = "utf-8") -> str:
        link = resolve(address, base, encoding)
        # Cloudflare disguises e-mail links so, and its script turns them back.
        return "mailto:" if link.endswith("/cdn-cgi/l/email-protection") else link

    def base_of(self, url: str, href: str | None) -> str:
        """Return what a page's links are relative to. `href` is that of its <base>."""
        base = self.link_of(href, url) if href else url
        return base if is_web(base) else url

    def rooted(self, values: list[str], links: list[str]) -> list[str]:
        return []

    def join(self, values: list[str], url: str, href: str | None, codec: str) -> list[str]:
        base = self.base_of(url, href and trim(href).partition("#")[0])
        encoding = "utf-8" if codec.startswith("utf-16") else codec
        links = ResolvedLinks(self.resolve_once, base, encoding)
        if base == self.base_of(url, None):
            links[""] = url
        if "".join(values).encode().translate(None, SAFE_IN_FRAGMENT):
            values = [tidy(v) if UNSAFE_IN_FRAGMENT.search(v) else v for v in values]
        parts = map(str.partition, values, itertools.repeat("#"))
        return [links[address] + mark + fragment for address, mark, fragment in parts]


def tidy(value: str) -> str:
    address, mark, fragment = trim(value).partition("#")
    return address + mark + escape(fragment, UNSAFE_IN_FRAGMENT)


class PageReader:
    """Turns bodies into Pages."""

    def __init__(self, options: Options, keeps_markup: bool = True) -> None:
        self.options, self.keeps_markup = options, keeps_markup

    def read(
        self, kind: str, chunks: Iterable[bytes], url: str, linker: Linker, content_type: str = ""
    ) -> Page | None:
        """Read a body of the given kind. None means that it turned out to be no such thing."""
        head, rest = split_head(chunks, ROBOTS_SIZE if kind == "robots" else CHUNK)
        if kind == "robots":
            text = text_of(head)
            return self.pack(kind, robots_links([text]), url, linker)._replace(rules=text)
        if kind == "sitemap":
            return self.read_sitemap(head, rest, url, linker)
        codec = charset_of(head, content_type, kind)
        body = itertools.chain([head.removeprefix(byte_order_mark(head))], rest)
        try:
            links = self.extract(kind, decoded(limited(body, self.options.max_page_size), codec))
        except UnicodeError as error:  # ISO-2022-JP gives up on some input, even with `replace`.
            raise Unreadable("protocol", f"not valid {codec}") from error
        if self.options.types:
            links.keep_tags(self.options.types)
        return self.pack(kind.replace("xhtml", "html"), links, url, linker, codec or "utf-8")

    def extract(self, kind: str, text: Iterable[str]) -> Links:
        if kind in ("html", "xhtml"):
            return html_links(text, kind == "xhtml", self.keeps_markup)
        return stylesheet_links("".join(text)) if kind == "css" else markdown_links(text)

    def read_sitemap(
        self, head: bytes, rest: Iterable[bytes], url: str, linker: Linker
    ) -> Page | None:
        body: Iterable[bytes] = itertools.chain([head], rest)
        if head.startswith(b"\x1f\x8b"):
            body = inflated(body)
        limit = self.options.max_page_size
        is_default = limit == DEFAULTS["max_page_size"]
        head, rest = split_head(limited(body, SITEMAP_SIZE if is_default else limit))
        if text_of(head).lstrip().startswith(WEB):
            links = text_sitemap_links(text_of(head + b"".join(rest)))
            return self.pack("urlset", links, url, linker) if links else None
        parser = SitemapParser()
        parser.parse(head, rest)
        return self.pack(parser.kind, parser.links, url, linker) if parser.kind else None

    def pack(self, kind: str, links: Links, url: str, linker: Linker, codec: str = "utf-8") -> Page:
        options, values = self.options, links.values
        absolute = linker.join(values + links.sheets, url, links.base, codec)
        sheets = absolute[len(values) :]
        del absolute[len(values) :]
        written = links.written if options.show_source else [""] * len(values)
        markup = [*links.tags, *written, *links.texts] if self.keeps_markup else []
        padded = (n for n, value in enumerate(values) if value != value.strip(SPACE))
        return Page(
            kind,
            "\n".join(absolute),
            struct.pack(f"<{2 * len(values)}I", *links.lines, *links.columns),
            without_login("\0".join(markup)).encode(),
            frozenset(links.anchors),
            sheets,
            list(padded) if options.strict else (),
            linker.rooted(values, absolute),
        )


def sources_on(page: Page, name: str, occurrences: Iterable[int]) -> Iterator[Source]:
    """Unpack some of the occurrences on the page that is shown as `name`."""
    count = len(page.packed_places) // 8
    markup = page.packed_markup.decode().split("\0") if page.packed_markup else None
    for n in occurrences:
        (line,) = struct.unpack_from("<I", page.packed_places, 4 * n)
        (column,) = struct.unpack_from("<I", page.packed_places, 4 * (count + n))
        if markup:
            tag, written, text = markup[n::count]
            written = printable(written[:1000])
            yield Source(name, line, column, printable(tag), link_text(text), written or None)
        else:
            yield Source(name, line, column, "", "")


# == Files =========================================================================================

INDEX_FILES = "index.html", "index.htm"
GITHUB_TABS = (
    r"(?:\.\./){2,}(?:issues|pulls?|wiki|releases|actions|discussions|tags|commits|graphs)\b"
)
LISTING = "?"  # Ends a link from Markdown to a directory, which needs no index file.


def file_link(path: str) -> str:
    """Return the link of a path. A directory's ends with a slash."""
    absolute = os.path.abspath(path).replace(os.sep, "/").removeprefix("/")
    link = "/" + quote(os.fsencode(absolute), safe="/:")
    return link.rstrip("/") + "/" if os.path.isdir(path) else link


def file_path(link: str) -> str:
    path = link.removesuffix(LISTING)
    path = os.fsdecode(unquote_to_bytes(path)) if "%" in path else path
    return path[1:] if os.name == "nt" and path[2:3] == ":" else path


def respelled(path: str) -> str:
    """Spell the path of a URL as `file_link` would, so that one file has one link."""
    if "//" not in path and not compiled(r"[^-a-zA-Z0-9_.~:/]").search(path):
        return path
    doubled = "(?<=.)//+" if os.name == "nt" else "//+"  # There, //server/share is a place.
    segments = re.sub(doubled, "/", path.partition("?")[0]).split("/")
    return "/".join(quote(unquote_to_bytes(segment), safe=":") for segment in segments)


def parent_of(link: str) -> str:
    return link[: link.rfind("/", 0, -1) + 1]


def under(url: str, prefix: str) -> str | None:
    """Return what follows a prefix that ends with a slash, be the URL http or https."""
    address, mark, query = url.partition("://")[2].partition("?")
    prefix = prefix.partition("://")[2]
    if is_web(url) and (address + "/").startswith(prefix):
        return address[len(prefix) :] + mark + query
    return None


class Tree:
    """The files that the targets lead to: which exist, what their roots are, how to show them."""

    def __init__(self, paths: Sequence[str], options: Options) -> None:
        if options.root and not os.path.isdir(options.root):
            raise UsageError(f"--root: {options.root} is no directory")
        self.targets = {file_link(path): path for path in paths}
        self.directories = sorted((link for link in self.targets if link.endswith("/")), key=len)
        self.root = file_link(options.root) if options.root else None
        self.report = options.output and file_link(options.output)
        self.pretty_urls = options.pretty_urls
        self.site_url = self.parse_site_url(options.site_url) if options.site_url else None
        # Each directory that the user typed, and how. Its letter case is the user's business.
        self.typed = {parent_of(link + "."): typed_directory(p) for link, p in self.targets.items()}
        tops = [*self.typed, self.root or "/"]
        self.trusted = {top[: n + 1] for top in tops for n, c in enumerate(top) if c == "/"}
        self.listings: dict[str, dict[str, bool]] = {}
        self.work_trees: dict[str, str | None] = {"": None}

    def parse_site_url(self, typed: str) -> str:
        url = resolve(trim(typed)).partition("?")[0]
        if not is_web(url):
            raise UsageError(f"--site-url: {without_login(typed)!r} is no http or https URL")
        if self.targets and not (self.root or self.directories):
            raise UsageError("--site-url needs a directory as a target, or --root")
        return url.removesuffix("/") + "/"

    def start_files(self) -> Iterator[str]:
        for link, typed in self.targets.items():
            files = self.walk(link) if link.endswith("/") else None
            pages = [link] if files is None else list(filter(self.is_start_file, files))
            if not pages:
                raise UsageError(f"nothing to check: {typed} holds no HTML, CSS or Markdown files")
            yield from pages

    def is_start_file(self, link: str) -> bool:
        """Our own report is none, and nor is the lock or metadata file of an editor or of macOS."""
        is_page = file_kind(link) and not compiled(r"/\.(_|%23)[^/]*$").search(link)
        return link.endswith("/") or bool(is_page and link != self.report)

    def walk(self, top: str) -> Iterator[str]:
        """Yield the files below a directory, and the directories that cannot be read."""
        pending, seen = deque([top]), set()
        real_top = os.path.realpath(file_path(top))
        while pending:
            directory = pending.popleft()
            real_path = os.path.realpath(file_path(directory))
            leads_up = directory != top and real_top.startswith(os.path.join(real_path, ""))
            if real_path in seen or leads_up:
                continue
            seen.add(real_path)
            try:
                entries = self.listing(directory)
            except OSError:
                yield directory
                continue
            for name, is_directory in sorted(entries.items()):
                if not is_directory:
                    yield directory + name
                elif not name.startswith(".") and name != "node_modules":
                    # Symbolic links go last, so that a directory is met under its own name.
                    linked = os.path.islink(file_path(directory + name))
                    (pending.append if linked else pending.appendleft)(f"{directory}{name}/")

    def listing(self, directory: str) -> dict[str, bool]:
        """Map each name in a directory, spelled as in a link, to whether it is a directory."""
        if directory not in self.listings:
            with os.scandir(file_path(directory)) as entries:
                self.listings[directory] = {
                    quote(os.fsencode(entry.name), safe=":"): (
                        os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    )
                    for entry in entries
                }
        return self.listings[directory]

    def is_directory(self, link: str) -> bool | None:
        """None means that there is no such name. Letter case counts, whatever the file system."""
        bare = link.removesuffix("/")
        if bare + "/" in self.trusted:
            return True
        directory, names = parent_of(bare), [bare[bare.rfind("/") + 1 :]]
        while directory not in self.trusted and directory not in self.listings:
            directory, names = parent_of(directory), [*names, directory.split("/")[-2]]
        while len(names) > 1 and self.listing(directory).get(names[-1]):
            directory += names.pop() + "/"
        return self.listing(directory).get(names[0]) if len(names) == 1 else None

    def locate(self, link: str) -> str | None:
        """Return the file that a static host serves for a link."""
        listed, link = link.endswith(LISTING), link.removesuffix(LISTING)
        is_directory = self.is_directory(link)
        if is_directory is False and not link.endswith("/"):
            return link
        bare = link.removesuffix("/")
        names = ("README.md", "readme.md", *INDEX_FILES) if listed else INDEX_FILES
        candidates = [f"{bare}/{name}" for name in names if is_directory]
        candidates += [f"{link}.html"] if self.pretty_urls and link == bare else []
        files = (file for file in candidates if self.is_directory(file) is False)
        return next(files, link + LISTING if listed and is_directory else None)

    def root_of(self, link: str) -> str | None:
        """Return the directory that `/` means in a file, if that is known."""
        if self.root:
            return self.root
        work_tree = self.work_tree(parent_of(link)) if file_kind(link) == "markdown" else None
        return work_tree or self.target_above(link)

    def target_above(self, link: str) -> str | None:
        """Return the outermost directory target that holds a file."""
        return next(filter(link.startswith, self.directories), None)

    def published_root(self) -> str | None:
        """Return the directory that --site-url stands for in Markdown beside a built site."""
        sites = (top for top in self.directories if os.path.exists(file_path(top) + "index.html"))
        return self.root or next(itertools.chain(sites, self.directories), None)

    def path_on_site(self, link: str) -> str | None:
        """Return a file's path from its root, without the leading slash."""
        root = self.root_of(link)
        return link[len(root) :] if root and link.startswith(root) else None

    def published_url(self, link: str) -> str | None:
        path = self.path_on_site(link) if self.site_url else None
        return None if path is None else f"{self.site_url}{path}"

    def work_tree(self, directory: str) -> str | None:
        if directory not in self.work_trees:
            is_top = os.path.exists(file_path(directory + ".git"))
            top = directory if is_top else self.work_tree(parent_of(directory))
            self.work_trees[directory] = top
        return self.work_trees[directory]

    def path_as_typed(self, link: str) -> str:
        """Return a path that starts as the nearest target does."""
        link = link.removesuffix(LISTING)
        directory = parent_of(link + ".")
        while directory and directory not in self.typed:
            directory = parent_of(directory)
        if directory:
            path = self.typed[directory] + file_path(link)[len(file_path(directory)) :]
        else:
            directory, typed = next(iter(self.typed.items()))
            steps = posixpath.relpath(file_path(link), file_path(directory))
            path = posixpath.normpath(typed + steps) + ("/" if link.endswith("/") else "")
        return os.fsencode(path or "./").decode(errors="surrogateescape")  # Whatever the locale.

    def shown(self, link: str) -> str:
        """Return a link as a result shows it: one word, whose only `#` starts a fragment."""
        if not is_file(link):
            return unmarked(link)
        file, mark, fragment = link.partition("#")
        return one_word(self.path_as_typed(file)) + mark + one_word(unquote(fragment))

    def shown_page(self, link: str) -> str:
        """Return a page as a place shows it: a path that an editor can open."""
        return printable(self.path_as_typed(link)) if is_file(link) else link


def typed_directory(path: str) -> str:
    directory = (path if os.path.isdir(path) else os.path.dirname(path)).replace(os.sep, "/")
    return directory and directory.rstrip("/") + "/"


def one_word(text: str) -> str:
    if not text.isprintable():
        text = "".join(c if c.isprintable() else quote(c, errors="surrogateescape") for c in text)
    return text.replace(" ", "%20").replace("#", "%23")


class FileLinker(Linker):
    """Makes the links of files absolute, for the files of one root."""

    def __init__(self, tree: Tree, root: str | None, markdown: bool) -> None:
        super().__init__()
        self.tree, self.root, self.markdown = tree, root, markdown
        self.published = tree.published_root() if markdown else root

    def base_of(self, url: str, href: str | None) -> str:
        base = (not self.markdown and self.tree.published_url(url)) or url
        other = self.link_of(href, base) if href else ""
        if is_file(other):
            return self.base_of(other, None)
        return other if is_web(other) or mark_of(other) == Mark.UNROOTED else base

    def link_of(self, address: str, base: str, encoding: str = "utf-8") -> str:
        if is_web(base) or compiled(r"[a-zA-Z][-+.a-zA-Z0-9]*:|[/\\]{2}").match(address):
            return self.link_of_url(address, base, encoding)
        link = self.link_of_path(address, base)
        if not (self.markdown and is_file(link)):
            return link
        if self.root and not link.startswith(self.root) and compiled(GITHUB_TABS).match(address):
            return Mark.UNROOTED + opaque(address)  # It leaves the files for a page of GitHub's.
        return link + LISTING if os.path.isdir(file_path(link)) else link

    def link_of_url(self, address: str, base: str, encoding: str) -> str:
        if not is_web(base):
            address, base = address if SCHEME.match(address) else f"https:{address}", ""
        url = super().link_of(address, base, encoding)
        path = under(url, self.tree.site_url) if self.tree.site_url else None
        return respelled(self.published + path) if self.published and path is not None else url

    def link_of_path(self, address: str, base: str) -> str:
        """On a host `..` stops at the root. In a repository it does not."""
        is_rooted = address.startswith(("/", "\\"))
        on_host = self.root and not self.markdown and base.startswith(self.root)
        top = (self.root if is_rooted or on_host else None) or "/"
        path = from_root(address, unmarked(base)[len(top) - 1 :]).partition("?")[0]
        link = respelled(top + parse_path(path)[1:])
        return Mark.UNROOTED + link if mark_of(base) or (is_rooted and not self.root) else link

    def rooted(self, values: list[str], links: list[str]) -> list[str]:
        if "\n/" not in "\n".join(["", *values]):  # A quick way to see that there are none.
            return []
        return list({link for value, link in zip(values, links) if value[:1] == link[0] == "/"})


class FileServer:
    """Answers Jobs from the disk, so that nothing further on needs to know about files."""

    def __init__(self, tree: Tree, reader: PageReader) -> None:
        self.tree, self.reader = tree, reader
        self.linker = functools.cache(functools.partial(FileLinker, tree))

    def answer(self, job: Job) -> Response:
        try:
            file = self.tree.locate(job.url)
            if file != job.url:  # An index file or a pretty URL is served without a redirect.
                return Response(200, file) if file else Response(404)
            if not file.endswith(LISTING) and not os.path.isfile(file_path(file)):
                return Response(404, detail="a dangling link or a special file")
            return self.read(job)
        except OSError as error:
            return Response(403, detail=error.strerror or "")

    def read(self, job: Job) -> Response:
        kind, level = file_kind(job.url), READ_PAGE
        if job.url.endswith(SITEMAP_ENDINGS):
            kind, level = "sitemap", READ_SITEMAP
        if not kind or job.read < level:
            if not os.access(file_path(job.url), os.R_OK):
                raise PermissionError(errno.EACCES, "Permission denied")
            return Response(200, covers=level - 1 if kind else READ_ROBOTS)
        linker = self.linker(self.tree.root_of(job.url), kind == "markdown")
        with open(file_path(job.url), "rb", buffering=0) as file:
            chunks = iter(functools.partial(file.read, CHUNK), b"")
            return Response(200, page=self.reader.read(kind, chunks, job.url, linker))


# == Writing =======================================================================================


def is_special(path: str) -> bool:
    """A device or a pipe, such as /dev/stdout, is written to and never replaced."""
    is_stream = path.startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_stream or (os.path.exists(path) and not os.path.isfile(path))


def scratch_path(directory: str) -> str:
    return os.path.join(directory, f".linkcheck-{os.urandom(8).hex()}.tmp")


def check_writable(path: str) -> None:
    with failing_as(f"cannot write {path}"):
        if os.path.isdir(path) or not os.path.basename(path):
            raise OSError(errno.EISDIR, "it is a directory")
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
        if not is_special(path):
            probe = scratch_path(os.path.dirname(os.path.realpath(path)))
            open(probe, "xb").close()
            os.remove(probe)


def replace_file(scratch: str, path: str) -> None:
    """Put a finished file in place. It takes an older one's place only once it is on the disk."""
    if os.path.exists(path):
        with open(scratch, "r+b") as file:
            os.fsync(file.fileno())
        os.chmod(scratch, os.stat(path).st_mode & 0o777)
    os.replace(scratch, path)


@contextlib.contextmanager
def scratch_file(directory: str) -> Iterator[str]:
    path = scratch_path(directory)
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            os.remove(path)


def write_whole(path: str, data: bytes) -> None:
    real_path = os.path.realpath(path)
    with failing_as(f"cannot write {path}"), scratch_file(os.path.dirname(real_path)) as scratch:
        special = is_special(path)
        with open(path if special else scratch, "ab") as file:
            file.write(data)
        if not special:
            replace_file(scratch, real_path)


# == Mirror ========================================================================================

# A name depends on its URL alone, so one that could collide with any other gets a suffix: files
# keep a name with an extension, directories one without, and neither one with a capital letter.
EXTENSION = r"\.(?:[a-z][a-z0-9]{0,11}|[0-9][a-z][a-z0-9]?)$"
NOT_PORTABLE = (
    r'[\0-\x1f\x7f-\x9f<>:"/\\|?*\ufffd]|[. ]$|~(?=[0-9a-f]{12})'
    r"|(?i:^(?=(?:con|prn|aux|nul|com[\d¹²³]|lpt[\d¹²³]|conin\$|conout\$) *(?:\.|$)))"
)
LONGEST_NAME = 120
LONGEST_PATH = 600
ACTIVE_ELEMENTS = "script", "embed", "object", "applet", "param", "iframe", "frame"
URL_ATTRIBUTES = "href", "xlink:href", "src", "action", "formaction", "data", "content", "to"


def mirror_name(segment: str, is_file: bool, query: str = "") -> str:
    name = unquote(segment)
    extension = re.search(EXTENSION, name.lower())
    portable = re.sub(NOT_PORTABLE, "_", name)
    if (
        not query
        and 0 < len(name.encode()) <= LONGEST_NAME
        and name == portable == unicodedata.normalize("NFC", name.casefold())
        and quote(name, safe="!$&'()+,;=@[]") == segment
        and bool(extension) == is_file
    ):
        return name
    ending = extension[0] if extension and is_file else ""
    stem = portable[: len(portable) - len(ending)].encode()[:80].decode(errors="ignore")
    suffix = hashlib.sha256(f"{is_file} {segment}{query}".encode()).hexdigest()[:12]
    return f"{stem}~{suffix}{ending}"


def mirror_path(url: str) -> list[str]:
    """Return the names of the directories and the file that a URL is saved as."""
    host = site_of(url).replace(":", "_")
    if len(host) > LONGEST_NAME or host.startswith(".") or re.search(NOT_PORTABLE, host):
        host = mirror_name(host, False, "host")
    path, mark, query = path_of(url).partition("?")
    *directories, file = path[1:].split("/")
    names = [mirror_name(directory, False) for directory in directories]
    if len("/".join(names).encode()) > LONGEST_PATH:
        names = [mirror_name("deep", False, "/".join(directories))]
    # The plain name index.html belongs to the directory's own URL.
    variant = mark + query + ("#" if file == "index.html" else "")
    return [host, *names, mirror_name(file or "index.html", True, variant)]


def unless_active(attribute: re.Match[str]) -> str:
    name = attribute[1].lower()
    value = element_of(f"<tag {attribute[0]}>").attributes.get(name, "")
    value = re.sub(r"[\0- ]", "", value).lower()
    url = "".join(refresh_links(value)) if name == "content" else value
    is_script = name in URL_ATTRIBUTES and url.startswith(("javascript:", "vbscript:"))
    if name.startswith("on") or name == "srcdoc" or is_script:
        # A slash must not become the end of an unquoted value.
        return " " if attribute.string.startswith("/", attribute.end()) else ""
    return attribute[0]


def edited_attributes(tag: str, edit: Callable[[re.Match[str]], str]) -> str:
    """Replace each attribute of a tag, and the space before it, by what `edit` makes of it."""
    name_end = match_end(TAG_NAME, tag, 0)
    return tag[:name_end] + compiled(" ?" + ATTRIBUTE).sub(edit, tag[name_end:])


def without_active_content(text: str, xml: bool) -> Iterator[str]:
    """Yield a page's markup as it was written, less scripts, handlers and embedded objects."""
    position = 0
    for name, start, end, content_end, _ in Scanner(xml).markup_in(text):
        yield text[position:start]
        position = content_end
        if not name:
            # A lone `<` could join what follows a dropped element into a new tag.
            yield "&lt;" if text.startswith("<<", start) else text[start:end]
        elif name.lstrip("/") not in ACTIVE_ELEMENTS:
            yield edited_attributes(text[start:end], unless_active)
            yield text[end:content_end]
    yield text[position:]


def cleaned(page: bytes, content_type: str) -> bytes:
    codec = charset_of(page[:CHUNK], content_type, "html") or ""
    codec = codec if codec.startswith("utf-16") else "latin-1"  # Which keeps every byte as it is.
    pieces = without_active_content(page.decode(codec, "replace"), "xhtml" in content_type)
    return "".join(pieces).encode(codec)


class Mirror:
    def __init__(self, directory: str, clean: bool) -> None:
        self.directory, self.clean = directory, clean
        self.scratch = os.path.join(directory, ".linkcheck", "unfinished")
        self.state = os.path.join(directory, ".linkcheck", "state.db")

    def failing(self) -> contextlib.AbstractContextManager[None]:
        return failing_as(f"cannot write to the mirror {self.directory}")

    def create(self) -> None:
        with self.failing():
            os.makedirs(self.scratch, exist_ok=True)
        check_writable(os.path.join(self.scratch, "probe"))

    def sweep(self) -> None:
        """Remove what a killed run left unfinished."""
        with self.failing():
            for name in os.listdir(self.scratch):
                os.remove(os.path.join(self.scratch, name))

    def path(self, url: str) -> str:
        path = os.path.abspath(os.path.join(self.directory, *mirror_path(url)))
        # Without this prefix, Windows stops at 260 characters.
        return "\\\\?\\" + path if os.name == "nt" and not path.startswith("\\") else path

    def holds(self, url: str, length: int | None) -> bool:
        path = self.path(url)
        return os.path.isfile(path) and os.path.getsize(path) == length

    def save(self, url: str, chunks: Iterable[bytes]) -> int:
        """Store a whole body, leave an unchanged file untouched, and return the size."""
        path = self.path(url)
        with self.failing(), scratch_file(self.scratch) as scratch:
            with open(scratch, "xb") as file:
                length = sum(map(file.write, chunks))
            if not (self.holds(url, length) and same_bytes(scratch, path)):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                replace_file(scratch, path)
        return length


def same_bytes(path: str, other_path: str) -> bool:
    with open(path, "rb") as file, open(other_path, "rb") as other:
        return all(chunk == other.read(CHUNK) for chunk in iter(lambda: file.read(CHUNK), b""))


# == Access ========================================================================================

BROWSER_HEADERS = {
    "Accept": "text/html,application/xhtml+xml,*/*;q=0.8",
    "Accept-Encoding": "gzip, deflate",
}

# Python leaves out RSA key exchange and SHA-1 MACs, which browsers still offer to old servers.
BROWSER_CIPHERS = (
    "ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES:DHE+AESGCM:RSA+AESGCM:RSA+AES:!aNULL:!AESCCM"
)


class Cookie(NamedTuple):
    name: str
    value: str | None  # None deletes it.
    domain: str  # With a leading dot, it covers subdomains.
    path: str
    secure: bool

    def goes_to(self, url: str) -> bool:
        host, path = endpoint_of(url)[0], path_of(url).partition("?")[0]
        return (
            self.domain in cookie_domains(host)
            and (path + "/").startswith(self.path.removesuffix("/") + "/")
            and (not self.secure or url.startswith("https") or is_loopback(host))
        )


def cookie_domains(host: str) -> list[str]:
    """Return the domains whose cookies go to a host."""
    labels = host.split(".")
    return [host, *("." + ".".join(labels[n:]) for n in range(len(labels)))]


class CookieJar:
    """The user's cookies, by domain, so that those for other sites cost nothing."""

    def __init__(self, cookies: Iterable[Cookie] = ()) -> None:
        self.by_domain: dict[str, list[Cookie]] = {}
        self.add(cookies)

    def add(self, cookies: Iterable[Cookie]) -> None:
        for cookie in cookies:
            self.by_domain.setdefault(cookie.domain, []).append(cookie)

    def header_for(self, url: str, more: Sequence[Cookie] = ()) -> str:
        """Of two cookies with one name and path, the later is sent."""
        if not (self.by_domain or more):
            return ""
        domains = reversed(cookie_domains(endpoint_of(url)[0]))
        ours = [cookie for domain in domains for cookie in self.by_domain.get(domain, ())]
        latest = {(c.path.rstrip("/"), c.name): c for c in (*ours, *more) if c.goes_to(url)}
        ordered = sorted(latest.values(), key=lambda cookie: -len(cookie.path))
        return "; ".join(f"{c.name}={c.value}" for c in ordered if c.value is not None)


def read_cookies(path: str) -> list[Cookie]:
    cookies = []
    for number, line in enumerate(read_text(path, "cookie file").split("\n"), 1):
        line = line.strip().removeprefix("#HttpOnly_")
        if not line or line.startswith("#"):
            continue
        fields = line.split("\t") if "\t" in line else line.split(None, 6)
        try:
            domain, subdomains, prefix, secure, expires, name, *value = map(str.strip, fields)
            host = re.sub(r":\d+$", "", domain).lstrip(".").lower()  # wget adds the port.
            domain = "." + host if switch(subdomains) else host
            # As it would have come in a header.
            name, text = (one_line(s).encode().decode("latin-1") for s in (name, "\t".join(value)))
            if not 0 < float(expires or 0) < time.time():  # 0 lasts for the session.
                cookies.append(Cookie(name, text, domain, prefix, switch(secure)))
        except ValueError:
            raise UsageError(f"{path}:{number}: expected the fields of a cookies.txt") from None
    return cookies


def parse_date(text: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError, IndexError):
        parts = parsedate_tz(text)
        return mktime_tz((*parts[:9], parts[9] or 0)) if parts else None
    return None


def cookies_set(headers: Iterable[str], url: str) -> Iterator[Cookie]:
    host, directory = endpoint_of(url)[0], path_of(url).partition("?")[0].rpartition("/")[0]
    for header in headers:
        (name, _, value), *rest = (part.strip(" \t").partition("=") for part in header.split(";"))
        attributes = {key.strip().lower(): setting.strip() for key, _, setting in rest}
        domain, path = attributes.get("domain", "").lower().lstrip("."), attributes.get("path", "")
        expires = parse_date(attributes.get("expires", ""))
        expired = expires is not None and expires < time.time()
        if "max-age" in attributes:
            expired = attributes["max-age"].startswith(("0", "-"))
        may_set = domain in ("", host) or ("." in domain and host.endswith("." + domain))
        if name and may_set and not re.search(r"[\0-\x1f]", name + value):
            domain, path = "." + domain if domain else host, path if path[:1] == "/" else directory
            yield Cookie(name, None if expired else value, domain, path, "secure" in attributes)


def read_netrc() -> dict[str, list[dict[str, str]]]:
    """Return the `machine` entries. Python's netrc rejects files that curl reads, quoting them."""
    usual = map(os.path.expanduser, ("~/.netrc", "~/_netrc"))
    path = next(
        filter(os.path.isfile, [os.environ["NETRC"]] if "NETRC" in os.environ else usual), ""
    )
    text = re.sub(r"(?m)^[ \t]*macdef\b.*(?:\n.+)*", "", path and read_text(path, "netrc file"))
    machines: dict[str, list[dict[str, str]]] = {}
    entry: dict[str, str] = {}
    quoted_or_bare = r'"((?:\\.|[^"])*)"|(\S+)'
    field = rf"(?i)(?<!\S)(?:#.*|(default)\b|(machine|login|password)\s+(?:{quoted_or_bare}))"
    for default, key, quoted, bare in re.findall(field, text):
        value = bare or re.sub(r"\\(.)", r"\1", quoted)
        if key.lower() == "machine":
            entry = {}
            machines.setdefault(value.lower(), []).append(entry)
        elif key:
            entry[key.lower()] = value
        elif default:
            entry = {}  # It would go to every host.
    return machines


def as_typed(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def basic(username: str, password: str) -> str:
    return "Basic " + base64.b64encode(as_typed(f"{username}:{password}")).decode()


def is_loopback(host: str) -> bool:
    return bool(re.fullmatch(r"(.+\.)?localhost|127(\.\d+){3}|\[::1\]", host))


class Access:
    """Knows what each origin is sent. Secrets go only to the origins that the user named."""

    def __init__(self, options: Options, targets: Targets) -> None:
        self.options, self.logins = options, targets.logins
        self.start_origins = set(map(origin_of, targets.links))
        self.start_pages = {re.split("[?#]", link)[0] for link in targets.links}
        self.start_schemes = {link.partition(":")[0] for link in targets.links}
        self.accepted = {parse_host_name(h, "--accepted-hosts") for h in options.accepted_hosts}
        self.sections = {parse_host_name(h, "[host]"): keys for h, keys in options.hosts.items()}
        self.netrc = read_netrc() if targets.links or self.accepted or self.sections else {}
        self.cookies = CookieJar(read_cookies(options.cookies) if options.cookies else ())
        self.per_origin: dict[str, Options] = {"": options}
        self.for_strangers = self.tailor("")

    def is_named(self, origin: str) -> bool:
        plain = origin.replace("https:", "http:", 1)
        if origin in self.start_origins or plain in self.start_origins:
            return True
        no_downgrade = origin != plain or self.start_schemes == {"http"}
        return no_downgrade and self.has_accepted_host(origin + "/")

    def has_accepted_host(self, url: str) -> bool:
        """Say whether --accepted-hosts names this URL's host."""
        return bool(self.accepted) and not self.accepted.isdisjoint(host_names(url))

    def section_for(self, origin: str) -> dict[str, Any]:
        """A section that names only a host does not ask for its secrets to be sent in the clear."""
        host, host_and_port = host_names(origin + "/")
        section = {**self.sections.get(host, {}), **self.sections.get(host_and_port, {})}
        downgrade = origin.replace("http:", "https:", 1) in self.start_origins
        meant = (is_loopback(host) or host_and_port in self.sections) and not downgrade
        safe = origin.startswith("https:") or self.is_named(origin) or meant
        return section if safe else without_secrets(section)

    def options_for(self, origin: str) -> Options:
        """Return the options as they apply to one origin, with the secrets that it may have."""
        if origin not in self.per_origin:
            known = self.sections or self.is_named(origin)
            self.per_origin[origin] = self.tailor(origin) if known else self.for_strangers
        return self.per_origin[origin]

    def tailor(self, origin: str) -> Options:
        named, section = self.is_named(origin), self.section_for(origin)
        general, overrides = vars(self.options), self.options.overrides
        if not named:
            general, overrides = without_secrets(general), without_secrets(overrides)
        values = {**general, **section, **overrides}
        headers = (joined_headers(layer) for layer in (general, section, overrides))
        values["header"] = tuple({k: v for layer in headers for k, v in layer.items()}.items())
        plain = origin.replace("https:", "http:", 1)
        if login := self.logins.get(origin) or self.logins.get(plain):
            values.update(username=login[0], password=login[1] or values.get("password"))
        may_log_in = named or "username" in section
        entries = self.netrc.get(endpoint_of(origin + "/")[0], []) if may_log_in else []
        fitting = (
            entry for entry in entries if values.get("username") in (None, entry.get("login"))
        )
        if entry := next(fitting, None):
            values["username"] = entry.get("login", "")
            values["password"] = values.get("password") or entry.get("password")
        return Options(values)

    def sends_credentials(self, url: str) -> bool:
        options = self.options_for(origin_of(url))
        has_header = options.header != without_secrets(vars(options))["header"]
        has_login = options.username is not None or options.client_cert
        return bool(has_header or has_login or self.cookies.header_for(url))

    def headers_for(self, origin: str) -> dict[str, str]:
        options = self.options_for(origin)
        headers = {"Host": site_of(origin), "User-Agent": options.user_agent, **BROWSER_HEADERS}
        if options.username is not None:
            headers["Authorization"] = basic(options.username, options.password or "")
        headers.update(options.header)
        return {name: as_typed(value).decode("latin-1") for name, value in headers.items()}


def joined_headers(values: Mapping[str, Any]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for name, value in values.get("header", ()):
        separator = "; " if name == "Cookie" else ", "
        headers[name] = headers[name] + separator + value if name in headers else value
    return headers


def without_secrets(values: Mapping[str, Any]) -> dict[str, Any]:
    headers = values.get("header", ())
    public = tuple(h for h in headers if h[0] == "User-Agent" or h[0].startswith("Accept"))
    secret = "username", "password", "client_cert"
    return {**{name: values[name] for name in values if name not in secret}, "header": public}


class Proxy(NamedTuple):
    url: str
    headers: dict[str, str]


def proxy_for(url: str) -> Proxy | None:
    """Read the environment as curl does, which takes `http_proxy` in lower case only."""
    names = ["https_proxy", "HTTPS_PROXY"] if url.startswith("https") else ["http_proxy"]
    name = next(filter(os.environ.get, [*names, "all_proxy", "ALL_PROXY"]), None)
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if not name or any(exempts(entry, url) for entry in re.findall(r"[^,\s]+", exempt.lower())):
        return None
    match = re.fullmatch(
        r"(?i)(?:http://)?(?:([^:]*)(?::(?!//)(.*))?@)?([^/]+)/?", os.environ[name]
    )
    address = resolve(f"http://{match[3]}") if match else ""
    if not match or not is_web(address):
        raise UsageError(f"{name}: only proxies of the form http://host:port are supported")
    if not re.search(r":\d+$", match[3]):
        address = f"{origin_of(address)}:1080/"
    login = match[1] and basic(unquote(match[1]), unquote(match[2] or ""))
    return Proxy(address, {"Proxy-Authorization": login} if login else {})


def exempts(entry: str, url: str) -> bool:
    host, host_and_port = host_names(url)
    with contextlib.suppress(ValueError):
        network = ipaddress.ip_network(entry.strip("[]"), strict=False)
        return ipaddress.ip_address(host.strip("[]")) in network
    suffix = "." + entry.strip("*.")
    return entry == "*" or any(f".{n}".endswith(suffix) for n in (host.rstrip("."), host_and_port))


def tls_context(ca_file: str | None, client_cert: str | None, insecure: bool) -> ssl.SSLContext:
    try:
        import ssl
    except ImportError:
        raise UsageError("https and --tls need a Python that has the ssl module") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_ciphers(BROWSER_CIPHERS)
    if insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context.load_default_certs()
        context.verify_flags |= getattr(ssl, "VERIFY_X509_PARTIAL_CHAIN", 0x80000)  # As in curl.
    if ca_file:
        with failing_as(f"--ca-file: cannot load {ca_file}"):
            context.load_verify_locations(ca_file)
    if client_cert:
        with failing_as(f"--client-cert: {client_cert} needs a certificate and an unencrypted key"):
            context.load_cert_chain(client_cert, password="")
        context.post_handshake_auth = True  # A server may ask for it only for some paths.
    return context


def has_root_certificates() -> bool:
    """python.org's Python for macOS has none until its installer script has been run."""
    import ssl

    directory = ssl.get_default_verify_paths().capath
    loaded = tls_context(None, None, insecure=False).cert_store_stats()["x509"]
    return bool(loaded or (directory and os.listdir(directory)))


# == Connections ===================================================================================

# urllib's opener hands each request to the PoolingHandler, which keeps http.client connections
# alive. http.client writes the requests, opens tunnels and reads the bodies. Three things are ours,
# because the library is wrong for a crawler there: its time-out is for each read and not for the
# request, it looks names up with no time-out at all, and it misreads legal response heads.

LONGEST_HEAD = 1 << 20
MOST_LOOKUPS = 64  # At once. A home router drops the rest.
STATUS_LINE = re.compile(rb"HTTP/(\d(?:\.\d)?) +([1-9]\d\d)\b")
NETWORK_ERRORS = OSError, http.client.HTTPException, zlib.error
EXHAUSTED = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS


class Exhausted(Exception):
    """This machine has no file descriptor, thread or memory to spare for a request."""


def failure(error: Exception) -> Unreadable:
    """Give the reason for a network error, without quoting anything that was sent or received."""
    detail = printable(getattr(error, "strerror", None) or "")
    if isinstance(error, (socket.timeout, TimeoutError)):
        return Unreadable("timeout", transient=True)
    if isinstance(error, socket.gaierror):
        return Unreadable("dns", detail, transient=error.errno == socket.EAI_AGAIN)
    if type(error).__module__ == "ssl":
        return Unreadable("tls", tls_trouble(error) or detail, "EOF" in type(error).__name__)
    if isinstance(error, OSError):
        if error.errno in EXHAUSTED:
            raise Exhausted(detail)
        reset = isinstance(error, ConnectionError) and not isinstance(error, ConnectionRefusedError)
        return Unreadable("connect", detail or "closed without an answer", reset)
    if isinstance(error, http.client.IncompleteRead):
        return Unreadable("protocol", "the answer was cut off", transient=True)
    what = "compressed body" if isinstance(error, zlib.error) else "HTTP answer"
    return Unreadable("protocol", f"malformed {what}")


def tls_trouble(error: Exception) -> str:
    unknown_issuer = getattr(error, "verify_code", None) in (19, 20)
    if unknown_issuer and not has_root_certificates():
        return "this Python has no root certificates; install them, or give --ca-file"
    reason = getattr(error, "verify_message", None) or getattr(error, "reason", None) or ""
    return reason.replace("_", " ").lower()


class Deadline:
    """The time that a request has left. A socket's own time-out would let a drip go on for ever."""

    def __init__(self, seconds: float) -> None:
        self.seconds = min(seconds, 1e6)
        self.end = time.monotonic() + self.seconds

    def left(self) -> float | None:
        if not self.seconds:
            return None
        left = self.end - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left


class TimedSocket(io.RawIOBase):
    """A socket, as far as http.client uses one, on which every wait has the deadline."""

    def __init__(self, raw: socket.socket, deadline: Deadline) -> None:
        self.raw, self.deadline = raw, deadline

    def timed(self) -> socket.socket:
        left = self.deadline.left()
        # Each system call hands the interpreter to another thread, so near enough is left alone.
        if left is None or abs(left - (self.raw.gettimeout() or -1)) > 0.02:
            self.raw.settimeout(left)
        return self.raw

    def sendall(self, data: bytes) -> None:
        self.timed().sendall(data)

    def setsockopt(self, level: int, option: int, value: int) -> None:
        self.raw.setsockopt(level, option, value)

    def readinto(self, buffer: Any) -> int:
        return self.timed().recv_into(buffer)

    def readable(self) -> bool:
        return True

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self, CHUNK)

    def close(self) -> None:
        """http.client closes its file after each answer. It is the pool that closes the socket."""


class HttpResponse(http.client.HTTPResponse):
    """http.client's response, with a head that is read as browsers read it.

    The stock one takes 103 for the answer, fails on 100 headers, and loses all that follow a
    malformed one. It also spends more time in the e-mail parser than the rest of a request takes.
    """

    connection: Connection
    fields: dict[str, list[str]]
    latency: float  # Seconds from the request to this head.

    def __init__(self, sock: TimedSocket, *, method: str | None = None) -> None:
        super().__init__(sock, method=method)  # type: ignore[arg-type]
        self.sock = sock
        self.is_bodiless = method == "HEAD"
        self.room = LONGEST_HEAD

    def begin(self) -> None:
        version = self.read_head()
        while self.status < 200:
            version = self.read_head()
        self.chunked = "chunked" in self.listed("transfer-encoding")
        self.chunk_left = None
        if self.is_bodiless or self.status in (204, 304):
            self.chunked, self.length = False, 0
        else:
            self.length = None if self.chunked else self.declared_length()
        wishes = self.listed("connection")
        persists = "keep-alive" in wishes or (version == b"1.1" and "close" not in wishes)
        self.will_close = not persists or (self.length is None and not self.chunked)

    def read_head(self) -> bytes:
        line = self.fp.readline(CHUNK)
        start = STATUS_LINE.match(line)
        if not start:
            raise http.client.BadStatusLine("") if line else ConnectionResetError
        self.status, self.fields = int(start[2]), {}
        values = [""]
        while line not in (b"\r\n", b"\n"):
            self.room -= len(line)
            if self.room <= 0:
                raise Unreadable("protocol", "over 1 MiB of headers")
            line = self.fp.readline(self.room)
            if not line:
                raise http.client.IncompleteRead(b"")
            text = line.decode("latin-1").rstrip(SPACE)
            if text.startswith((" ", "\t")):  # The header before goes on.
                values[-1] = f"{values[-1]} {text.lstrip(SPACE)}".lstrip(" ")
            else:
                name, _, value = text.partition(":")
                values = self.fields.setdefault(name.lower(), [])
                values.append(value.lstrip(SPACE))
        return start[1]

    def declared_length(self) -> int | None:
        lengths = set(self.listed("content-length"))
        if len(lengths) > 1:
            raise Unreadable("protocol", "its Content-Length headers disagree")
        return next((int(length[:20]) for length in lengths if length.isdecimal()), None)

    def field(self, name: str) -> str:
        """Of repeated headers the first counts, except that the last gives the type."""
        values = self.fields.get(name)
        return values[-1 if name == "content-type" else 0] if values else ""

    def listed(self, name: str) -> list[str]:
        values = self.fields.get(name)
        return ",".join(values).lower().replace(" ", "").split(",") if values else []

    def chunks(self) -> Iterator[bytes]:
        while self.length != 0 and (chunk := self.read1(CHUNK)):
            yield chunk
        if self.length:
            raise http.client.IncompleteRead(b"")
        self.length = 0

    def drain(self) -> bool:
        """Say whether the connection can serve again. A short rest costs less than a new one."""
        if self.will_close or (self.length or 0) > CHUNK:
            return False
        if self.length != 0:
            self.sock.deadline = Deadline(0.1)
            with contextlib.suppress(Unreadable, *NETWORK_ERRORS):
                deque(limited(self.chunks(), CHUNK), maxlen=0)
        return self.length == 0


Address = tuple[int, Any]  # A socket family, and what to connect to.


class Resolver:
    """Looks each name up once, in a thread of its own, because a look-up has no time-out."""

    def __init__(self) -> None:
        self.lookups: dict[str, Future[list[Address]]] = {}
        self.turns = threading.Semaphore(MOST_LOOKUPS)

    def addresses(self, host: str, deadline: Deadline) -> list[Address]:
        new: Future[list[Address]] = Future()
        lookup = self.lookups.setdefault(host, new)
        if lookup is new and (re.fullmatch(r"[\d.]+|.*:.*", host) or not self.start(host, lookup)):
            self.look_up(host, lookup)
        if not wait([lookup], deadline.left()).done:
            raise TimeoutError
        return lookup.result()

    def start(self, host: str, lookup: Future[list[Address]]) -> bool:
        try:
            threading.Thread(target=self.look_up, args=(host, lookup), daemon=True).start()
        except RuntimeError:  # No thread is to be had.
            return False
        return True

    def look_up(self, host: str, lookup: Future[list[Address]]) -> None:
        name = "localhost" if host.endswith(".localhost") else host
        with self.turns, contextlib.suppress(InvalidStateError):  # The run has ended meanwhile.
            try:
                found = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
                lookup.set_result([(family, address) for family, *_, address in found])
            except OSError as error:
                if error.errno in (socket.EAI_AGAIN, *EXHAUSTED):
                    del self.lookups[host]
                lookup.set_exception(error)

    def abort(self) -> None:
        for lookup in list(self.lookups.values()):
            with contextlib.suppress(InvalidStateError):
                lookup.set_exception(ConnectionAbortedError())


class Dialer:
    """Opens sockets, and keeps track of them so that a run can be stopped at once."""

    def __init__(self) -> None:
        self.resolver = Resolver()
        self.sockets: set[TimedSocket] = set()
        self.aborted = False

    def dial(self, host: str, port: int, deadline: Deadline) -> TimedSocket:
        addresses = self.resolver.addresses(host.strip("[]"), deadline)
        *others, last = candidates = list(addresses)
        for candidate in others:
            # An address that leads nowhere, as IPv6 often does, must leave time for the others.
            share = Deadline((deadline.left() or 10) / min(len(candidates), 3))
            with contextlib.suppress(OSError):
                sock = self.open(candidate, port, share)
                sock.deadline = deadline
                return sock
            addresses[:] = [*(other for other in addresses if other != candidate), candidate]
        return self.open(last, port, deadline)

    def open(self, address: Address, port: int, deadline: Deadline) -> TimedSocket:
        family, (ip, _, *scope) = address
        sock = TimedSocket(socket.socket(family), deadline)
        self.sockets.add(sock)
        try:
            if self.aborted:
                raise ConnectionAbortedError
            sock.timed().connect((ip, port, *scope))
        except BaseException:
            self.hang_up(sock)
            raise
        return sock

    def hang_up(self, sock: TimedSocket) -> None:
        self.sockets.discard(sock)
        sock.raw.close()

    def abort(self) -> None:
        """Wake every worker that waits on the network."""
        self.aborted = True
        self.resolver.abort()
        for sock in list(self.sockets):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock.raw, socket.SHUT_RDWR)

    def close(self) -> None:
        for sock in list(self.sockets):
            self.hang_up(sock)


class TimedRequest(urllib.request.Request):
    def __init__(self, job: Job, headers: dict[str, str], deadline: Deadline) -> None:
        super().__init__(job.url, job.body, origin_req_host="", method=job.method)
        self.headers = headers
        self.deadline = deadline
        self.origin = origin_of(job.url)


class Connection(http.client.HTTPConnection):
    """A connection to one origin, directly or through a proxy."""

    response_class = HttpResponse
    sock: Any  # A TimedSocket.

    def __init__(self, origin: str, proxy: Proxy | None, dialer: Dialer) -> None:
        host, port = endpoint_of(proxy.url if proxy else origin + "/")
        super().__init__(host, int(port))
        self.origin, self.proxy, self.dialer = origin, proxy, dialer
        self.timed_socket: TimedSocket | None = None
        self.idle_since = 0.0

    def establish(self, deadline: Deadline, context: ssl.SSLContext | None) -> None:
        host, port = endpoint_of(self.origin + "/")
        if self.proxy and context:
            self.set_tunnel(host, int(port), {"Host": f"{host}:{port}", **self.proxy.headers})
        try:
            sock = self.timed_socket = self.dialer.dial(self.host, self.port, deadline)
        except OSError as error:
            if not self.proxy:
                raise
            problem = failure(error).response
            cause = f"no way to the proxy: {problem.detail or problem.error}"
            raise Unreadable("offline", cause) from None
        self._create_connection = lambda *_: sock  # The library's own hook for tests.
        self.connect()
        if context:
            name = host.strip("[].").encode()
            sock.raw = context.wrap_socket(sock.raw, False, False, server_hostname=name)
            sock.timed().do_handshake()  # type: ignore[attr-defined]

    def connect(self) -> None:
        try:
            super().connect()
        except OSError as error:
            if refusal := re.match(r"Tunnel connection failed: (\d+)", str(error)):
                raise proxy_refusal(int(refusal[1])) from None
            raise

    def exchange(self, request: TimedRequest) -> HttpResponse:
        target, headers = request.selector, request.headers
        is_forwarded = self.proxy and request.type == "http"
        if self.proxy and is_forwarded:
            target, headers = request.full_url, {**headers, **self.proxy.headers}
        self.sock.deadline = request.deadline
        began = time.monotonic()
        self.request(request.get_method(), target, request.data, headers)
        response = self.getresponse()
        assert isinstance(response, HttpResponse)
        response.connection, response.latency = self, time.monotonic() - began
        if is_forwarded and response.status == 407:
            raise proxy_refusal(407)
        return response

    def hang_up(self) -> None:
        if self.timed_socket:
            self.dialer.hang_up(self.timed_socket)


def proxy_refusal(status: int) -> Unreadable:
    reason = "offline" if status == 407 else "connect"  # 407 is about us, not about the link.
    return Unreadable(reason, f"the proxy answered {status}", transient=status in (502, 504))


class PoolingHandler(urllib.request.BaseHandler):
    """The opener's only handler, so that it follows no redirect and opens no `file:` URL."""

    def __init__(self, access: Access, most_sockets: int) -> None:
        self.access = access
        self.most_sockets = most_sockets
        self.dialer = Dialer()
        self.proxy_for = functools.cache(lambda origin: proxy_for(origin + "/"))
        self.tls_context = functools.cache(tls_context)
        self.tls_lock = threading.Lock()
        self.lock = threading.Lock()
        self.idle: dict[str, list[Connection]] = {}  # By origin, the longest unused first.

    def http_open(self, request: TimedRequest) -> HttpResponse:
        if connection := self.take_idle(request):
            # The server may have given up on this connection. A real fault will show again.
            with contextlib.suppress(*NETWORK_ERRORS), hanging_up_on_error(connection):
                response = connection.exchange(request)
                if response.status != 408:
                    return response
                connection.hang_up()
        request.deadline.left()  # After a time-out there is no time for another connection.
        self.make_room()
        context = self.context_for(request.origin) if request.type == "https" else None
        connection = Connection(request.origin, self.proxy_for(request.origin), self.dialer)
        with hanging_up_on_error(connection):
            connection.establish(request.deadline, context)
            return connection.exchange(request)

    https_open = http_open

    def context_for(self, origin: str) -> ssl.SSLContext:
        options = self.access.options_for(origin)
        with self.tls_lock:  # A context takes some 30 ms to make.
            return self.tls_context(options.ca_file, options.client_cert, options.insecure)

    def take_idle(self, request: TimedRequest) -> Connection | None:
        with self.lock:  # A form must not be sent twice, so it gets a new connection.
            idle = None if request.data else self.idle.get(request.origin)
            return idle.pop() if idle else None

    def release(self, response: HttpResponse, reusable: bool) -> None:
        connection = response.connection
        if not (reusable and response.drain()):
            connection.hang_up()
            return
        response.close()
        connection.idle_since = time.monotonic()
        with self.lock:
            idle = self.idle.pop(connection.origin, [])
            idle.append(connection)
            self.idle[connection.origin] = idle

    def make_room(self) -> None:
        with self.lock:
            while self.idle and len(self.dialer.sockets) >= self.most_sockets:
                for connection in self.idle.pop(next(iter(self.idle))):
                    connection.hang_up()

    def drop_idle(self, origin: str, seconds: float) -> None:
        cutoff = time.monotonic() - seconds
        with self.lock:
            idle = self.idle.get(origin, [])
            while idle and idle[0].idle_since < cutoff:
                idle.pop(0).hang_up()


@contextlib.contextmanager
def hanging_up_on_error(connection: Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        connection.hang_up()
        raise


# == Fetching ======================================================================================

REDIRECTS = 301, 302, 303, 307, 308
MEDIA_KINDS = {
    "text/html": "html",
    "application/xhtml+xml": "xhtml",
    "text/css": "css",
    **dict.fromkeys(("", "*/*", "unknown/unknown", "application/unknown"), "untyped"),
    **dict.fromkeys(("text/xml", "application/xml", "text/plain"), "sitemap"),
    **dict.fromkeys(("application/gzip", "application/x-gzip"), "sitemap"),
}


class Setup(NamedTuple):
    """All that a worker needs to know, in a form that can be sent to another process."""

    options: Options
    access: Access
    tree: Tree
    mirror: Mirror | None
    keeps_markup: bool  # The tags and texts of links are most of a crawl's memory.


def body_kind(job: Job, content_type: str) -> tuple[str | None, int]:
    """Return how a body would be read, and the level from which that is wanted."""
    if job.read == READ_ROBOTS:
        return "robots", READ_ROBOTS
    kind = MEDIA_KINDS.get(content_type.partition(";")[0].partition(",")[0].strip().lower())
    if job.url.partition("?")[0].endswith(SITEMAP_ENDINGS):
        kind = "sitemap" if job.read == READ_SITEMAP or kind in (None, "untyped") else kind
    elif job.save and "gzip" in content_type:  # An archive, which has no size limit.
        kind = None
    return kind, READ_SITEMAP if kind == "sitemap" else READ_PAGE


def location_of(reply: HttpResponse, url: str) -> str:
    value = reply.field("location").encode("latin-1").decode("ascii", "surrogateescape")
    address, mark, _ = trim(value).partition("#")
    try:  # Bytes are sent back as they came, but a host's name has to be text.
        address = address.encode("ascii", "surrogateescape").decode()
    except UnicodeDecodeError:
        address = escape(address, UNSAFE)
    return resolve(address, url) + mark


def retry_after(reply: HttpResponse) -> float:
    value = reply.field("retry-after")
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value):
        return float(value)
    then, now = parse_date(value), parse_date(reply.field("date"))  # The server's clock may be off.
    return max(0, then - (now or time.time())) if then else 0.0


def condition_of(reply: HttpResponse) -> tuple[str, str] | None:
    """Return the header that will ask whether this answer has changed."""
    tag, modified = reply.field("etag"), reply.field("last-modified")
    if modified and modified == reply.field("date"):
        # It may change again within this second, unseen by the time and by a tag made from it.
        tag, modified = "" if f"{int(parse_date(modified) or 0):x}" in tag else tag, ""
    name, value = ("If-None-Match", tag) if tag else ("If-Modified-Since", modified)
    return (name, value) if value and value.isprintable() else None


def body_of(reply: HttpResponse, patient: bool, archive: bool) -> Iterator[bytes]:
    """Yield a body, unpacked. For a patient reader the time-out only bounds silence."""
    deadline, chunks = reply.sock.deadline, reply.chunks()
    # Servers label an archive's own compression as if they had added it.
    codings = [] if archive else reply.listed("content-encoding")
    for coding in reversed(codings[:4]):
        if coding in ("gzip", "x-gzip", "deflate"):
            chunks = inflated(chunks)
        elif coding in ("br", "zstd", "compress"):
            raise Unreadable("encoding", f"the body came as {coding}, which Python cannot unpack")
    try:
        for chunk in chunks:
            paused = time.monotonic()
            yield chunk
            # The time that we take over a chunk is not the server's.
            deadline.end += time.monotonic() - paused
            if patient:
                deadline.end = time.monotonic() + deadline.seconds
    except NETWORK_ERRORS as error:
        raise failure(error) from None


class Fetcher:
    """Answers Jobs, from any number of threads."""

    def __init__(self, setup: Setup) -> None:
        self.options, self.mirror = setup.options, setup.mirror
        self.reader, self.linker = PageReader(setup.options, setup.keeps_markup), Linker()
        self.files = FileServer(setup.tree, self.reader)
        self.headers_for = functools.cache(setup.access.headers_for)
        self.pool = PoolingHandler(setup.access, max(64, setup.options.threads))
        self.opener = urllib.request.OpenerDirector()
        self.opener.add_handler(self.pool)

    def fetch(self, job: Job) -> Response:
        try:
            return self.files.answer(job) if is_file(job.url) else self.request(job)
        except Unreadable as problem:
            return problem.response
        except NETWORK_ERRORS as error:
            return failure(error).response

    def request(self, job: Job) -> Response:
        headers = dict(self.headers_for(origin_of(job.url)))
        if job.cookie:
            names = {pair.partition("=")[0] for pair in job.cookie.split("; ")}
            given = filter(None, map(str.strip, headers.get("Cookie", "").split(";")))
            kept = [pair for pair in given if pair.partition("=")[0] not in names]
            headers["Cookie"] = "; ".join([*kept, job.cookie])
        if job.condition:
            headers.update([job.condition])
        request = TimedRequest(job, headers, Deadline(self.options.timeout))
        reply: HttpResponse = self.opener.open(request)
        response = None
        try:
            response = self.describe(reply, job)
            return response
        finally:
            self.pool.release(reply, reusable=response is not None)

    def describe(self, reply: HttpResponse, job: Job) -> Response:
        status = reply.status
        if status in REDIRECTS and not reply.field("location"):
            raise Unreadable("protocol", f"a {status} redirect that names no Location")
        if status in REDIRECTS:
            cookies = reply.fields.get("set-cookie", ())
            return Response(status, location_of(reply, job.url), cookies=cookies)
        if status >= 300:
            return Response(status, retry_after=retry_after(reply))
        kind, level = body_kind(job, reply.field("content-type"))
        wanted = kind if job.read >= level else None
        if status not in (200, 203):  # No other body is the whole file.
            job = job._replace(save=False)
        page, saved = None, None
        if wanted or job.save:
            page, saved = self.take_body(reply, job, kind, wanted)
        covers = level - 1 if kind and not wanted else READ_ROBOTS
        condition = condition_of(reply) if self.options.state or self.mirror else None
        return Response(status, None, page, covers, condition=condition, saved=saved)

    def take_body(
        self, reply: HttpResponse, job: Job, kind: str | None, wanted: str | None
    ) -> tuple[Page | None, int | None]:
        """Return the page, if one is wanted, and the size of the file, if one is saved."""
        content_type, page, saved = reply.field("content-type"), None, None
        patient = job.save and kind not in PAGE_KINDS
        is_archive = patient and job.url.endswith((".gz", ".tgz", ".svgz"))
        body: Iterable[bytes] = body_of(reply, patient, is_archive)
        if kind == "untyped":
            head, rest = split_head(body, 512)
            body, kind = itertools.chain([head], rest), "html" if looks_like_html(head) else None
            wanted = wanted and kind
        if job.save and (wanted or kind in PAGE_KINDS):  # It is gone through twice.
            body = list(limited(body, self.options.max_page_size))
        if wanted:
            page = self.reader.read(wanted, body, job.url, self.linker, content_type)
        if job.save and self.mirror:
            if self.mirror.clean and kind in ("html", "xhtml"):
                body = [cleaned(b"".join(body), content_type)]
            saved = self.mirror.save(job.url, self.unless_aborted(body))
        return page, saved

    def unless_aborted(self, body: Iterable[bytes]) -> Iterator[bytes]:
        """A body that ends with its connection looks whole when we are the ones who hung up."""
        yield from body
        if self.pool.dialer.aborted:
            raise Unreadable("connect", "aborted")


# == Workers =======================================================================================

HELPER_FLAG = "--serve-as-helper"
MOST_HELPERS = 8
WORTH_A_FORK = 48  # Jobs that wait.
OVERDUE = 0.4  # A batch that takes more seconds than this has stalled.


class Progress(NamedTuple):
    batch: int
    answers: list[tuple[str, Response | None]]  # By job key. None hands a job back untried.
    finished: bool


def drained(items: deque[Any]) -> Iterator[Any]:
    """Empty a deque that another thread may be taking from too."""
    with contextlib.suppress(IndexError):
        while True:
            yield items.popleft()


class Threads:
    """One process's thread pool. A thread makes a batch's requests one after the other."""

    def __init__(self, setup: Setup, send: Callable[[Progress | BaseException], None]) -> None:
        self.fetcher, self.send = Fetcher(setup), send
        self.for_web = ThreadPoolExecutor(setup.options.threads, "linkcheck")
        self.for_files = ThreadPoolExecutor(1, "linkcheck")  # More would only fight for the GIL.
        self.batches: dict[int, tuple[deque[Job], deque[tuple[str, Response]]]] = {}
        self.lock = threading.Lock()

    def submit(self, batch: int, jobs: list[Job]) -> None:
        self.batches[batch] = deque(jobs), deque()
        (self.for_files if is_file(jobs[0].url) else self.for_web).submit(self.work, batch)

    def work(self, batch: int) -> None:
        jobs, answers = self.batches[batch]
        try:
            for job in drained(jobs):
                response = self.fetcher.fetch(job)
                answers.append((job.key, response))
                if response.retryable or self.fetcher.pool.dialer.aborted:  # The host needs a rest.
                    break
            self.recall(batch, finished=True)
        except BaseException as error:  # The user's trouble or our bug, but no verdict on a link.
            self.send(error)

    def recall(self, batch: int, finished: bool = False) -> None:
        with self.lock:
            if batch in self.batches:
                jobs, answers = self.batches.pop(batch) if finished else self.batches[batch]
                untried = [(job.key, None) for job in drained(jobs)]
                if finished or answers or untried:
                    self.send(Progress(batch, [*drained(answers), *untried], finished))

    def unblock(self, batch: int, site: str) -> None:
        """Free what waits behind a stalled request, and what it may itself be waiting behind:
        a server with one thread serves no other connection while one of ours is idle.
        """
        self.recall(batch)
        for origin in WEB:
            self.fetcher.pool.drop_idle(origin + site, OVERDUE)

    def close(self, patient: bool = True) -> None:
        self.fetcher.pool.dialer.abort()
        for executor in self.for_web, self.for_files:
            executor.shutdown(wait=patient, cancel_futures=True)
        self.fetcher.pool.dialer.close()


def messages_from(pipe: IO[bytes]) -> Iterator[Any]:
    import pickle

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            """This file is `__main__` in a helper, whatever its name is on the other side."""
            ours = getattr(globals().get(name), "__module__", None) == __name__
            return globals()[name] if ours else super().find_class(module, name)

    with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            yield Unpickler(pipe).load()


def send_message(pipe: IO[bytes], message: object) -> None:
    import pickle

    with contextlib.suppress(OSError):  # The other side is gone, as reading from it will show.
        pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        pipe.flush()


def serve_as_helper(orders: IO[bytes], answers: IO[bytes], setup: Setup | None = None) -> NoReturn:
    """Work until the pipe closes, as it does however the main process ends."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        messages = messages_from(orders)
        threads = Threads(setup or next(messages), functools.partial(send_message, answers))
        for method, *arguments in messages:
            getattr(threads, method)(*arguments)
    finally:
        os._exit(0)


class Helper:
    """A process with Threads of its own. multiprocessing would run the caller's program again."""

    def __init__(self, setup: Setup, siblings: Sequence[Helper], fork: bool) -> None:
        self.reader: threading.Thread | None = None
        if fork:
            self.fork(setup, siblings)
        else:
            self.spawn(setup)
        with contextlib.suppress(ImportError, AttributeError, OSError):
            import fcntl

            fcntl.fcntl(self.answers, fcntl.F_SETPIPE_SZ, 1 << 20)  # A batch's pages fit at once.

    def fork(self, setup: Setup, siblings: Sequence[Helper]) -> None:
        (their_orders, orders), (answers, their_answers) = os.pipe(), os.pipe()
        self.orders: IO[bytes] = os.fdopen(orders, "wb")
        self.answers: IO[bytes] = os.fdopen(answers, "rb")
        pid = os.fork()
        if pid == 0:
            for helper in (*siblings, self):
                helper.orders.close()
                helper.answers.close()
            serve_as_helper(os.fdopen(their_orders, "rb"), os.fdopen(their_answers, "wb"), setup)
        os.close(their_orders)
        os.close(their_answers)
        self.pid = pid
        self.kill: Callable[[], object] = functools.partial(os.kill, pid, signal.SIGKILL)
        self.reap: Callable[[], object] = functools.partial(os.waitpid, pid, 0)

    def spawn(self, setup: Setup) -> None:
        from subprocess import DEVNULL, PIPE, Popen

        command = [sys.executable, "-S", globals().get("__file__", ""), HELPER_FLAG]
        process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        assert process.stdin and process.stdout
        self.orders, self.answers = process.stdin, process.stdout
        self.pid, self.kill, self.reap = process.pid, process.kill, process.wait
        send_message(self.orders, setup)

    def listen(self, send: Callable[[Any], None]) -> None:
        """Pass on each message, and at last the Helper itself as the sign that it is gone."""

        def relay() -> None:
            for message in itertools.chain(messages_from(self.answers), [self]):
                send(message)

        self.reader = threading.Thread(target=relay, daemon=True)
        self.reader.start()

    def submit(self, batch: int, jobs: list[Job]) -> None:
        send_message(self.orders, ("submit", batch, jobs))

    def unblock(self, batch: int, site: str) -> None:
        send_message(self.orders, ("unblock", batch, site))

    def close(self, patient: bool = True) -> None:
        self.kill()
        if patient and self.reader:
            self.reader.join()
            with contextlib.suppress(OSError), self.answers, self.orders:
                self.reap()


Worker = Union[Threads, Helper]


class Batch:
    """Jobs for one host that are out with a worker."""

    def __init__(self, site: str, jobs: list[Job]) -> None:
        self.site, self.size, self.started = site, len(jobs), time.monotonic()
        self.jobs = {job.key: job for job in jobs}
        self.worker: Worker | None = None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Crew:
    """Gives batches to threads, or to helper processes once the work is bound by the CPU.

    A program that calls the API is never forked, and gets helpers only if it asks for them.
    """

    def __init__(self, setup: Setup, owns_process: bool) -> None:
        self.setup, self.owns_process = setup, owns_process
        self.inbox: queue.SimpleQueue[Progress | BaseException | Helper] = queue.SimpleQueue()
        self.threads = Threads(setup, self.inbox.put)
        self.helpers: list[Helper] = []
        self.workers: list[Worker] = [self.threads]  # Those that get new batches.
        self.batches: dict[int, Batch] = {}
        self.numbers = itertools.count()
        self.may_fork = owns_process and sys.platform == "linux"
        self.may_hire = owns_process and setup.options.processes is None and usable_cores() > 1
        self.start_sample()
        if setup.options.processes:
            self.hire(setup.options.processes)

    def start_sample(self) -> None:
        self.answered, self.cpu, self.clock = 0, time.process_time(), time.monotonic()

    def consider_hiring(self, backlog: int) -> None:
        """A fork takes a few milliseconds, but a new interpreter a tenth of a second."""
        if not self.may_hire:
            return
        cpu, seconds = time.process_time() - self.cpu, time.monotonic() - self.clock
        sampled = self.answered >= 8
        much_work = sampled and backlog * cpu / self.answered > 0.5
        if cpu > seconds / 2 and (much_work or (self.may_fork and backlog >= WORTH_A_FORK)):
            self.may_hire = False
            self.hire(min(usable_cores(), MOST_HELPERS))
        elif sampled:
            self.start_sample()

    def hire(self, count: int) -> None:
        fork = self.may_fork and self.retire_threads()
        with contextlib.suppress(OSError):  # With none to be had, the threads carry on.
            for _ in range(count):
                self.helpers.append(Helper(self.setup, self.helpers, fork))
            if sys.platform == "linux" and count == usable_cores():
                # A helper's threads take turns anyway, and do so faster on one core.
                for helper, core in zip(self.helpers, os.sched_getaffinity(0)):
                    os.sched_setaffinity(helper.pid, {core})
        for helper in self.helpers:
            helper.listen(self.inbox.put)
        self.workers = [*self.helpers] or [self.threads]

    def retire_threads(self) -> bool:
        """A fork is safe only with no other thread, so give the requests a moment to end."""
        for batch in self.batches:
            self.threads.recall(batch)
        patience = time.monotonic() + 0.1
        while self.threads.batches:
            if time.monotonic() > patience:
                return False
            time.sleep(0.0005)
        self.threads.close()
        self.threads = Threads(self.setup, self.inbox.put)
        return threading.active_count() == 1

    def submit(self, batch: Batch) -> None:
        number = next(self.numbers)
        self.batches[number] = batch
        # Spreading each host evenly keeps its connections few, since every worker has its own.
        rivals = Counter(b.worker for b in self.batches.values() if b.site == batch.site)
        loads = Counter(b.worker for b in self.batches.values())
        batch.worker = min(self.workers, key=lambda worker: (rivals[worker], loads[worker]))
        batch.worker.submit(number, list(batch.jobs.values()))

    def collect(self, timeout: float) -> Iterator[tuple[Batch, Progress]]:
        """Yield what has come in, waiting up to `timeout` for the first."""
        with contextlib.suppress(queue.Empty):
            message = self.inbox.get(timeout=timeout)
            while True:
                if isinstance(message, BaseException):
                    raise message
                for progress in self.lose(message) if isinstance(message, Helper) else [message]:
                    yield self.account_for(progress), progress
                message = self.inbox.get_nowait()

    def account_for(self, progress: Progress) -> Batch:
        batch = self.batches[progress.batch]
        self.answered += len(progress.answers)
        if progress.finished:
            del self.batches[progress.batch]
        return batch

    def lose(self, helper: Helper) -> list[Progress]:
        """Take back the jobs of a helper that has died."""
        self.workers = [worker for worker in self.workers if worker is not helper] or [self.threads]
        lost = {number: batch for number, batch in self.batches.items() if batch.worker is helper}
        return [Progress(n, [(key, None) for key in b.jobs], True) for n, b in lost.items()]

    def unblock_overdue(self) -> None:
        cutoff = time.monotonic() - OVERDUE
        for number, batch in self.batches.items():
            if batch.started < cutoff:
                for worker in {self.threads, *self.workers}:
                    worker.unblock(number, batch.site)

    def close(self) -> None:
        workers: list[Worker] = [self.threads, *self.helpers]
        for worker in workers:
            worker.close(patient=not self.owns_process)


# == Politeness ====================================================================================

GIVEN_UP = "its host was given up"
FIRST_BACKOFF = 0.5
LONGEST_PAUSE = 60.0
BATCH_SECONDS = 0.04  # A fast host's jobs go out in batches that take about this long.
LARGEST_BATCH = 64
# How many URLs may time out in a row before a host is down, by whether it has ever answered.
SILENCES = {False: 16, True: 64}
REFUSAL_PATIENCE = 12.0  # For a host that refuses several URLs and serves none.
SHORTEST_GAP, LONGEST_GAP = 0.02, 4.0
SLOWER, FASTER = 1.6, 0.85  # What a refusal and an answer do to the gap.
VAIN_RETRIES, SLOW_ENOUGH = 6, 0.25  # So many failing at such a gap show that waiting is no cure.
EXTRA_TRIES = 10  # For a host that has proved to be a rate limiter.


class Attempt(NamedTuple):
    """How often a job has failed, and how the last time."""

    tries: int = 0
    response: Response = Response()


class Health:
    """What a host's answers say about it: whether it is there, and how fast it may be asked.

    A 429 or a run of 503s may be about us or about those URLs. A refused URL that is served later
    speaks for the first. Retries that all fail at a slow pace, while other URLs are served, speak
    for the second.
    """

    def __init__(self, retries: int) -> None:
        self.retries = retries
        self.has_answered = False
        self.silent: set[str] = set()  # What has timed out since the last answer,
        self.refused: set[str] = set()  # what has been refused,
        self.refusals: list[float] = []  # and when.
        self.gap = 0.0  # The pause between requests that this has taught us.
        self.is_limiter: bool | None = None  # None until there is evidence.
        self.vain_retries = 0  # Since one last succeeded.

    @property
    def silences_left(self) -> int:
        return SILENCES[self.has_answered] - len(self.silent)

    @property
    def hopeless(self) -> str | None:
        if self.silences_left <= 0:
            return "host-down"
        refusals = self.refusals
        often = len(self.refused) > 1 and len(refusals) > self.retries
        return "rate-limit" if often and refusals[-1] - refusals[0] > REFUSAL_PATIENCE else None

    def note_answer(self, after_refusal: bool) -> None:
        if after_refusal:
            self.is_limiter, self.vain_retries = True, 0
        elif self.vain_retries >= VAIN_RETRIES and self.gap > SLOW_ENOUGH:
            self.stop_waiting()
        self.gap = self.gap * FASTER if self.gap > SHORTEST_GAP / 4 else 0.0
        self.has_answered, self.silent, self.refused, self.refusals = True, set(), set(), []

    def note_refusal(self, key: str, response: Response, started: float, tries: int) -> None:
        self.silent.clear()
        self.refused.add(key)
        if tries > 1:
            self.vain_retries += 1
        suspect = response.status == 429 or len(self.refused) > 1
        slows = suspect if self.is_limiter is None else self.is_limiter
        is_news = not self.refusals or started >= self.refusals[-1]  # Else they were out together.
        if is_news and (slows or response.retry_after):
            self.refusals.append(time.monotonic())
        if is_news and slows and tries != 2:  # The first retry comes too soon to tell anything.
            self.gap = min(max(SLOWER * self.gap, SHORTEST_GAP), LONGEST_GAP)
        if self.hopeless and response.status == 503 and not response.retry_after:
            self.stop_waiting()  # It never asked us to wait: these URLs are simply failing.

    def stop_waiting(self) -> None:
        self.is_limiter, self.gap, self.refusals = False, 0.0, []


class Host:
    """The queue of one site."""

    def __init__(self, site: str, options: Options) -> None:
        self.site, self.options, self.health = site, options, Health(options.retries)
        self.limit = options.per_host if site else min(options.threads, 2 * usable_cores())
        self.delay = options.delay if site else (0.0, 0.0)
        self.jobs: deque[Job] = deque()
        self.parked: list[Job] = []  # Refused twice or more, and left until all else is done.
        self.lanes = self.resting = 0  # Batches that are out, and jobs that wait for a retry.
        self.batch_size = 1
        self.due = self.alarm = 0.0  # No request starts before `due`.
        self.abandoned = self.on_probation = False

    @property
    def has_room(self) -> bool:
        wary = max(1, self.health.silences_left) if self.health.silent else self.limit
        return self.lanes < min(self.limit, wary)

    @property
    def given_up(self) -> str | None:
        return None if self.on_probation else self.health.hopeless

    def add(self, job: Job) -> None:
        """A link that turns up after the host was given up earns it one more request."""
        self.jobs.append(job)
        if self.abandoned:
            self.abandoned, self.on_probation = False, True

    def pause(self, seconds: float) -> None:
        self.due = max(self.due, time.monotonic() + seconds)

    def take_batch(self) -> Batch:
        health, self.on_probation = self.health, False
        pause = max(health.gap, self.delay[1] and random.SystemRandom().uniform(*self.delay))
        self.pause(pause)
        self.lanes += 1
        if health.silent or len(health.refusals) > 1:
            # Neighbouring links fail together. Golden-ratio steps sample the whole queue evenly.
            self.jobs.rotate(int(len(self.jobs) * 0.382))
        count = min(self.batch_size, 1 + len(self.jobs) // (self.limit + 1))
        count = 1 if pause or health.silent else count
        return Batch(self.site, [self.jobs.popleft() for _ in range(count)])

    def observe(self, job: Job, response: Response, started: float, before: Attempt) -> None:
        if response.error == "timeout" and job.method == "GET":
            self.health.silent.add(job.key)
        elif response.refuses and not self.options.accepts(response.status or 0):
            self.health.note_refusal(job.key, response, started, before.tries + 1)
            asked = response.retry_after if response.retry_after <= LONGEST_PAUSE else 0
            self.pause(max(asked, self.health.gap))
        elif response.status:
            self.health.note_answer(before.response.refuses)

    def tries_for(self, response: Response) -> int:
        accepted = self.options.accepts(response.status or 0)
        if not response.retryable or accepted or response.retry_after > LONGEST_PAUSE:
            return 1
        patient = self.options.retries and response.refuses and self.health.is_limiter
        return 1 + self.options.retries + (EXTRA_TRIES if patient else 0)


class Scheduler:
    """Decides which jobs go out when. A retry is a job with a later due time; nobody sleeps."""

    def __init__(self, access: Access) -> None:
        self.access, self.free_lanes = access, access.options.threads
        self.hosts: dict[str, Host] = {}
        # Hosts take turns. One that has yet to answer gets a second lane only if no other wants it.
        self.first_turns: OrderedDict[Host, None] = OrderedDict()
        self.spare_turns: OrderedDict[Host, None] = OrderedDict()
        self.timers: list[tuple[float, int, Host, Job | None]] = []
        self.order = itertools.count()
        self.attempts: dict[str, Attempt] = {}
        self.finished: deque[tuple[Job, Response]] = deque()

    def host(self, url: str) -> Host:
        site = site_of(url)
        if site not in self.hosts:
            self.hosts[site] = Host(site, self.access.options_for(origin_of(url)))
        return self.hosts[site]

    def add(self, job: Job) -> None:
        host = self.host(job.url)
        host.add(job)
        self.wake(host)

    def wake(self, host: Host) -> None:
        doubtful = host.lanes and not host.health.has_answered
        (self.spare_turns if doubtful else self.first_turns)[host] = None

    def set_timer(self, when: float, host: Host, job: Job | None = None) -> None:
        heapq.heappush(self.timers, (when, next(self.order), host, job))

    def slow_down(self, url: str, seconds: float) -> None:
        host, seconds = self.host(url), min(seconds, LONGEST_PAUSE)
        host.delay = max(host.delay[0], seconds), max(host.delay[1], seconds)
        host.pause(seconds)

    def seconds_to_next_timer(self) -> float:
        return max(0.0, self.timers[0][0] - time.monotonic()) if self.timers else LONGEST_PAUSE

    def due_batches(self) -> Iterator[Batch]:
        while self.timers and self.timers[0][0] <= time.monotonic():
            *_, host, job = heapq.heappop(self.timers)
            if job:
                host.resting -= 1
                host.jobs.appendleft(job)
            self.wake(host)
        while self.free_lanes and (turns := self.first_turns or self.spare_turns):
            host, _ = turns.popitem(last=False)
            if host.given_up:
                self.abandon(host)
            elif host.jobs and host.has_room and host.due <= time.monotonic():
                self.free_lanes -= 1
                yield host.take_batch()
                self.wake(host)
            elif host.jobs and host.has_room and host.due != host.alarm:
                host.alarm = host.due
                self.set_timer(host.due, host)

    def abandon(self, host: Host) -> None:
        if not host.lanes:  # Else an answer may still come.
            host.abandoned = True
            for job in drained(host.jobs):
                self.finish(host, job)
            self.unpark(host)

    def unpark(self, host: Host) -> None:
        if not (host.jobs or host.lanes or host.resting):
            for job in host.parked:
                self.retry_or_finish(host, job)
            host.parked.clear()

    def retry_or_finish(self, host: Host, job: Job) -> None:
        tries, response = self.attempts[job.key]
        if tries < host.tries_for(response) and not host.given_up:
            doublings = min(tries - 1, 4) if tries <= host.options.retries else 0
            self.set_timer(time.monotonic() + FIRST_BACKOFF * 2**doublings, host, job)
            host.resting += 1
        else:
            self.finish(host, job)

    def finish(self, host: Host, job: Job) -> None:
        """A URL that never got its try, or its retries after a 503, is not known to be dead."""
        tries, response = self.attempts.pop(job.key, Attempt())
        cut_short = response.status == 503 and tries <= host.options.retries and host.given_up
        if cut_short or not tries:
            response = Response(error=host.given_up, detail=GIVEN_UP, transient=True)
        self.finished.append((job, response))

    def take(self, batch: Batch, progress: Progress) -> None:
        host = self.hosts[batch.site]
        for key, response in progress.answers:
            if response:
                self.judge_try(host, batch.jobs.pop(key), response, batch.started)
            else:
                host.jobs.appendleft(batch.jobs.pop(key))
        if progress.finished:
            host.lanes -= 1
            self.free_lanes += 1
            fitting = batch.size * BATCH_SECONDS / (time.monotonic() - batch.started + 1e-4)
            host.batch_size = max(1, min(int(fitting), 4 * batch.size, LARGEST_BATCH))
        self.unpark(host)
        self.wake(host)

    def judge_try(self, host: Host, job: Job, response: Response, started: float) -> None:
        before = self.attempts.get(job.key, Attempt())
        host.observe(job, response, started, before)
        if job.method == "HEAD" and response.status not in (*range(200, 300), 304):
            host.jobs.appendleft(job._replace(method="GET"))  # Only a GET may declare a link dead.
            return
        self.attempts[job.key] = Attempt(before.tries + 1, response)
        if before.tries and response.refuses:
            host.parked.append(job)
        else:
            self.retry_or_finish(host, job)


# == Store =========================================================================================

APPLICATION_ID = 0x4C6E6B43
STORE_VERSION = 1
SCHEMA = f"""
    BEGIN;
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {STORE_VERSION};
    CREATE TABLE salt (value BLOB);
    INSERT INTO salt VALUES (randomblob(16));
    CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, targets TEXT, started REAL,
                       total INTEGER, broken INTEGER, unverified INTEGER);  -- NULL until complete
    CREATE TABLE facts (key TEXT PRIMARY KEY, asked TEXT, run INTEGER, checked REAL, response TEXT);
    CREATE TABLE pages (key TEXT PRIMARY KEY, links TEXT, places BLOB, markup BLOB, rest TEXT);
    CREATE TABLE problems (targets TEXT, url TEXT, link TEXT, verdict TEXT, since TEXT, seen REAL,
                           reach TEXT, pages TEXT, PRIMARY KEY (targets, url));
    COMMIT;
"""
RUNS_KEPT = 30
SECONDS_KEPT = 90 * 86400
STORED_FIELDS = "status", "location", "covers", "condition", "saved"
STORED_PAGE_FIELDS = "kind", "anchors", "sheets", "padded", "rules"
# The options that change what a request finds out.
SHAPING_OPTIONS = "types", "strict", "show_source", "max_page_size", "clean"
TRUST_OPTIONS = "insecure", "ca_file", "client_cert"


class Problem(NamedTuple):
    """A problem as an earlier run left it."""

    url: str
    link: str
    verdict: str
    since: str
    seen: float
    reach: str  # A digest of the options that decide which links a run meets.
    pages: str


class PastRun(NamedTuple):
    started: float
    total: int
    broken: int
    unverified: int


class Store:
    """Facts by URL. A resumed run replays them from the start URLs, so no frontier is kept."""

    def __init__(self, path: str, setup: Setup, targets: str) -> None:
        try:
            import json
            import sqlite3
        except ImportError:
            raise UsageError("--state and --mirror need a Python with the sqlite3 module") from None
        self.path, self.setup, self.targets = path, setup, targets
        self.json, self.sqlite_error = json, sqlite3.Error
        self.stale: dict[str, Response] = {}  # Waiting to hear whether they still hold.
        self.asked_as = functools.cache(self.describe_asking)
        self.slow_digest = functools.cache(self.stretch)
        if os.path.exists(path) and os.path.getsize(path) % 512:  # SQLite would take over 1 byte.
            raise self.not_ours()
        with self.failing():
            self.db = sqlite3.connect(os.path.abspath(path), timeout=0.5, isolation_level=None)
        try:
            self.claim()
            self.run, self.started = self.choose_run()
            self.prune()
            self.commit()
        except BaseException:
            self.db.close()
            raise

    def not_ours(self) -> UsageError:
        return UsageError(f"{self.path} is not a linkcheck state file")

    @contextlib.contextmanager
    def failing(self) -> Iterator[None]:
        try:
            yield
        except self.sqlite_error as error:
            if "locked" in str(error):
                raise UsageError(f"{self.path} is in use by another run") from None
            if "not a database" in str(error):
                raise self.not_ours() from None
            raise UsageError(f"cannot use the state file {self.path}: {error}") from None

    def query(self, statement: str, *values: object) -> list[Any]:
        with self.failing():
            return self.db.execute(statement, values).fetchall()

    def claim(self) -> None:
        """Lock the file for the whole run, and make sure that it is ours."""
        self.query("PRAGMA page_size = 16384")  # For a new file, whose rows are large.
        self.query("PRAGMA locking_mode = EXCLUSIVE")
        self.query("BEGIN EXCLUSIVE")
        [(owner,)] = self.query("PRAGMA application_id")
        [(version,)] = self.query("PRAGMA user_version")
        if not (owner or version or self.query("SELECT 1 FROM sqlite_master")):
            with self.failing():
                self.db.executescript(SCHEMA + "BEGIN;")
        elif owner != APPLICATION_ID:
            raise self.not_ours()
        elif version > STORE_VERSION:
            raise UsageError(f"{self.path} comes from a newer linkcheck (format {version})")
        [(self.salt,)] = self.query("SELECT value FROM salt")

    def choose_run(self) -> tuple[int, float]:
        """Return the number of the run to go on with, or of a new one, and when it began."""
        last = "SELECT id, started, total FROM runs WHERE targets = ? ORDER BY id DESC LIMIT 1"
        unfinished = any(total is None for *_, total in self.query(last, self.targets))
        if not (unfinished and self.setup.options.resume):
            insert = "INSERT INTO runs (targets, started) VALUES (?, ?)"
            self.query(insert, self.targets, time.time())
        [(run, started, _)] = self.query(last, self.targets)
        return run, started

    def commit(self) -> None:
        self.query("COMMIT")
        self.query("BEGIN")
        self.committed = time.monotonic()

    def commit_now_and_then(self) -> None:
        if time.monotonic() - self.committed > 0.5:
            self.commit()

    def close(self) -> None:
        self.db.close()

    def describe_asking(self, origin: str, cookie: str) -> str:
        """Digest all that could change an origin's answers. Secrets cannot be read back from it."""
        options = self.setup.access.options_for(origin)
        headers = self.setup.access.headers_for(origin)
        del headers["Host"]
        settings = [getattr(options, name) for name in (*SHAPING_OPTIONS, *TRUST_OPTIONS)]
        if options.mirror and options.state:  # One state may serve several mirrors.
            settings.append(os.path.abspath(options.mirror))
        secret = bool(cookie or options.header or "Authorization" in headers)
        return self.slow_digest(repr((settings, headers, cookie)), secret)

    def stretch(self, text: str, secret: bool) -> str:
        rounds = 100_000 if secret else 1
        return hashlib.pbkdf2_hmac("sha256", as_typed(text), self.salt, rounds).hex()[:16]

    def recall(self, job: Job, may_be_cached: bool) -> Response | Job:
        """Return the stored answer if it can stand, or else the job that will get a new one."""
        if not is_storable(job):
            return job
        asked, mirror = self.asked_as(origin_of(job.url), job.cookie), self.setup.mirror
        select = "SELECT run, checked, response FROM facts WHERE key = ? AND asked = ?"
        for run, checked, fields in self.query(select, job.key, asked):
            response = Response(**self.json.loads(fields))
            status = response.status or 0
            if response.covers < job.read:
                break
            if job.save and mirror and status < 300 and not mirror.holds(job.url, response.saved):
                break
            young = 0 <= time.time() - checked < self.setup.options.cache_max_age
            current = run == self.run and checked >= self.started
            if current or (may_be_cached and young and status < 400):
                self.query("UPDATE facts SET run = ? WHERE key = ?", self.run, job.key)
                return response._replace(page=self.load_page(job.key), cached=not current)
            if response.condition:
                self.stale[job.key] = response
                return job._replace(condition=response.condition)
        return job

    def remember(self, job: Job, response: Response) -> Response:
        """Store an answer and return it, or what it confirms if it says "not modified"."""
        stale = self.stale.pop(job.key, None)
        if stale and response.status == 304:
            confirm = "UPDATE facts SET run = ?, checked = ? WHERE key = ?"
            self.query(confirm, self.run, time.time(), job.key)
            return stale._replace(page=self.load_page(job.key))
        if not is_storable(job):
            return response
        self.query("DELETE FROM pages WHERE key = ?", job.key)
        if response.error or response.retryable or response.cookies:
            self.query("DELETE FROM facts WHERE key = ?", job.key)
            return response
        fields = self.json.dumps({name: getattr(response, name) for name in STORED_FIELDS})
        row = job.key, self.asked_as(origin_of(job.url), job.cookie), self.run, time.time(), fields
        self.query("REPLACE INTO facts VALUES (?, ?, ?, ?, ?)", *row)
        if page := response.page:
            rest = self.json.dumps({n: getattr(page, n) for n in STORED_PAGE_FIELDS}, default=list)
            packed = page.packed_links, page.packed_places, page.packed_markup
            self.query("INSERT INTO pages VALUES (?, ?, ?, ?, ?)", job.key, *packed, rest)
        return response

    def load_page(self, key: str) -> Page | None:
        select = "SELECT links, places, markup, rest FROM pages WHERE key = ?"
        for links, places, markup, rest in self.query(select, key):
            fields = self.json.loads(rest)
            kind, anchors = fields.pop("kind"), frozenset(fields.pop("anchors"))
            return Page(kind, links, places, markup, anchors, **fields)
        return None

    def past_problems(self) -> list[Problem]:
        select = f"SELECT {', '.join(Problem._fields)} FROM problems WHERE targets = ?"
        return [Problem(*row) for row in self.query(select, self.targets)]

    def past_runs(self) -> list[PastRun]:
        select = "SELECT started, total, broken, unverified FROM runs WHERE targets = ? ORDER BY id"
        return [PastRun(*row) for row in self.query(select, self.targets) if row[1] is not None]

    def finish(self, run: PastRun, problems: Iterable[Problem]) -> None:
        update = "UPDATE runs SET total = ?, broken = ?, unverified = ? WHERE id = ?"
        self.query(update, run.total, run.broken, run.unverified, self.run)
        self.query("DELETE FROM problems WHERE targets = ?", self.targets)
        insert = "REPLACE INTO problems VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        for problem in problems:
            if problem.seen > time.time() - SECONDS_KEPT:
                self.query(insert, self.targets, *problem)
        self.commit()

    def prune(self) -> None:
        """Drop the old runs, and all that only they have used."""
        ours = "SELECT id FROM runs WHERE targets = ? ORDER BY id DESC LIMIT -1 OFFSET ?"
        self.query(f"DELETE FROM runs WHERE id IN ({ours})", self.targets, RUNS_KEPT)
        abandoned = "SELECT targets FROM runs GROUP BY targets HAVING max(started) < ?"
        for table in "problems", "runs":
            delete = f"DELETE FROM {table} WHERE targets != ? AND targets IN ({abandoned})"
            self.query(delete, self.targets, time.time() - SECONDS_KEPT)
        unused = "FROM facts WHERE run NOT IN (SELECT id FROM runs)"
        self.query(f"DELETE FROM pages WHERE key IN (SELECT key {unused})")
        self.query(f"DELETE {unused}")


def is_storable(job: Job) -> bool:
    """Files are read anew, and a key with a line break holds the cookies of a redirect chain."""
    return not is_file(job.url) and "\n" not in job.key


# == Scope =========================================================================================

FAR = sys.maxsize  # Deeper than any page.


class Prefix:
    """`host/path`, `/path` or a path on disk, matched by whole hosts and segments."""

    def __init__(self, typed: str, option: str) -> None:
        self.file = file_link(typed).removesuffix("/")
        host, _, path = re.sub(r"(?i)^https?://", "", typed).partition("/")
        self.path = comparable(path_of(resolve(f"http://host/{path}"))).removesuffix("/")
        on_disk = host.startswith(".") or os.path.exists(typed)
        self.host = host if not host or on_disk else parse_host_name(host, option)

    def covers(self, url: str) -> bool:
        if is_file(url):
            return starts_with_segments(url, self.file)
        on_host = self.host in ("", *host_names(url))
        return on_host and starts_with_segments(comparable(path_of(url)), self.path)


def starts_with_segments(path: str, prefix: str) -> bool:
    boundary = path[len(prefix) : len(prefix) + 1]
    return path.startswith(prefix) and (boundary in "/?" or "?" in prefix)


class Scope:
    """The user's policies, as questions about one URL."""

    def __init__(self, setup: Setup) -> None:
        self.options, self.tree, self.shown = setup.options, setup.tree, setup.tree.shown
        self.access = setup.access
        self.sites = {site_of(origin) for origin in setup.access.start_origins}
        self.ignored = [Prefix(typed, "--ignore") for typed in self.options.ignore]
        self.within = Prefix(self.options.within, "--within") if self.options.within else None
        self.filters = bool(self.ignored or self.options.exclude)
        self.deepest = FAR if self.options.depth is None else self.options.depth
        self.is_internal = functools.lru_cache(maxsize=1024)(self.has_site_of)

    def add_site(self, url: str) -> None:
        self.sites.add(site_of(url))
        self.is_internal.cache_clear()

    def has_site_of(self, url: str) -> bool:
        on_disk = is_local(url)
        return on_disk or site_of(url) in self.sites or self.access.has_accepted_host(url)

    def policy(self, url: str) -> str:
        return self.options.internal if self.is_internal(url) else self.options.external

    def is_excluded(self, link: str) -> bool:
        if not self.filters:  # This is asked of every URL, and most runs have none.
            return False
        ignored = any(self.is_under(prefix, link) for prefix in self.ignored)
        return ignored or self.matches(self.options.exclude, link)

    def is_under(self, prefix: Prefix, link: str) -> bool:
        """A file goes by its path, and by the address that it will be published at."""
        path = self.tree.path_on_site(link) if is_file(link) else None
        published = path is not None and (self.tree.site_url or "http://-/") + path
        return prefix.covers(link) or bool(published and prefix.covers(published))

    def matches(self, patterns: Sequence[re.Pattern[str]], link: str) -> bool:
        return any(pattern.search(self.shown(link)) for pattern in patterns)

    def skip_reason(self, url: str, sought: bool = False) -> str | None:
        """--include narrows links, but not the robots.txt and sitemaps that we seek ourselves."""
        include = () if sought else self.options.include
        if not url.startswith(("http://", "https://", "/", Mark.MALFORMED, Mark.UNROOTED)):
            return "scheme"
        if self.is_excluded(url) or (include and not self.matches(include, url)):
            return "excluded"
        if url.startswith(Mark.UNROOTED) or (
            url[0] != Mark.MALFORMED and self.policy(url) == "ignore"
        ):
            return "ignored"
        return "action" if self.is_action(url) else None

    def is_action(self, url: str) -> bool:
        if not (is_web(url) and self.access.sends_credentials(url)):
            return False
        starts = self.access.start_pages
        return looks_like_action(url, starts) and not self.matches(self.options.safe, url)

    def is_within(self, url: str) -> bool:
        return not self.within or self.is_under(self.within, url)

    def follows(self, url: str, depth: int) -> bool:
        return depth <= self.deepest and self.policy(url) == "follow" and self.is_within(url)

    def checks_anchors(self, url: str) -> bool:
        anchors = self.options.anchors
        in_scope = anchors == "all" or (anchors == "internal" and self.is_internal(url))
        return in_scope and self.policy(url) != "ignore"

    def obeys_robots(self, url: str, listed: bool = False) -> bool:
        """On an external host it counts whenever pages are read, as a sitemap's are."""
        if not is_web(url):
            return False
        if self.is_internal(url):
            return self.options.robots
        return listed or self.options.external == "follow"


def is_trap(url: str) -> bool:
    """A relative link that nests in itself makes paths without end."""
    if url.count("/") < 5:
        return False
    segments = [segment for segment in path_of(url).partition("?")[0].split("/") if segment]
    return len(segments) - len(set(segments)) > 3 and max(Counter(segments).values()) > 4


# == Verdicts ======================================================================================

UNVERIFIED_ERRORS = "encoding", "offline", "too-large", "host-down", "rate-limit"


class Chain(NamedTuple):
    """Where a link leads."""

    end: str
    response: Response  # At the end.
    redirects: Sequence[Redirect] = ()
    cached: Sequence[str] = ()  # The keys of the hops that only an earlier run has asked.
    skipped: str | None = None  # Why the end was not requested.
    keeps_fragment: bool = True  # A Location with a fragment of its own replaces the link's.


class Result:
    """The verdict on one link, with the fields of the JSON report."""

    __slots__ = (
        "_locate", "_sources", "depth", "detail", "fails", "hint", "internal", "link", "new",
        "reason", "redirects", "since", "start", "status", "url", "verdict",
    )  # fmt: skip

    def __init__(self, link: str, url: str, verdict: str, reason: str | None, chain: Chain) -> None:
        self.link, self.url, self.verdict, self.reason = link, url, verdict, reason
        self.status, self.detail = chain.response.status, chain.response.detail or None
        self.redirects = chain.redirects
        self.internal = self.start = self.fails = False
        self.depth = 0
        self.hint: str | None = None
        self.new: bool | None = None
        self.since: str | None = None
        self._sources: list[Source] | None = None
        self._locate: Callable[[], None] | None = None

    def __repr__(self) -> str:
        return f"<Result {self.verdict} {self.label} {self.url}>"

    @property
    def sources(self) -> list[Source]:
        """Every occurrence. Those of sound links are unpacked when one is first asked for."""
        if self._sources is None and self._locate:
            self._locate()
        return self._sources or []

    @sources.setter
    def sources(self, sources: list[Source]) -> None:
        self._sources = sources

    @property
    def is_problem(self) -> bool:
        return self.verdict in ("broken", "unverified")

    @property
    def needs_attention(self) -> bool:
        """A permanent redirect is no problem, but can fail a run."""
        return self.fails or self.is_problem

    @property
    def has_moved(self) -> bool:
        first = self.redirects[0].status if self.redirects else self.status
        return self.verdict == "ok" and first in (301, 308)

    @property
    def label(self) -> str:
        """The status, or the reason where a status is missing or beside the point."""
        telling = self.reason in (None, "status", "refused", "rate-limit")
        return str(self.status if self.status and telling else self.reason)


def ends_at_sign_in(link: str, chain: Chain) -> bool:
    """A chain that passes a sign-in address and comes back to where it was has signed in."""
    if not chain.redirects:
        return False
    paths = [segments_of(url) for url in (link, *(hop.url for hop in chain.redirects))]
    if paths[0] and says_sign_in(paths[0][-1]):
        return False
    for n, path in enumerate(paths):
        if any(map(says_sign_in, set(path).difference(paths[0]))):
            return paths[-1] not in paths[:n] or bool(chain.response.error)
    return False


def judge(link: str, chain: Chain, scope: Scope) -> tuple[str, str | None]:
    """Return the verdict and its reason."""
    status, error = chain.response.status or 0, chain.response.error
    if ends_at_sign_in(link, chain) and error in (None, "redirect-loop") and status < 404:
        return "unverified", "login"
    if chain.skipped:
        return "skipped", chain.skipped
    if error:
        return "unverified" if error in UNVERIFIED_ERRORS else "broken", error
    if status < 400 or scope.access.options_for(origin_of(chain.end)).accepts(status):
        return "ok", None
    if status == 429:
        return "unverified", "rate-limit"
    if status in (401, 403, 999) and not scope.is_internal(chain.end):
        return "unverified", "refused"
    return "broken", "status"


def needs_target(fragment: str) -> bool:
    name = fragment.partition(":~:")[0]
    return name[:1] not in "/!" and name.lower() != "top"


def lacks_anchor(page: Page, fragment: str) -> bool:
    if page.kind not in ("html", "markdown") or not needs_target(fragment):
        return False
    name = fragment.partition(":~:")[0]
    spellings = {name, unquote(name)}
    if page.kind == "markdown":  # GitHub ignores case here, and adds anchors of its own.
        spellings |= {s.lower() for s in spellings} | {unquote(name).removeprefix("user-content-")}
        if re.fullmatch(r"readme|L\d+(C\d+)?(-L\d+(C\d+)?)?", name):
            return False
    return page.anchors.isdisjoint(spellings)


def fails(result: Result, level: str) -> bool:
    if result.verdict == "broken":
        threshold = "broken" if result.status else "network"
    elif result.verdict == "unverified" or result.has_moved:
        threshold = "unverified" if result.is_problem else "redirect"
    else:
        return False
    return FAIL_LEVELS.index(level) >= FAIL_LEVELS.index(threshold)


# == Crawl =========================================================================================

# Why a URL is visited. Roles only add up and depths only shrink, so order cannot change the end.
START = 1
LISTED = 2  # By a sitemap.
SITEMAP = 4
SHEET = 8
ANCHORED = 16  # A link to it has a fragment.
VOUCHED = 32  # An internal page links to it, so it is checked whatever its host's robots.txt says.
ROBOTS = 64
GUESS = 128  # A sitemap's usual address, which nothing has linked to.

TICK = 0.1
UNASKED, BAD_URL = Response(), Response(error="bad-url")


class Watcher:
    """Is told how a crawl goes, and can stop it."""

    interrupted = False

    def found(self, result: Result) -> None:
        pass

    def tick(self, done: int, queued: int) -> None:
        pass


class Visit:
    """A URL that is linked to, and what the crawl has made of it so far."""

    __slots__ = "chain", "depth", "fragments", "page", "result", "roles", "under_way", "url"

    def __init__(self, url: str, depth: int = FAR, roles: int = 0) -> None:
        self.url, self.depth, self.roles = url, depth, roles
        self.under_way = False  # It is going to be looked at again in any case.
        self.fragments: list[str] = []  # Waiting for `page`, which defines their anchors.
        self.page: Page | None = None
        self.chain: Chain | None = None
        self.result: Result | None = None


class Requests:
    """The answers so far, and which visits wait for which."""

    def __init__(self, setup: Setup, store: Store | None) -> None:
        self.options, self.store, self.scheduler = setup.options, store, Scheduler(setup.access)
        self.responses: dict[str, Response] = {}
        self.waiting: dict[str, list[Visit]] = {}
        self.pending: set[str] = set()
        self.doubted: set[str] = set()
        self.room, self.overflowed = self.options.max_urls, False

    def answer(self, job: Job, visit: Visit, external: bool) -> Response | None:
        """Return the answer to a job if it is known. Otherwise the visit is woken when it is."""
        known = self.responses.get(job.key)
        if known and known.covers >= job.read:
            return known
        if job.key not in self.pending:
            if not known and self.room <= 0:
                self.overflowed = True
                return None
            may_be_cached = external and job.key not in self.doubted
            recalled = self.store.recall(job, may_be_cached) if self.store else job
            # What a resumed run replays is free, so that the same limit lets it go further.
            if not known and (isinstance(recalled, Job) or not self.options.resume):
                self.room -= 1
            if isinstance(recalled, Response):
                self.responses[job.key] = recalled
                return recalled
            self.pending.add(job.key)
            self.scheduler.add(recalled)
        self.waiting.setdefault(job.key, []).append(visit)
        return None

    def doubt(self, keys: Iterable[str]) -> None:
        """Have these cached answers asked for anew."""
        for key in set(keys) - self.doubted:
            self.doubted.add(key)
            del self.responses[key]

    def arrivals(self) -> Iterator[Visit]:
        """File the new answers, and yield the visits that waited for them."""
        for job, answer in drained(self.scheduler.finished):
            response = self.store.remember(job, answer) if self.store else answer
            self.pending.remove(job.key)
            self.responses[job.key] = response
            # Reading this body later may fail, and then those who did not need it must hear too.
            yield from self.waiting.pop(job.key) if response.is_final else self.waiting[job.key]


class Navigator:
    """Follows a link's redirects through the known answers, and asks for the first unknown."""

    def __init__(self, setup: Setup, scope: Scope, requests: Requests) -> None:
        self.options, self.cookies, self.mirror = setup.options, setup.access.cookies, setup.mirror
        self.scope, self.requests = scope, requests
        self.robots: dict[str, Robots] = {}
        self.awaiting_robots: dict[str, list[Visit]] = {}
        self.errands: list[Visit] = []
        self.barred: str | None = None

    def walk(self, visit: Visit) -> Chain | None:
        """Return None for a visit that has to wait."""
        url, keeps_fragment = visit.url, True
        redirects: list[Redirect] = []
        keys: list[str] = []
        cookies: list[Cookie] = []
        cached: tuple[str, ...] = ()
        while True:
            skipped = self.skip_reason(visit, url)
            allowed = bool(skipped) or self.robots_allow(visit, url)
            if allowed is None:
                return None
            if not allowed and (self.scope.is_internal(url) or not visit.roles & VOUCHED):
                skipped = "robots"
            if skipped or url.startswith(Mark.MALFORMED):
                return Chain(url, UNASKED if skipped else BAD_URL, redirects or (), cached, skipped)
            job = self.job_for(visit, url, cookies, allowed)
            if job.key in keys or len(redirects) > self.options.max_redirects:
                detail = "" if job.key in keys else "more hops than --max-redirects"
                return Chain(url, Response(error="redirect-loop", detail=detail), redirects, cached)
            external = not (visit.roles & START or self.scope.is_internal(url))
            if not (answer := self.requests.answer(job, visit, external)):
                return None
            keys.append(job.key)
            cached += (job.key,) if answer.cached else ()
            redirected = answer.status in REDIRECTS
            if not answer.location or (redirected and self.ends_redirects(visit)):
                answer = answer if allowed else answer._replace(page=None, covers=READ_ROBOTS)
                return Chain(url, answer, redirects or (), cached, None, keeps_fragment)
            cookies += cookies_set(answer.cookies, url)
            url, mark, _ = answer.location.partition("#")
            keeps_fragment &= not mark
            if redirected and answer.status:
                redirects.append(Redirect(answer.status, url.removeprefix(Mark.MALFORMED)))

    def ends_redirects(self, visit: Visit) -> bool:
        return self.options.no_redirects and not visit.roles & ROBOTS

    def skip_reason(self, visit: Visit, url: str) -> str | None:
        if visit.roles & (START | ROBOTS) and url == visit.url:
            return None
        if visit.roles & START and url.startswith((*WEB, "/")):  # The site may have moved house.
            if self.scope.is_excluded(url):
                return "excluded"
            return "action" if self.scope.is_action(url) else None
        return self.scope.skip_reason(url, sought=bool(visit.roles & (ROBOTS | SITEMAP)))

    def robots_allow(self, visit: Visit, url: str) -> bool | None:
        if visit.roles & ROBOTS or not self.scope.obeys_robots(url, bool(visit.roles & LISTED)):
            return True
        if robots := self.robots.get(origin_of(url)):
            return bool(visit.roles & START) or robots.allows(url)  # A start only keeps the pace.
        self.seek_robots(origin_of(url)).append(visit)
        return None

    def seek_robots(self, origin: str) -> list[Visit]:
        if origin not in self.awaiting_robots:
            self.errands.append(Visit(origin + "/robots.txt", 0, ROBOTS))
        return self.awaiting_robots.setdefault(origin, [])

    def learn_robots(self, url: str, response: Response) -> list[Visit]:
        """Take in a robots.txt, and return the visits that waited for it."""
        # A server in trouble forbids everything. One that cannot be reached has dead links.
        troubled = (response.status or 0) >= 500 or response.status == 429
        text = "User-agent: *\nDisallow: /" if troubled else ""
        if troubled and self.scope.obeys_robots(url) and self.scope.is_internal(url):
            self.barred = f"{url} gave {response.status}, which forbids the whole site"
        agent = dict(self.options.header).get("User-Agent", self.options.user_agent)
        robots = Robots(response.page.rules if response.page else text, agent)
        self.robots[origin_of(url)] = robots
        if self.scope.obeys_robots(url, listed=True):
            self.requests.scheduler.slow_down(url, robots.delay)
        return self.awaiting_robots.pop(origin_of(url))

    def job_for(self, visit: Visit, url: str, cookies: list[Cookie], may_read: bool) -> Job:
        roles, scope = visit.roles, self.scope
        read = self.read_level(visit, url) if may_read else READ_NOTHING
        key = f"robots {url}" if roles & ROBOTS else url
        cookie = self.cookies.header_for(url, cookies)
        if cookies and cookie != self.cookies.header_for(url):
            key += "\n" + cookie  # With a new cookie, the same URL is a new question and no loop.
        save = bool(self.mirror) and is_web(url) and not roles & ROBOTS
        save = save and bool(roles & START or (scope.is_internal(url) and scope.is_within(url)))
        head = self.options.method == "head" and not (read or save) and is_web(url)
        return Job(key, url, read, "HEAD" if head else "GET", save, cookie)

    def read_level(self, visit: Visit, url: str) -> int:
        roles = visit.roles
        if roles & (ROBOTS | START | SITEMAP):
            return READ_ROBOTS if roles & ROBOTS else READ_SITEMAP
        followed = self.scope.follows(url, visit.depth)
        anchored = roles & ANCHORED and self.scope.checks_anchors(url)
        wanted = followed or anchored or roles & (SHEET | LISTED)
        return READ_PAGE if wanted and not is_trap(url) else READ_NOTHING


class Crawler:
    """Owns all the state of a run. Workers only answer jobs."""

    def __init__(
        self, setup: Setup, store: Store | None, watcher: Watcher, log: logging.Logger
    ) -> None:
        self.setup, self.options, self.shown = setup, setup.options, setup.tree.shown
        self.store, self.watcher, self.log = store, watcher, log
        self.scope, self.requests = Scope(setup), Requests(setup, store)
        self.navigator = Navigator(setup, self.scope, self.requests)
        self.visits: dict[str, Visit] = {}
        self.todo: deque[Visit] = deque()
        # The least depth of each link, fragment and all, on internal pages and on others.
        self.depths_at_home: dict[str, int] = {}
        self.depths_abroad: dict[str, int] = {}
        self.pages: dict[str, Page] = {}  # Those whose links were taken.
        self.page_depths: dict[str, int] = {}
        self.missing_anchors: dict[str, Result] = {}
        # Start URLs decide what is internal, so their pages wait until the last has settled.
        self.unsettled_starts: set[Visit] = set()
        self.held: list[Visit] = []
        # These wait until no shorter route can turn up, which would make them pages to read.
        self.too_deep: dict[Visit, None] = {}
        self.sitemap_origins: set[str] = set()
        self.missing_sitemaps: list[str] = []
        self.stopped: str | None = None

    def run(self, targets: Targets, crew: Crew) -> None:
        self.add_starts(targets)
        scheduler, began = self.requests.scheduler, time.monotonic()
        next_tick = began + TICK
        while True:
            self.advance_some()
            if not (self.todo or self.requests.pending):
                self.todo += self.too_deep
                self.too_deep.clear()
            crew.consider_hiring(len(self.requests.pending))
            for batch in scheduler.due_batches():
                crew.submit(batch)
            if not (self.todo or self.requests.pending) or self.must_stop(began):
                break
            busy = self.todo or scheduler.finished
            timeout = 0 if busy else min(TICK, scheduler.seconds_to_next_timer())
            for batch, progress in crew.collect(timeout):
                self.log_requests(batch, progress)
                scheduler.take(batch, progress)
            self.todo += self.requests.arrivals()
            if time.monotonic() > next_tick:
                next_tick = time.monotonic() + TICK
                self.tick(crew)
        if self.requests.overflowed and not self.stopped:
            self.stopped = f"stopped at {self.options.max_urls:,} URLs, the --max-urls"

    def log_requests(self, batch: Batch, progress: Progress) -> None:
        for key, response in progress.answers:
            if response and self.options.verbose > 1:
                job, outcome = batch.jobs[key], response.status or response.error
                self.log.debug("%s %s: %s", job.method, self.shown(job.url), outcome)

    def must_stop(self, began: float) -> bool:
        if self.watcher.interrupted:
            self.stopped = "interrupted"
        elif 0 < self.options.max_time < time.monotonic() - began:
            self.stopped = f"stopped after {self.options.max_time:g} seconds, the --max-time"
        return bool(self.stopped)

    def tick(self, crew: Crew) -> None:
        crew.unblock_overdue()
        if self.store:
            self.store.commit_now_and_then()
        self.watcher.tick(len(self.requests.responses), len(self.requests.pending))

    def add_starts(self, targets: Targets) -> None:
        for link in targets.links:
            self.add(link, 0, START)
        self.unsettled_starts = set(self.visits.values())
        tree = self.setup.tree
        for link in tree.start_files():
            chosen = self.scope.is_within(link) and not self.scope.is_excluded(link)
            self.add(link, 0, VOUCHED | START if chosen or link in tree.targets else VOUCHED)
        if not any(visit.roles & START for visit in self.visits.values()):
            raise UsageError("nothing to check: every file is excluded")
        if self.options.sitemap:
            self.todo += [
                Visit(top + "sitemap.xml", 0, SITEMAP | GUESS) for top in tree.directories
            ]

    def add(self, link: str, depth: int, roles: int) -> None:
        url, _, fragment = link.partition("#")
        visit = self.visits.get(url) or self.visits.setdefault(url, Visit(url))
        if visit.page:
            if fragment and fragment not in visit.page.anchors:
                self.check_anchor(visit, fragment)
        elif fragment and (visit.roles & ANCHORED or needs_target(fragment)):
            visit.fragments.append(fragment)
            roles |= ANCHORED
        if depth < visit.depth or roles & ~visit.roles:
            visit.depth, visit.roles = min(depth, visit.depth), visit.roles | roles
            if visit.depth > self.scope.deepest and not visit.roles & SHEET:
                self.too_deep[visit] = None
            elif not visit.under_way:
                visit.under_way = True
                self.todo.append(visit)

    def advance_some(self) -> None:
        """Advance only so many visits at a time that the workers stay fed and Ctrl-C is heard."""
        for visit in itertools.islice(drained(self.todo), 256):
            chain = self.navigator.walk(visit)
            self.todo += self.navigator.errands
            self.navigator.errands.clear()
            if chain and visit.roles & ROBOTS:
                self.take_robots(visit.url, chain)
            elif chain and visit.roles & GUESS:
                self.take_guess(visit.url, chain)
            elif chain:
                self.settle(visit, chain)

    def take_robots(self, url: str, chain: Chain) -> None:
        self.todo += self.navigator.learn_robots(url, chain.response)
        page, origin = chain.response.page, origin_of(url)
        if origin in self.sitemap_origins:
            if page and page.links:
                self.expand(chain.end, page, 0)
            else:
                self.todo.append(Visit(origin + "/sitemap.xml", 0, SITEMAP | GUESS))

    def take_guess(self, url: str, chain: Chain) -> None:
        response = chain.response
        troubled = response.error or (response.status or 0) >= 429
        if troubled or (response.page and response.page.kind in SITEMAP_KINDS):
            self.add(url, 0, SITEMAP | VOUCHED)
        else:
            self.missing_sitemaps.append(self.shown(url))

    def settle(self, visit: Visit, chain: Chain) -> None:
        """Judge a visit whose chain is known, and go on from its page."""
        if visit in self.unsettled_starts:
            self.adopt_site(visit, chain)
        visit.chain, visit.under_way = chain, False
        verdict, reason = self.verdict_of(visit, chain)
        if chain.cached and verdict in ("broken", "unverified"):
            self.ask_again(visit, chain)
            return
        if not visit.result or visit.result.reason != reason:
            visit.result = self.publish(visit, visit.url, verdict, reason)
        if self.unsettled_starts:
            self.hold(visit)
        elif verdict == "ok" and chain.response.page:
            self.use_page(visit, chain, chain.response.page)

    def adopt_site(self, visit: Visit, chain: Chain) -> None:
        """Make internal the site that a start URL has led to."""
        if (
            chain.skipped
            or chain.end.startswith(Mark.MALFORMED)
            or ends_at_sign_in(visit.url, chain)
        ):
            return
        self.scope.add_site(chain.end)
        if chain.response.page:  # Its links to itself must not lose the cookies that led to it.
            self.requests.responses.setdefault(chain.end, chain.response)

    def verdict_of(self, visit: Visit, chain: Chain) -> tuple[str, str | None]:
        verdict, reason = judge(visit.url, chain, self.scope)
        is_page = verdict == "ok" and chain.response.is_page and not visit.roles & START
        trapped = is_page and is_trap(chain.end) and self.expands(visit, chain)
        return ("unverified", "trap") if trapped else (verdict, reason)

    def ask_again(self, visit: Visit, chain: Chain) -> None:
        """No problem may rest on what only an earlier run was told."""
        self.requests.doubt(chain.cached)
        visit.page, visit.under_way = None, True
        self.todo.append(visit)

    def hold(self, visit: Visit) -> None:
        self.held.append(visit)
        self.unsettled_starts.discard(visit)
        if self.unsettled_starts:
            return
        self.todo += self.held
        if self.options.sitemap:
            ends = (v.chain.end for v in self.held if v.chain and v.chain.response.status)
            self.sitemap_origins = {origin_of(end) for end in ends if self.scope.is_internal(end)}
            for origin in self.sitemap_origins - {""}:
                self.navigator.seek_robots(origin)

    def publish(self, visit: Visit, link: str, verdict: str, reason: str | None) -> Result:
        assert visit.chain
        result = Result(link, self.shown(link), verdict, reason, visit.chain)
        result.start = bool(visit.roles & START) and link == visit.url
        result.internal = self.scope.is_internal(visit.url)
        result.fails = fails(result, self.options.fail_on)
        if result.is_problem:
            self.log.warning("%s %s", result.label, result.url)
        self.watcher.found(result)
        return result

    def use_page(self, visit: Visit, chain: Chain, page: Page) -> None:
        if not visit.page and chain.keeps_fragment and self.scope.checks_anchors(chain.end):
            visit.page, fragments, visit.fragments = page, visit.fragments, []
            for fragment in fragments:
                if fragment not in page.anchors:
                    self.check_anchor(visit, fragment)
        if visit.depth < self.page_depths.get(chain.end, FAR) and self.expands(visit, chain):
            self.expand(chain.end, page, visit.depth)

    def check_anchor(self, visit: Visit, fragment: str) -> None:
        link = f"{visit.url}#{fragment}"
        if link in self.missing_anchors or (visit.page and not lacks_anchor(visit.page, fragment)):
            return
        if visit.page and visit.chain and visit.chain.cached:
            self.ask_again(visit, visit.chain)
        if not visit.page:
            visit.fragments.append(fragment)
            visit.roles |= ANCHORED
        elif self.scope.is_excluded(link):
            self.missing_anchors[link] = self.publish(visit, link, "skipped", "excluded")
        else:
            self.missing_anchors[link] = self.publish(visit, link, "broken", "anchor")

    def expands(self, visit: Visit, chain: Chain) -> bool:
        """Say whether the links at the end of a chain are to be checked."""
        kind, roles = chain.response.page and chain.response.page.kind, visit.roles
        if kind in SITEMAP_KINDS or roles & START:
            return bool(roles & (START | SITEMAP))
        if roles & LISTED and self.scope.is_within(chain.end):
            return True
        return bool(roles & SHEET and kind == "css") or self.scope.follows(chain.end, visit.depth)

    def expand(self, url: str, page: Page, depth: int) -> None:
        if url not in self.pages and self.log.isEnabledFor(logging.INFO):
            self.log.info("read %s (depth %d)", self.shown(url), depth)
        self.pages[url], self.page_depths[url] = page, depth
        if page.kind in (*SITEMAP_KINDS, "robots"):
            for link in page.links:
                self.depths_at_home[link] = 0
                self.add(link, 0, VOUCHED | (LISTED if page.kind == "urlset" else SITEMAP))
            return
        internal, depth = self.scope.is_internal(url), depth + 1
        depths, roles = (self.depths_at_home, VOUCHED) if internal else (self.depths_abroad, 0)
        for link in page.links:
            if depth < depths.get(link, FAR):
                depths[link] = depth
                self.add(link, depth, roles)
        for link in page.sheets:
            self.add(link, depth, roles | SHEET)


# == Findings ======================================================================================


class Findings:
    """What a crawl found, read off its state once it has ended."""

    def __init__(self, crawler: Crawler) -> None:
        self.visits, self.pages = crawler.visits, crawler.pages
        self.depths = crawler.depths_at_home, crawler.depths_abroad
        self.options, self.scope, self.tree = crawler.options, crawler.scope, crawler.setup.tree
        self.stopped, self.barred = crawler.stopped, crawler.navigator.barred
        self.missing_sitemaps = crawler.missing_sitemaps
        self.notes: list[str] = []
        self.results: list[Result] = []
        self.locate_all = functools.partial(self.locate, self.results)
        for visit in self.visits.values():
            if visit.result and not self.has_twin(visit):
                self.admit(visit.result, visit.depth)
        self.unchecked = sum(not visit.result for visit in self.visits.values())
        for link, result in crawler.missing_anchors.items():
            self.admit(result, min((d[link] for d in self.depths if link in d), default=0))
        self.results.sort(key=lambda result: result.url)
        if self.options.strict:
            self.condemn_padded()
        self.locate([result for result in self.results if result.needs_attention])

    def has_twin(self, visit: Visit) -> bool:
        """A directory that both Markdown and HTML link to has one result: the stricter."""
        return visit.url[0] == "/" and visit.url.endswith(LISTING) and visit.url[:-1] in self.visits

    def admit(self, result: Result, depth: int) -> None:
        result.depth, result._locate = depth, self.locate_all
        self.results.append(result)

    def visit_of(self, link: str) -> Visit:
        return self.visits[link.partition("#")[0]]

    def condemn_padded(self) -> None:
        for page in self.pages.values():
            links = page.links if page.padded else []
            for result in (self.visit_of(links[n]).result for n in page.padded):
                if result and result.verdict in ("ok", "unverified"):
                    # The fault is the link's, even where it leads to a start page.
                    result.start = result.start and result.verdict != "ok"
                    result.verdict, result.reason = "broken", "whitespace"
                    result.fails = fails(result, self.options.fail_on)

    def locate(self, results: Iterable[Result]) -> None:
        """Give these results their sources, in one pass over the pages."""
        wanted = {result.link: result for result in results if result._sources is None}
        if not wanted:
            return
        found: dict[Result, list[Source]] = {result: [] for result in wanted.values()}
        owners = self.owners_among(wanted)
        for url, page in self.pages.items():
            for result, source in self.occurrences_on(url, page, owners):
                found[result].append(source)
        for result, sources in found.items():
            result.sources = sorted(sources)

    def owners_among(self, wanted: dict[str, Result]) -> dict[str, list[Result]]:
        """A URL's result has the occurrences with any fragment, and an anchor's only its own."""
        owners = {}
        for link in itertools.chain(*self.depths):
            url = link.partition("#")[0]
            if url in wanted or link in wanted:
                owners[link] = [wanted[key] for key in {link, url} if key in wanted]
        return owners

    def occurrences_on(
        self, url: str, page: Page, owners: dict[str, list[Result]]
    ) -> Iterator[tuple[Result, Source]]:
        links, padded = page.links, set(page.padded)
        hits = list(itertools.compress(range(len(links)), map(owners.get, links)))
        if not hits:
            return
        for n, source in zip(hits, sources_on(page, self.tree.shown_page(url), hits)):
            for result in owners[links[n]]:
                if n in padded or result.reason != "whitespace":
                    yield result, source

    def orphans(self) -> list[str]:
        """Return the pages that a sitemap lists and no other page links to."""
        if self.stopped:  # Their links may be on the pages that were not reached.
            return []
        ends = {url: visit.chain.end for url, visit in self.visits.items() if visit.chain}
        linked = {ends.get(url) for url, visit in self.visits.items() if visit.roles & START}
        for url, page in self.pages.items():
            if page.kind not in SITEMAP_KINDS:
                linked |= {ends.get(link.partition("#")[0]) for link in page.links} - {url}
        listed = (v.result for v in self.visits.values() if v.roles & LISTED and v.result)
        return sorted(r.url for r in listed if r.verdict == "ok" and ends[r.link] not in linked)

    def unfollowed(self) -> int:
        """Count the internal pages that are alive but whose links were not taken."""
        chains = (v.chain for v in self.visits.values() if v.result and v.result.verdict == "ok")
        pages = {c.end for c in chains if c and c.response.is_page}
        return sum(map(self.scope.is_internal, pages - self.pages.keys()))

    def unread_seeds(self) -> list[str]:
        """Return the start URLs and sitemaps that are alive but gave nothing to check."""
        seeds = (v for v in self.visits.values() if v.roles & (START | SITEMAP))
        alive = (v.chain for v in seeds if v.result and v.result.verdict == "ok")
        return sorted(self.tree.shown(c.end) for c in alive if c and c.end not in self.pages)

    @functools.cached_property
    def pages_read(self) -> set[str]:
        return set(map(self.tree.shown_page, self.pages))

    @functools.cached_property
    def has_blind_spots(self) -> bool:
        """Whether a page that was not read may only be hidden behind a failure."""
        return bool(self.missing_sitemaps) or any(map(hides_pages, self.results))


def hides_pages(result: Result) -> bool:
    if result.status in (404, 410) or not result.internal:
        return result.start
    sound = None, "anchor", "whitespace", "bad-url", "scheme", "excluded", "ignored", "baseline"
    return result.reason not in sound or (result.status or 0) >= 400


# == Baselines =====================================================================================

BASELINE_HEADER = "# Known link problems, as PAGE LINK. Delete a line to have it fail again."
Entry = tuple[str, str]


class Baseline:
    """A list of known problems. A comment belongs to the entry beside or below it."""

    def __init__(self, path: str, must_exist: bool = True) -> None:
        self.path = path
        self.entries: dict[Entry, tuple[list[str], str]] = {}  # The comments above and beside.
        self.header: list[str] = []
        self.comments: list[str] = []  # Those that no entry has followed yet.
        if must_exist or os.path.isfile(path):
            for number, line in enumerate(read_text(path, "baseline").split("\n"), 1):
                self.take_line(line.strip(), number)

    def take_line(self, line: str, number: int) -> None:
        if line.startswith("#") and line != BASELINE_HEADER:
            self.comments.append(line)
        elif not line or line == BASELINE_HEADER:
            if not self.entries:  # Comments that stand apart at the top are about the whole file.
                self.header, self.comments = self.header + self.comments, []
        elif entry := re.fullmatch(r"(\S*[/.]\S*)\s+([^\s#]\S*)(\s+#.*)?", line):
            above, beside = self.entries.get((entry[1], entry[2]), ([], ""))
            self.entries[entry[1], entry[2]] = above + self.comments, beside + (entry[3] or "")
            self.comments = []
        else:
            raise UsageError(f"{self.path}:{number}: expected a page and a link, as in a baseline")

    def excuse(self, findings: Findings) -> int:
        """Drop the known occurrences, and return how many entries no longer apply."""
        unused, keys = set(self.entries), BaselineKeys(findings)
        for result, entries in keys.of_problems():
            unused.difference_update(entries)
            result.sources = [s for s, e in zip(result.sources, entries) if e not in self.entries]
            if not result.sources:
                result.verdict, result.reason, result.fails = "skipped", "baseline", False
        return len(unused - keys.out_of_sight(unused))

    def write(self, findings: Findings) -> int:
        """List the problems, which then fail no more, and return how many entries there are."""
        keys = BaselineKeys(findings)
        problems = dict(keys.of_problems())
        entries = keys.out_of_sight(self.entries).union(*problems.values())
        lines = [BASELINE_HEADER, *self.header, ""]
        for entry in sorted(entries):
            above, beside = self.entries.get(entry, ([], ""))
            lines += [*above, " ".join(entry) + beside]
        write_whole(self.path, "\n".join([*lines, *self.comments, ""]).encode())
        for result in problems:
            result.fails = False
        return len(entries)


class BaselineKeys:
    """Spells pages and links the same, wherever the site is served and however it was typed."""

    def __init__(self, findings: Findings) -> None:
        self.findings, first = findings, next(iter(findings.visits.values()))
        self.home = {site_of(first.url), site_of(first.chain.end if first.chain else "")} - {""}
        self.here = one_word(os.getcwd().replace(os.sep, "/"))
        self.page_key = functools.cache(self.key_of_page)

    def web_key(self, url: str) -> str:
        return path_of(url) if site_of(url) in self.home else url

    def file_key(self, shown: str) -> str:
        path, mark, fragment = shown.partition("#")
        absolute = path if os.path.isabs(path) else f"{self.here}/{path}"
        relative = posixpath.relpath("/" + absolute, "/" + self.here)
        return relative + ("/" if path.endswith("/") else "") + mark + fragment

    def key_of_page(self, page: str) -> str:
        return self.web_key(page) if is_web(page) else self.file_key(one_word(page))

    def of_problems(self) -> Iterator[tuple[Result, list[Entry]]]:
        """Yield each result that a baseline can excuse, with an entry for each of its sources."""
        for result in self.findings.results:
            if result.needs_attention and result.sources and not result.start:
                key = self.file_key if is_file(result.link) else self.web_key
                link = result.url if result.link.startswith(Mark.MALFORMED) else key(result.url)
                yield result, [(self.page_key(source.page), link) for source in result.sources]

    def out_of_sight(self, entries: Iterable[Entry]) -> set[Entry]:
        """Return the entries about pages that a failure may have kept this run from reading."""
        if not (self.findings.has_blind_spots or self.findings.stopped):
            return set()
        read = set(map(self.page_key, self.findings.pages_read))
        return {entry for entry in entries if entry[0] not in read}


# == Hints =========================================================================================

SHORTEST_TYPO = 5  # Among shorter words, one letter makes another word.
MOST_RIVALS = 100  # Among more names that are this alike, a guess is slow and poor.


def only(candidates: Iterable[str]) -> str | None:
    """No hint is better than a wrong one, so there is none where two would fit."""
    distinct = set(candidates)
    return distinct.pop() if len(distinct) == 1 else None


def grouped_by(key: Callable[[str], str], names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def one_edit_apart(word: str, other: str) -> bool:
    same = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, word, other)))
    a, b = word[same:], other[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])


def digits_of(name: str) -> str:
    return compiled(r"%20|[^\d%]+").sub("", name)


def stem_of(name: str) -> str:
    return (name.rpartition(".")[0] or name).lower()


def halves(name: str, change: int = 0) -> list[tuple[int, str, str]]:
    """Return two keys, of which a name one typo away and `change` longer shares one."""
    stem = stem_of(name)
    length = len(stem) + change
    half = (length - 1) // 2
    return [(length, stem[:half], ""), (length, "", stem[-half:])]


def outline(name: str) -> str:
    return compiled("[-_ ]+").sub("-", unquote(name).lower())


class Speller:
    """Finds the name that differs from a given one in case, in its separators, or by one typo."""

    def __init__(self, names: Iterable[str]) -> None:
        # Page 12 is no typo for page 13, so names are compared only if their digits are the same.
        self.by_digits = grouped_by(digits_of, names)
        self.index = functools.cache(self.build_index)

    def build_index(self, digits: str) -> dict[object, list[str]]:
        index: dict[object, list[str]] = defaultdict(list)
        for name in self.by_digits.get(digits, ()):
            for key in outline(name), *halves(name):
                index[key].append(name)
        return index

    def suggest(self, name: str) -> str | None:
        index = self.index(digits_of(name))
        if respellings := index.get(outline(name)):
            return only(respellings)
        groups = [index.get(key, ()) for change in (-1, 0, 1) for key in halves(name, change)]
        if len(stem_of(name)) < SHORTEST_TYPO or sum(map(len, groups)) > MOST_RIVALS:
            return None
        near = set(itertools.chain(*groups))
        return only(other for other in near if one_edit_apart(name.lower(), other.lower()))


def plain_form(link: str) -> str:
    return compiled(r"\.(?:html?|md)$").sub("", link.lower()).rstrip("/")


def namesake_key(link: str) -> str:
    return site_of(link) + link[link.rfind("/") :]


class Hinter:
    """Names what a dead link probably meant, from what is known to be alive."""

    def __init__(self, findings: Findings) -> None:
        self.findings, self.tree = findings, findings.tree
        self.anchor_speller = functools.cache(Speller)
        self.name_speller = functools.cache(self.spell_names_in)

    @functools.cached_property
    def alive(self) -> set[str]:
        chains = (v.chain for v in self.findings.visits.values() if v.chain)
        ends = {c.end for c in chains if c.response.status == 200 and "?" not in c.end}
        web = {end for end in ends if end[0] != "/" and self.findings.scope.is_internal(end)}
        for result in self.findings.results:
            if result.status == 404 and is_file(result.link):
                with contextlib.suppress(OSError):  # Asking has its directories listed.
                    self.tree.is_directory(result.link.removesuffix(LISTING))
        files = (
            directory + name + "/" * is_directory
            for directory, names in self.tree.listings.items()
            for name, is_directory in names.items()
        )
        return {*web, *files, *(end for end in ends if end[0] == "/")} - {
            result.link for result in self.findings.results if result.verdict == "broken"
        }

    @functools.cached_property
    def by_plain_form(self) -> dict[str, list[str]]:
        return grouped_by(plain_form, self.alive)

    @functools.cached_property
    def by_name(self) -> dict[str, list[str]]:
        return grouped_by(namesake_key, self.alive)

    @functools.cached_property
    def children(self) -> dict[str, list[str]]:
        return grouped_by(parent_of, self.alive)

    def spell_names_in(self, folder: str) -> Speller:
        return Speller(link[len(folder) :] for link in self.children.get(folder, ()))

    @functools.cached_property
    def lost_from_root(self) -> set[str]:
        """The links that were written from the root, if not one of them is alive."""
        pages = self.findings.pages.values()
        links = {link.partition("#")[0] for page in pages for link in page.rooted}
        return links if self.alive.isdisjoint(link for link in links if link[-1] != "/") else set()

    def hint(self, result: Result) -> str | None:
        if result.reason == "anchor":
            return self.anchor_hint(result.link)
        if result.status in (404, 410) and result.internal and not result.redirects:
            return None if "?" in result.link else self.file_hint(result.link)
        return None

    def anchor_hint(self, link: str) -> str | None:
        page, name = self.findings.visit_of(link).page, unquote(link.partition("#")[2])
        speller = self.anchor_speller(page.anchors if page else frozenset())
        anchor = speller.suggest(name)
        return "#" + one_word(anchor) if anchor else None

    def file_hint(self, link: str) -> str | None:
        bare, folder = link.removesuffix("/"), parent_of(link)
        if link[0] == "/" and bare + ".html" in self.alive:
            return f"{self.tree.shown(bare + '.html')}, with --pretty-urls"
        if link in self.lost_from_root and (hint := self.root_hint(link)):
            return hint
        similar = self.by_plain_form.get(plain_form(link), ())
        found = only(other for other in similar if other.removesuffix("/") != bare)
        found = found or self.moved(link)
        if not found and (sibling := self.name_speller(folder).suggest(link[len(folder) :])):
            found = folder + sibling
        return self.tree.shown(found) if found and self.would_work(found, link) else None

    def would_work(self, found: str, dead: str) -> bool:
        if not is_file(found):
            return True
        site = self.tree.target_above(dead) or ""
        with contextlib.suppress(OSError):
            return found.startswith(site) and bool(self.tree.locate(found))
        return False

    def moved(self, link: str) -> str | None:
        namesakes = self.by_name.get(namesake_key(link), ())
        generic = compiled(r"(?i)/(?:(?:index|readme|default)\b[^/]*)?$").search(link)
        return namesakes[0] if len(namesakes) == 1 and not generic else None

    def root_hint(self, link: str) -> str | None:
        root = self.tree.root or self.tree.target_above(link)
        if not root:
            return None
        path, namesakes = link[len(root) - 1 :], self.by_name.get(namesake_key(link), ())
        found = only(other for other in namesakes[:100] if other.endswith(path))
        if not found and os.path.exists(file_path(parent_of(root) + path[1:])):
            found = parent_of(root) + path[1:]
        if not found:
            return None
        other_root = self.tree.shown(found[: len(found) - len(path) + 1])
        return f"{self.tree.shown(found)}, with --root {other_root}"


# == Report ========================================================================================

VERDICTS = "ok", "broken", "unverified", "skipped"
# The options that change each reason for leaving a link unverified or skipped.
REMEDIES = {
    "rate-limit": "--delay",
    "refused": "--accept",
    "login": "--cookies",
    "too-large": "--max-page-size",
    "trap": "--exclude",
    "host-down": "--timeout",
    "excluded": "--exclude, --include, --ignore",
    "robots": "--robots, --external",
    "action": "--safe",
    "encoding": "the server ignores Accept-Encoding",
    "offline": "--external ignore",
    "baseline": "--baseline",
    "scheme": "not http or https",
}


def first_of(names: Sequence[str]) -> str:
    return printable(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class Report:
    """The outcome of a run. Every format is a function of this, and it alone says pass or fail."""

    def __init__(self, findings: Findings, targets: Sequence[str], seconds: float) -> None:
        self._findings, self.options = findings, findings.options
        self.targets, self.seconds = targets, seconds
        self.results = findings.results
        self.orphans = findings.orphans() if self.options.sitemap else None
        self.fixed: list[str] | None = None
        self.trend: list[PastRun] = []
        self.problems = [result for result in self.results if result.needs_attention]

    def __repr__(self) -> str:
        return f"<Report {self.summary}>"

    @functools.cached_property
    def pages(self) -> dict[str, Result]:
        return {result.url: result for result in self.results}

    @functools.cached_property
    def error_pages(self) -> dict[str, Result]:
        return {result.url: result for result in self.problems if result.verdict == "broken"}

    @functools.cached_property
    def summary(self) -> dict[str, int]:
        counts = Counter(result.verdict for result in self.results)
        return {"total": len(self.results), **{verdict: counts[verdict] for verdict in VERDICTS}}

    @functools.cached_property
    def shortfall(self) -> str | None:
        """Why the job was not done in full."""
        if stopped := self._findings.stopped:
            return f"{stopped}; {counted(self._findings.unchecked, 'link')} left unchecked"
        for result in self.results:
            if result.start and result.verdict in ("unverified", "skipped"):
                return f"the start URL {result.url} is {result.verdict} ({result.reason})"
            if result.detail == GIVEN_UP and result.internal and not result.redirects:
                return f"gave up on {site_of(result.link)} ({result.reason}: {remedy_for(result)})"
        return self._findings.barred

    @property
    def complete(self) -> bool:
        return not self.shortfall

    @property
    def exit_status(self) -> int:
        return 2 if self.shortfall else int(any(result.fails for result in self.problems))

    @property
    def is_ok(self) -> bool:
        return self.exit_status == 0

    @property
    def has_news(self) -> bool:
        return bool(self.fixed) or any(result.new for result in self.problems)

    @property
    def is_due(self) -> bool:
        """Whether --when asks for this report."""
        if self.options.when == "always" or self.shortfall:
            return True
        if self.options.when == "change":
            return self.has_news
        return not self.is_ok or self.summary["broken"] > 0

    def listed(self) -> list[Result]:
        """Return the results that --report-type asks for."""
        by_type = {"all": self.results, "errors": self.problems, "summary": []}
        return by_type[self.options.report_type]

    def with_sources(self, results: list[Result]) -> list[Result]:
        self._findings.locate(results)
        return results

    def statistics(self) -> list[str]:
        checked = [result for result in self.results if result.verdict != "skipped"]
        internal = sum(result.internal for result in checked)
        silent = sum(not result.status for result in self.error_pages.values())
        lines = [
            f"Checked {len(checked)} total links in {self.seconds:.2f} seconds.",
            f"{internal} internal, {len(checked) - internal} external.",
            f"{silent} network/parsing errors, {self.summary['broken'] - silent} link errors.",
        ]
        if omissions := "; ".join(self.omissions()):
            lines.append(omissions[0].upper() + omissions[1:] + ".")
        if self.fixed is not None:
            new = sum(bool(result.new) for result in self.problems)
            lines.append(
                f"{new} new, {len(self.problems) - new} as before, {len(self.fixed)} fixed."
            )
        return lines

    def omissions(self) -> Iterator[str]:
        """Say what was left out, and which option changes that."""
        left_out = (r for r in self.results if r.verdict in ("unverified", "skipped"))
        counts = Counter((r.verdict, r.reason, remedy_for(r)) for r in left_out)
        for (verdict, reason, remedy), count in sorted(counts.items(), reverse=True):
            yield f"{count} {verdict} ({reason}: {remedy})"
        if timeouts := sum(result.reason == "timeout" for result in self.problems):
            yield f"{timeouts} timed out after {self.options.timeout:g} s (--timeout)"
        if unfollowed := self._findings.unfollowed():
            options = self.options
            limits = {"--depth": options.depth is not None, "--within": options.within}
            remedy = ", ".join(name for name, given in limits.items() if given) or "-r"
            yield f"{counted(unfollowed, 'page')} not followed ({remedy})"
        if unread := self._findings.unread_seeds():
            yield f"no page or XML sitemap to read at {first_of(unread)}"
        if self.orphans and self._findings.has_blind_spots:
            yield "the orphans may be linked from pages that could not be read"
        yield from (f"no sitemap at {url}" for url in sorted(self._findings.missing_sitemaps))
        yield from self._findings.notes


def remedy_for(result: Result) -> str:
    if result.reason != "ignored":
        return REMEDIES[result.reason or ""]
    if result.link.startswith(Mark.UNROOTED):
        return "--root"
    return "--internal" if result.internal and not result.redirects else "--external"


# == History =======================================================================================

# With the patterns, these options decide which links a run meets.
REACH_OPTIONS = (
    "internal", "external", "depth", "accepted_hosts", "within", "ignore", "types",
    "anchors", "strict", "sitemap", "robots", "no_redirects", "root", "site_url",
)  # fmt: skip


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


class History:
    """Compares a run with the last complete one over the same targets."""

    def __init__(self, store: Store, findings: Findings, report: Report) -> None:
        self.store, self.findings, self.report = store, findings, report
        settings = [getattr(report.options, name) for name in REACH_OPTIONS]
        patterns = [list(map(as_text, p)) for p in (report.options.exclude, report.options.include)]
        self.reach = digest(repr((settings, patterns)))
        counts = (report.summary[name] for name in ("total", "broken", "unverified"))
        self.run = PastRun(time.time(), *counts)
        self.problems: list[Problem] = []

    def annotate(self) -> None:
        report, past = self.report, {p.link: p for p in self.store.past_problems()}
        self.problems = [
            self.date(result, past.pop(result.link, None)) for result in report.problems
        ]
        # A problem that this run could not have seen is neither fixed nor forgotten.
        fixed = {p for p in past.values() if self.works_again(p) or self.was_removed(p)}
        self.problems += [problem for problem in past.values() if problem not in fixed]
        report.fixed = sorted(problem.url for problem in fixed)
        report.trend = [*self.store.past_runs(), self.run][-RUNS_KEPT:]

    def date(self, result: Result, before: Problem | None) -> Problem:
        """Mark a result as new or old, and return what the next run must know of it."""
        if before and before.verdict != "broken" and result.verdict == "broken":
            before = None  # It was only in doubt, so its death is news.
        result.new = not before
        result.since = before.since if before else timestamp(self.run.started)
        verdict = before.verdict if before else result.verdict
        pages = "\n".join({source.page for source in result.sources})
        return Problem(
            result.url, result.link, verdict, result.since, self.run.started, self.reach, pages
        )

    def works_again(self, problem: Problem) -> bool:
        url, _, fragment = problem.link.partition("#")
        visit = self.findings.visits.get(url)
        if not (visit and visit.result and visit.result.verdict == "ok"):
            return False
        if fragment:
            return bool(visit.page and not lacks_anchor(visit.page, fragment))
        return not (problem.verdict == "ok" and visit.result.has_moved)

    def was_removed(self, problem: Problem) -> bool:
        linked = any(
            problem.link in links for links in (self.findings.visits, *self.findings.depths)
        )
        if linked or not self.report.complete or problem.reach != self.reach:
            return False
        return self.saw_all or self.findings.pages_read >= set(problem.pages.split("\n"))

    @functools.cached_property
    def saw_all(self) -> bool:
        """A page that has only just gone may be back tomorrow, with all that lay behind it."""
        just_gone = (r.internal and r.new and r.reason == "status" for r in self.report.problems)
        return not (self.findings.has_blind_spots or any(just_gone))

    def save(self, delivered: bool) -> None:
        """News that was not delivered is still news for the next run."""
        if not self.findings.stopped:
            self.store.finish(self.run, self.problems if delivered else self.store.past_problems())


# == Formats =======================================================================================

FEW_PLACES = 5


def status_line(result: Result, report_type: str) -> str | None:
    """Return a result's line in the `lines` format, if it has one."""
    if report_type == "summary" or result.verdict == "skipped":
        return None
    if result.reason == "anchor":
        return f"anchor: {result.url}"
    bad_status = result.is_problem and result.reason != "whitespace" and (result.status or 0) >= 400
    if bad_status or (result.status and report_type == "all"):
        return f"{result.status}: {result.url}"
    return None


def remarks(result: Result) -> list[str]:
    """Return what a person should know beside a result's label and URL."""
    said = [result.detail] if result.detail else []
    if result.verdict == "unverified":
        said.append(
            "unverified" if result.label == result.reason else f"unverified: {result.reason}"
        )
    if result.redirects and (result.is_problem or not result.has_moved):
        said.append(f"redirects to {result.redirects[-1].url}")
    if result.hint:
        said.append(f"did you mean {result.hint}?")
    if result.since:
        said.append("new" if result.new else f"since {result.since[:10]}")
    return said


def headline(result: Result) -> str:
    moved = f" -> {result.redirects[-1].url}" if result.has_moved and result.redirects else ""
    said = "; ".join(remarks(result))
    return f"{result.label} {result.url}{moved}" + (f" ({said})" if said else "")


def place(source: Source) -> str:
    return f"{source.page}:{source.line}:{source.column}"


def more_places(result: Result) -> str:
    rest = len(result.sources) - FEW_PLACES
    return f"and {counted(rest, 'more place')}" if rest > 0 else ""


def places_to_fix(report: Report) -> Iterator[str]:
    """Yield lines in the form that editors know from compilers."""
    if report.options.report_type == "summary":
        return
    for result in report.problems:
        title = headline(result)
        for source in result.sources[:FEW_PLACES]:
            yield f"{place(source)}: {title}"
            if source.html:
                yield f"    {source.html}"
        if more := more_places(result):
            yield f"    ... {more}"
    yield from (f"orphan: {url}" for url in report.orphans or ())
    yield from (f"fixed: {url}" for url in report.fixed or ())


def group_of(result: Result) -> str:
    return "redirected" if result.has_moved else result.verdict


def groups(results: Iterable[Result]) -> dict[str, list[Result]]:
    names = "broken", "unverified", "redirected", "skipped", "ok"
    grouped: dict[str, list[Result]] = {name: [] for name in names}
    for result in results:
        grouped[group_of(result)].append(result)
    return {name: members for name, members in grouped.items() if members}


def url_lists(report: Report) -> dict[str, list[str]]:
    lists = {"Fixed": report.fixed, "Orphan pages": report.orphans}
    wanted = report.options.report_type != "summary"
    return {title: urls for title, urls in lists.items() if urls and wanted}


def closing_lines(report: Report) -> list[str]:
    return report.statistics() + ([f"Incomplete: {report.shortfall}."] if report.shortfall else [])


def outcome(report: Report) -> str:
    summary = report.summary
    words = counted(summary["broken"], "broken link") if summary["broken"] else "No broken links"
    words += f", {summary['unverified']} unverified" if summary["unverified"] else ""
    return words + (" (incomplete)" if report.shortfall else "")


def listed_places(report: Report) -> dict[Result, list[Source]]:
    """Map each listed result to its places, which only problems and permanent redirects show."""
    placed = report.with_sources([r for r in report.listed() if r.is_problem or r.has_moved])
    return {**{result: [] for result in report.listed()}, **{r: r.sources for r in placed}}


def as_lines(report: Report) -> Iterator[str]:
    return filter(None, (status_line(r, report.options.report_type) for r in report.listed()))


def as_plain(report: Report) -> Iterator[str]:
    places = listed_places(report)
    for name, results in groups(places).items():
        yield f"{name.title()} ({len(results)})"
        for result in results:
            yield f"  {headline(result)}"
            for source in places[result]:
                yield f"      {place(source)}" + (f'  "{source.text}"' if source.text else "")
                if source.html:
                    yield f"          {source.html}"
        yield ""
    for title, urls in url_lists(report).items():
        yield from [f"{title} ({len(urls)})", *(f"  {url}" for url in urls), ""]
    yield from closing_lines(report)


def json_fields(result: Result) -> dict[str, object]:
    names = "url", "verdict", "reason", "status", "internal", "depth", "hint", "detail"
    fields: dict[str, object] = {name: getattr(result, name) for name in names}
    if result.since:
        fields.update(new=result.new, since=result.since)
    fields["redirects"] = [hop._asdict() for hop in result.redirects]
    fields["sources"] = [dict(zip(s._fields, s if s.html else s[:-1])) for s in result.sources]
    return fields


def as_json(report: Report) -> Iterator[str]:
    """Each result has a line of its own, for grep and diff."""
    import json

    encode = json.JSONEncoder(ensure_ascii=False).encode
    head = {"version": 1, "complete": report.complete, "summary": report.summary}
    extras = {"incomplete": report.shortfall, "orphans": report.orphans, "fixed": report.fixed}
    head.update({name: value for name, value in extras.items() if value is not None})
    results = report.with_sources(report.listed())
    yield encode(head)[:-1] + ', "results": ['
    for result in results:
        yield encode(json_fields(result)) + ("" if result is results[-1] else ",")
    yield "]}"


def as_csv(report: Report) -> Iterator[str]:
    """One row for each occurrence."""
    import csv

    def cell(value: object) -> object:
        """A spreadsheet would run a cell that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@")) else value

    rows = io.StringIO()
    writer = csv.writer(rows, lineterminator="\n")
    columns = "url", "verdict", "reason", "status", "final_url", "hint", "new", "since"
    writer.writerow([*columns, *Source._fields])
    for r in report.with_sources(report.listed()):
        final, new = r.redirects[-1].url if r.redirects else None, r.since and str(r.new).lower()
        cells = [*map(cell, (r.url, r.verdict, r.reason, r.status, final, r.hint, new, r.since))]
        places: Sequence[Sequence[object]] = r.sources or [[""] * len(Source._fields)]
        writer.writerows([*cells, *map(cell, source)] for source in places)
    writer.writerows([cell(url), "fixed", *[""] * 12] for url in url_lists(report).get("Fixed", ()))
    yield rows.getvalue().removesuffix("\n")


def as_junit(report: Report) -> Iterator[str]:
    """The run itself is a test case too, so the suite is never empty and never falsely green."""
    results = listed_places(report)
    unlisted_failure = not results and report.exit_status == 1
    failures = sum(result.fails for result in results) + unlisted_failure
    skipped = sum(result.verdict != "ok" and not result.fails for result in results)
    errors = 0 if report.complete else 1
    counts = f'tests="{len(results) + 1}" failures="{failures}" errors="{errors}"'
    yield f'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites {counts}>'
    yield f'<testsuite name="linkcheck" {counts} skipped="{skipped}" time="{report.seconds:.2f}">'
    element = "error" if report.shortfall else "failure" if unlisted_failure else ""
    yield junit_case("run", first_of(report.targets), element, report.shortfall or outcome(report))
    for result, sources in results.items():
        element = "failure" if result.fails else "skipped" if result.verdict != "ok" else ""
        places = "\n".join(f"{place(s)} {s.html or s.text}".rstrip() for s in sources)
        kind = "internal" if result.internal else "external"
        yield junit_case(kind, result.url, element, headline(result), places)
    yield f"<system-out>{html.escape(' '.join(closing_lines(report)))}</system-out>"
    yield "</testsuite>\n</testsuites>"


def junit_case(kind: str, name: str, element: str, message: str, text: str = "") -> str:
    name, message, text = map(html.escape, (name, message, text))
    inner = f'<{element} message="{message}">{text}</{element}>' if element else ""
    return f'<testcase classname="linkcheck.{kind}" name="{name}">{inner}</testcase>'


def workflow_command(level: str, message: str, **properties: object) -> str:
    def escaped(value: object) -> str:
        return re.sub("[%:,]", lambda match: quote(match[0]), str(value))

    message = message.replace("%", "%25").replace("##[", "## [")  # The older command syntax.
    settings = ",".join(f"{name}={escaped(value)}" for name, value in properties.items())
    return f"::{level} {settings}::{message}"


def annotations_for(result: Result) -> Iterator[str]:
    """Only a place in a file can be pinned to the code."""
    level = "error" if result.fails else "warning" if result.is_problem else "notice"
    annotate = functools.partial(workflow_command, level, title=f"{group_of(result).title()} link")
    message = headline(result)
    if not result.sources:
        yield annotate(message)
    for source in result.sources:
        text = f"{message} {source.html or ''}".rstrip()
        if is_web(source.page):
            yield annotate(f"{text} on {place(source)}")
        else:
            file = posixpath.normpath(source.page)
            yield annotate(text, file=file, line=source.line, col=source.column)


def as_github(report: Report) -> Iterator[str]:
    for result in listed_places(report):
        if result.is_problem or result.has_moved:
            yield from annotations_for(result)
    for title, urls in url_lists(report).items():
        yield from (workflow_command("notice", url, title=title) for url in urls)
    if report.shortfall:
        yield workflow_command("error", report.shortfall, title="Incomplete")
    elif report.options.report_type == "summary":
        level = "notice" if report.is_ok else "error"
        yield workflow_command(level, outcome(report), title="linkcheck")


def code_span(text: str) -> str:
    """Within a code span nothing is markup, an emoji, a mention or a link."""
    if "`" not in text:
        return f"`{text}`"
    fence = "`" * (1 + max(map(len, re.findall("`+", text))))
    return f"{fence} {text} {fence}"


def as_markdown(report: Report) -> Iterator[str]:
    places = listed_places(report)
    yield f"# {outcome(report)}: {code_span(first_of(report.targets))}\n"
    yield from (f"    {line}" for line in closing_lines(report))
    for name, results in groups(places).items():
        yield f"\n## {name.title()} ({len(results)})\n"
        for result in results:
            yield f"- {code_span(headline(result))}"
            for source in places[result][:FEW_PLACES]:
                parts = filter(None, (place(source), source.text, source.html))
                yield "  - " + " ".join(map(code_span, parts))
            if places[result] and (more := more_places(result)):
                yield f"  - {more}"
    for title, urls in url_lists(report).items():
        yield f"\n## {title} ({len(urls)})\n"
        yield from (f"- {code_span(url)}" for url in urls)


# == Review page ===================================================================================

REVIEW_STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1c2128; --dim: #59636e;
  --line: #d8dee4; --link: #0b5cad; --broken: #c4262e; --unverified: #946200;
  --redirected: #0b5cad; --skipped: #6b7480; --ok: #1a7f37 }
@media (prefers-color-scheme: dark) { :root { --page: #0f1318; --card: #181d24; --ink: #e6eaf0;
  --dim: #9aa4b0; --line: #303842; --link: #79b8ff; --broken: #ff7b72; --unverified: #e3b341;
  --redirected: #79b8ff; --skipped: #9aa4b0; --ok: #56d364 } }
* { box-sizing: border-box } [hidden] { display: none !important }
body { margin: 0 auto; max-width: 72rem; padding: 1rem; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: .5rem 0 0; font-size: 1.7rem } h2 { font-size: 1.2rem; margin: 1.5rem 0 .5rem }
h3 { margin: 0 0 .5rem; font-size: 1rem } p { margin: .2rem 0 } a { color: var(--link) }
small, .dim { color: var(--dim) } code { display: block; color: var(--dim) }
.broken { --tone: var(--broken) } .unverified { --tone: var(--unverified) }
.ok, .fixed { --tone: var(--ok) } .orphan { --tone: var(--skipped) }
.redirected { --tone: var(--redirected) } .skipped { --tone: var(--skipped) }
nav, .panels { display: grid; gap: .75rem; margin: 1rem 0 }
nav { grid-template-columns: repeat(auto-fit, minmax(6.5rem, 1fr)) }
.panels { grid-template-columns: repeat(auto-fit, minmax(16rem, 1fr)) }
nav a, .panel, article { background: var(--card); border: 1px solid var(--line); border-radius: 6px;
  padding: .6rem .8rem; color: inherit; text-decoration: none }
nav b { display: block; font-size: 1.6rem; color: var(--tone) }
.bar { display: flex; justify-content: space-between; gap: 1rem; font-size: .9rem }
.bar b { flex: none } .panel i { display: block; height: 5px; min-width: 3px; margin-bottom: .4rem;
  border-radius: 3px; background: var(--tone, var(--broken)) }
.trend { display: flex; align-items: end; gap: 2px; height: 6rem }
.trend i { flex: 1; max-width: 1.5rem; min-height: 2px; margin: 0 }
form { position: sticky; top: 0; z-index: 1; display: flex; gap: .5rem; padding: .5rem 0;
  background: var(--page) } section { scroll-margin-top: 4rem }
input, select, button { font: inherit; padding: .4rem .6rem } input { flex: 1; min-width: 0 }
article { margin: .4rem 0; border-left: 4px solid var(--tone) }
article b { color: var(--tone); margin-right: .3rem } ul { margin: .2rem 0; padding-left: 1.2rem }
summary { cursor: pointer; color: var(--dim) }
.rows > div { content-visibility: auto; contain-intrinsic-size: auto 8000px }
"""
REVIEW_SCRIPT = """
const form = document.querySelector("form"), { filter, order } = form.elements, STEP = 100;
const byText = key => (a, b) => (key(a) > key(b)) - (key(a) < key(b));
const orders = {
  url: () => 0,
  places: (a, b) => b.node.dataset.places - a.node.dataset.places,
  status: byText(row => row.node.querySelector("b").textContent),
  page: byText(row => row.node.querySelector("li")?.textContent ?? ""),
};
const views = [...document.querySelectorAll("section")].map(section => {
  const rows = [...section.querySelectorAll("article")].map(node => ({ node }));
  const more = section.appendChild(document.createElement("button"));
  const view = { section, rows, more, limit: STEP };
  more.onclick = () => { view.limit *= 4; show(view); };
  return view;
});
function show({ section, rows, more, limit }) {
  const words = filter.value.toLowerCase().split(" ").filter(Boolean);
  const text = row => row.text ??= row.node.textContent.toLowerCase();
  const kept = rows.filter(row => words.every(word => text(row).includes(word)));
  kept.sort(orders[order.value]);
  section.querySelector(".rows").replaceChildren(...kept.slice(0, limit).map(row => row.node));
  section.querySelector("h2 small").textContent =
    words.length ? `${kept.length} of ${rows.length}` : rows.length;
  more.hidden = kept.length <= limit;
  more.textContent = `Show more (${kept.length - limit} left)`;
}
form.oninput = () => views.forEach(show);
form.onsubmit = event => event.preventDefault();
form.hidden = false;
views.forEach(show);
"""
REVIEW_FORM = """<form hidden>
<input name="filter" type="search" placeholder="Filter: URL, page, status" aria-label="Filter">
<select name="order" aria-label="Sort"><option value="url">By URL<option value="status">By status
<option value="page">By page<option value="places">Most places</select></form>"""


def hyperlink(url: str) -> str:
    text = html.escape(url)
    return f'<a href="{text}">{text}</a>' if is_web(url) else text


def review_head(report: Report) -> str:
    script_hash = base64.b64encode(hashlib.sha256(REVIEW_SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'"
    title, subject = outcome(report), html.escape(first_of(report.targets))
    statistics = html.escape(" ".join(closing_lines(report)))
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{title}: {subject}</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="referrer" content="no-referrer">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<style>{REVIEW_STYLE}</style>
<h1>{title}</h1><p>{subject}</p><p class="dim">{statistics}</p>"""


def bar_chart(title: str, counts: Counter[tuple[str, str]]) -> str:
    """Chart the largest counts. Each is keyed by its name and the class that colours it."""
    top = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:8]
    bars = "".join(
        f'<div class="bar"><span>{html.escape(name)}</span><b>{count}</b></div>'
        f'<i class="{tone}" style="width:{count / top[0][1]:.0%}"></i>'
        for (name, tone), count in top
    )
    return bars and f'<div class="panel"><h3>{title}</h3>{bars}</div>'


def trend_chart(runs: list[PastRun]) -> str:
    if len(runs) < 2:
        return ""
    most = max(run.broken for run in runs) or 1
    bars = "".join(
        f'<i class="{"broken" if run.broken else "ok"}" style="height:{run.broken / most:.0%}"'
        f' title="{timestamp(run.started)}: {run.broken} broken of {run.total}"></i>'
        for run in runs
    )
    caption = f"{runs[0].broken} on {timestamp(runs[0].started)[:10]}, {runs[-1].broken} now"
    chart = f'<div class="trend">{bars}</div><small>{caption}</small>'
    return f'<div class="panel"><h3>Broken links, last {len(runs)} runs</h3>{chart}</div>'


def dashboard(report: Report, grouped: dict[str, list[Result]], views: Collection[str]) -> str:
    tiles = ""
    for name, results in grouped.items():
        target = f' href="#{name}"' if name in views else ""
        tiles += f'<a class="{name}"{target}><b>{len(results)}</b>{name}</a>'
    checked = (result for result in report.results if result.verdict != "skipped")
    broken = grouped.get("broken", []) if views else []
    pages = Counter((page, "broken") for r in broken for page in {s.page for s in r.sources})
    if len({origin_of(page) for page, _ in pages}) == 1:
        pages = Counter({(path_of(page), tone): count for (page, tone), count in pages.items()})
    hosts = Counter((site_of(r.url), "broken") for r in broken if site_of(r.url))
    panels = [
        bar_chart("Statuses", Counter((r.label, r.verdict) for r in checked)),
        bar_chart("Worst pages", pages),
        bar_chart("Worst hosts", hosts),
        trend_chart(report.trend),
    ]
    return f'<nav>{tiles}</nav><div class="panels">{"".join(panels)}</div>'


def review_place(source: Source) -> str:
    text = source.text and f" <q>{html.escape(source.text)}</q>"
    written = f"<code>{html.escape(source.html)}</code>" if source.html else ""
    where = f"line {source.line}, column {source.column}"
    return f"<li>{hyperlink(source.page)} <small>{where}</small>{text}{written}</li>"


def review_row(result: Result) -> str:
    sources = result.sources if result.verdict != "ok" or result.redirects else []
    hops = "".join(
        f" <small>{hop.status} &rarr;</small> {hyperlink(hop.url)}" for hop in result.redirects
    )
    said = "; ".join(remark for remark in remarks(result) if not remark.startswith("redirects"))
    parts = [f"<p><b>{result.label}</b> {hyperlink(result.url)}{hops}</p>"]
    parts += [f'<p class="dim">{html.escape(said)}</p>'] if said else []
    parts += ["<ul>", *map(review_place, sources[:FEW_PLACES]), "</ul>"] if sources else []
    if len(sources) > FEW_PLACES and (result.is_problem or result.has_moved):
        rest = "".join(map(review_place, sources[FEW_PLACES:]))
        parts += [f"<details><summary>{more_places(result)}</summary><ul>{rest}</ul></details>"]
    elif len(sources) > FEW_PLACES:
        parts += [f'<p class="dim">{more_places(result)}</p>']
    return f'<article data-places="{len(sources)}">{"".join(parts)}</article>'


def review_section(name: str, title: str, rows: list[str]) -> Iterator[str]:
    yield f'<section id="{name}" class="{name}"><h2>{title} <small>{len(rows)}</small></h2>'
    yield '<div class="rows">'
    for start in range(0, len(rows), 100):  # A browser lays out only the groups that are in sight.
        yield from ["<div>", *rows[start : start + 100], "</div>"]
    yield "</div></section>"


def as_html(report: Report) -> Iterator[str]:
    grouped, report_type = groups(report.results), report.options.report_type
    views = [name for name in grouped if report_type == "all" or name != "ok"]
    views = [] if report_type == "summary" else views
    if views:
        report.with_sources([r for r in report.results if r.verdict != "ok" or r.redirects])
    yield from [
        review_head(report),
        dashboard(report, grouped, views),
        REVIEW_FORM if views else "",
    ]
    for name in views:
        yield from review_section(name, name.title(), [*map(review_row, grouped[name])])
    for title, urls in url_lists(report).items():
        rows = [f"<article><p><b></b>{hyperlink(url)}</p></article>" for url in urls]
        yield from review_section(title.split()[0].lower(), title, rows)
    yield f"<script>{REVIEW_SCRIPT}</script></html>" if views else "</html>"


# == E-mail ========================================================================================

SMTP_TIMEOUT = 60
IMPLICIT_TLS_PORT = 465


def compose(report: Report) -> EmailMessage:
    from email.message import EmailMessage
    from email.utils import formatdate, make_msgid

    options, message = report.options, EmailMessage()
    message["From"] = options.from_ or f"linkcheck@{socket.gethostname()}"
    message["To"] = ", ".join(options.address)
    message["Subject"] = options.subject or f"{outcome(report)}: {first_of(report.targets)}"
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = make_msgid(domain=socket.gethostname())
    message["Auto-Submitted"] = "auto-generated"
    message.set_content("\n".join(as_plain(report)), cte="quoted-printable")
    # Mail programs run no script, and spam filters take one amiss.
    page = (part for part in as_html(report) if not part.startswith(("<script>", "<form")))
    message.add_alternative("\n".join(page), subtype="html", cte="quoted-printable")
    return message


def greeting_name() -> str:
    """Strict servers refuse an EHLO name without a dot, and looking ours up can hang."""
    name = socket.gethostname()
    return name if "." in name else "[127.0.0.1]"


def send_mail(report: Report) -> None:
    import smtplib

    options = report.options
    port = options.port or (587 if options.tls else 25)
    context = tls_context(options.ca_file, None, insecure=False) if options.tls else None
    connect: Callable[..., smtplib.SMTP] = smtplib.SMTP
    if context and port == IMPLICIT_TLS_PORT:
        connect, context = functools.partial(smtplib.SMTP_SSL, context=context), None
    try:
        server = connect(options.smtp, port, greeting_name(), timeout=SMTP_TIMEOUT)
        with contextlib.closing(server):
            if context:
                server.starttls(context=context)
            if options.smtp_username:
                server.login(options.smtp_username, options.smtp_password or "")
            if refused := server.send_message(compose(report)):
                raise smtplib.SMTPRecipientsRefused(refused)
            with contextlib.suppress(OSError):
                server.quit()
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"cannot mail through {options.smtp}:{port}: {mail_trouble(error)}"
        ) from None


def mail_trouble(error: Exception) -> str:
    if isinstance(error, UnicodeError):  # Its message would quote a part of the password.
        return "the server's name and the login must be ASCII"
    if refused := getattr(error, "recipients", None):
        return f"it refused {', '.join(refused)}"
    said = getattr(error, "smtp_error", None)
    return printable(said.decode(errors="replace") if isinstance(said, bytes) else str(error))


# == Runs ==========================================================================================

FORMATS: dict[str, Callable[[Report], Iterator[str]]] = dict(
    zip(
        FORMAT_NAMES,
        (as_lines, as_plain, as_json, as_csv, as_junit, as_github, as_markdown, as_html),
    )
)
FORMAT_OF_EXTENSION = {
    ".txt": "plain",
    ".json": "json",
    ".csv": "csv",
    ".xml": "junit",
    ".md": "markdown",
    ".html": "html",
    ".htm": "html",
}


def format_of(options: Options) -> str:
    extension = os.path.splitext(options.output or "")[1].lower()
    fallback = "plain" if options.address else "lines"
    return options.format or FORMAT_OF_EXTENSION.get(extension, fallback)


def encoded(lines: Iterable[str], options: Options) -> bytes:
    text = "".join([f"{line}\n" for line in lines]).replace("\n", NEWLINES[options.newline])
    return text.encode(errors="replace")


def render(report: Report) -> bytes:
    return encoded(FORMATS[format_of(report.options)](report), report.options)


class Log(logging.Logger):
    """A logger of the run's own, so that a program that calls us sees no change in its logging."""

    def __init__(self, options: Options) -> None:
        super().__init__("linkcheck", logging.DEBUG if options.verbose > 1 else logging.INFO)
        self.addHandler(logging.NullHandler())
        self.disabled = not (options.log or options.verbose)
        self.trouble: str | None = None

    @contextlib.contextmanager
    def writing_to(self, path: str, keep: int) -> Iterator[None]:
        from logging.handlers import RotatingFileHandler

        def note_trouble(record: logging.LogRecord) -> None:
            """A full disk is told at the end. It must not cost the report."""
            self.trouble = f"cannot write the log {path}: {sys.exc_info()[1]}"

        with failing_as(f"cannot write the log {path}"):
            handler = RotatingFileHandler(path, backupCount=keep, encoding="utf-8")
            if keep and os.path.getsize(path):
                handler.doRollover()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        handler.handleError = note_trouble  # type: ignore[method-assign]
        self.addHandler(handler)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                handler.close()


def check_outputs(options: Options, targets: Targets) -> None:
    """Refuse what cannot be written, and what would overwrite another file of the run."""
    inputs = [*targets.paths, options.config, options.cookies, options.ca_file, options.client_cert]
    inputs += [] if options.write_baseline else [options.baseline]
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, (options.output, options.write_baseline, options.state, options.log)):
        check_writable(path)
        if os.path.realpath(path) in taken and not is_special(path):
            raise UsageError(f"cannot write {path}: this run uses it for something else")
        taken.add(os.path.realpath(path))
    if options.mirror and not targets.links:
        raise UsageError("--mirror needs a URL as a target")


class Run(contextlib.ExitStack):
    """One run. All that can be wrong with its options and outputs is found before any request."""

    def __init__(self, typed: Iterable[str], options: Options, is_command: bool = False) -> None:
        super().__init__()
        self.options, self.targets, self.is_command = options, Targets(typed), is_command
        mirror = Mirror(options.mirror, options.clean) if options.mirror else None
        access, tree = Access(options, self.targets), Tree(self.targets.paths, options)
        wants_markup = options.show_source or options.address or options.state or mirror
        only_places = is_command and format_of(options) == "lines" and not wants_markup
        self.setup = Setup(options, access, tree, mirror, keeps_markup=not only_places)
        if unknown := set(options.types).difference(LINK_TAGS):
            raise UsageError(f"--types: {min(unknown)!r} is not one of {', '.join(LINK_TAGS)}")
        if options.ca_file or options.client_cert or options.tls:
            tls_context(options.ca_file, options.client_cert, insecure=True)
        check_outputs(options, self.targets)
        self.baseline = Baseline(options.baseline) if options.baseline else None
        self.new_baseline = options.write_baseline and Baseline(options.write_baseline, False)
        self.log = Log(options)
        self.delivered = False

    def open_store(self) -> Store | None:
        mirror, path = self.setup.mirror, self.options.state
        if mirror:
            mirror.create()
            path = path or mirror.state
        if not path:
            return None
        names = "\n".join(sorted({*self.targets.links, *self.setup.tree.targets}))
        store = Store(path, self.setup, digest(names))
        self.callback(store.close)
        if mirror:
            mirror.sweep()
        return store

    def check(self, watcher: Watcher) -> Report:
        began = time.monotonic()
        if self.options.log:
            self.enter_context(self.log.writing_to(self.options.log, self.options.log_rotate))
        store = self.open_store()
        crawler = Crawler(self.setup, store, watcher, self.log)
        with contextlib.closing(Crew(self.setup, self.is_command)) as crew:
            crawler.run(self.targets, crew)
        findings = Findings(crawler)
        self.apply_baselines(findings)
        report = Report(findings, self.targets.names, time.monotonic() - began)
        hinter = Hinter(findings)
        for result in report.problems:
            result.hint = None if watcher.interrupted else hinter.hint(result)
        if store:
            store.commit()
            history = History(store, findings, report)
            history.annotate()
            # The history is saved as the run closes, when it is known whether its news got out.
            self.push(lambda error, *_: history.save(self.delivered and not error))
        if self.options.log:
            self.log.info("%s", " ".join(closing_lines(report)), extra={"summary": True})
        return report

    def apply_baselines(self, findings: Findings) -> None:
        if self.new_baseline and findings.stopped:
            findings.notes.append("the baseline was not written")
        elif self.new_baseline:
            count = counted(self.new_baseline.write(findings), "entry", "entries")
            findings.notes.append(f"wrote {count} to {self.new_baseline.path}")
        if self.baseline and (unused := self.baseline.excuse(findings)):
            phrases = "baseline entry no longer applies", "baseline entries no longer apply"
            findings.notes.append(f"{counted(unused, *phrases)} (--write-baseline)")

    def deliver(self, report: Report, mail: bool = True) -> None:
        if report.is_due and self.options.output:
            write_whole(self.options.output, render(report))
        if report.is_due and self.options.address and mail:
            send_mail(report)
        if self.log.trouble:
            raise UsageError(self.log.trouble)
        self.delivered = True


Target = Union[str, "os.PathLike[str]"]


def names_of(targets: Target | Iterable[Target]) -> list[str]:
    several = [targets] if isinstance(targets, (str, os.PathLike)) else targets
    return [os.fspath(target) for target in several]


def crawl_with_options(
    targets: Target | Iterable[Target], options: Mapping[str, object] | None = None
) -> Report:
    """Check targets as the command would, given a mapping from long option names to values.

    Nothing is printed. A bad option, target or output raises UsageError, which is a ValueError.
    """
    with Run(names_of(targets), load_options(options or {})) as run:
        report = run.check(Watcher())
        run.deliver(report)
        return report


def check(targets: Target | Iterable[Target], *more: Target, **options: object) -> Report:
    """Check the links of pages, files or directories. Keywords are the long option names."""
    return crawl_with_options(names_of(targets) + names_of(more), options)


def crawl(targets: Target | Iterable[Target], *more: Target, **options: object) -> Report:
    """Check a whole site: `check`, following internal links."""
    return check(targets, *more, **{"recursive": True, **options})


# == Command =======================================================================================

EXAMPLES = """\
Find the dead links of a site, a directory of HTML, or Markdown files.

examples:
  %(prog)s https://example.com -r                 crawl a site
  %(prog)s https://example.com -r -o report.html  write a page to review
  %(prog)s public/ --external ignore              check a built site, offline
  %(prog)s README.md docs/                        check Markdown
  %(prog)s - < urls.txt | awk '{print $2}'        list the dead links of many pages

A TARGET is a URL, a file, a directory, or - for targets on stdin.
A TIME is 90, 90s, 15m, 2h or 1d. A SIZE is 500k or 32M."""
EXIT_STATUSES = """\
exit status: 0 nothing fails under --fail-on; 1 something does; 2 the job could
not be done in full; 130 Ctrl-C; 141 stdout was closed; 143 SIGTERM"""
COLOURS = {"broken": 31, "unverified": 33, "ok": 32}


class ArgumentParser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(
            usage="%(prog)s [options] TARGET...",
            description=EXAMPLES,
            epilog=EXIT_STATUSES,
            formatter_class=functools.partial(
                argparse.RawDescriptionHelpFormatter, max_help_position=32, width=100
            ),
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self.add_argument("targets", nargs="*", help=argparse.SUPPRESS)
        self.add_argument("--version", action="version", version=f"linkcheck {__version__}")
        group = functools.cache(self.add_argument_group)
        for name, option in OPTIONS.items():
            settings: dict[str, Any] = {"dest": name, "help": option.help}
            if not option.metavar:
                settings["action"] = "store_true" if option.convert is switch else "count"
            else:
                settings["action"] = "append" if option.repeats else "store"
                settings["metavar"] = option.metavar.removesuffix("...")
                settings["help"] += f" (default: {option.default})" if option.default else ""
            flags = sorted([flag_of(name), *option.aliases], key=lambda flag: flag[1] == "-")
            group(option.group).add_argument(*flags, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse_arguments(arguments: Sequence[str]) -> tuple[list[str], Options]:
    # argparse's mixing of options and targets mishandles `--` in some versions.
    split = arguments.index("--") if "--" in arguments else len(arguments)
    namespace, unknown = ArgumentParser().parse_known_intermixed_args(arguments[:split])
    given = vars(namespace)
    if unknown:  # Only the name is repeated, since the value may be a secret.
        name = unknown[0].partition("=")[0] if unknown[0].startswith("--") else unknown[0][:2]
        raise UsageError(f"unknown option {name}; see --help")
    typed = [*given.pop("targets", ()), *arguments[split + 1 :]]
    options = load_options({"config": os.environ.get("LINKCHECK_CONFIG") or None, **given})
    if "-" in typed:
        with failing_as("cannot read targets from stdin"):
            listed = listed_targets(text_of(sys.stdin.buffer.read()))
        typed = [name for target in typed for name in (listed if target == "-" else [target])]
    return typed, options


class ClosedPipe(Exception):
    """Nobody reads stdout any more."""


class Terminal:
    """stdout for data and stderr for people, with a progress line that keeps out of their way."""

    def __init__(self) -> None:
        # The older Windows console prints escape sequences instead of obeying them.
        old_console = os.name == "nt" and "WT_SESSION" not in os.environ
        capable = os.environ.get("TERM") != "dumb" and not old_console
        colour = capable and not os.environ.get("NO_COLOR")
        self.live = capable and sys.stderr.isatty()
        self.colours_stdout = colour and sys.stdout.isatty()
        self.colours_stderr = colour and self.live
        self.showing_progress = self.writing = False

    def data(self, data: bytes) -> None:
        self.clear()
        try:
            self.put(sys.stdout.buffer, data)
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EINVAL):  # Windows gives the latter.
                raise ClosedPipe from None
            raise UsageError(f"cannot write to stdout: {error.strerror}") from None

    def say(self, *lines: str) -> None:
        self.clear()
        self.write("".join(f"{line}\n" for line in lines))

    def error(self, message: str) -> None:
        label = painted("error:", "broken") if self.colours_stderr else "error:"
        self.say(f"linkcheck: {label} {printable(message)}")

    def progress(self, line: str) -> None:
        with contextlib.suppress(OSError):  # The run goes on when its terminal has gone.
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            self.write(f"\r{line[: width - 1]}\x1b[K")
            self.showing_progress = True

    def clear(self) -> None:
        if self.showing_progress:
            self.showing_progress = False
            self.write("\r\x1b[K")

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # There is nowhere left to complain.
            self.put(sys.stderr, text)

    def put(self, stream: IO[Any], content: str | bytes) -> None:
        self.writing = True
        try:
            stream.write(content)
            stream.flush()
        finally:
            self.writing = False


def painted(text: str, verdict: str) -> str:
    return f"\x1b[{COLOURS[verdict]}m{text}\x1b[0m"


class LogLines(logging.Handler):
    """Shows the log on stderr, less the problems and statistics that are there already."""

    def __init__(self, terminal: Terminal) -> None:
        super().__init__()
        self.terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING and not hasattr(record, "summary"):
            self.terminal.say(record.getMessage())


class Presenter(Watcher):
    """Shows a run to the user of the command."""

    def __init__(self, run: Run, terminal: Terminal) -> None:
        self.run, self.options, self.terminal = run, run.options, terminal
        # With a file or an address, the report is printed only after it has been delivered.
        self.prints = not (self.options.output or self.options.address)
        self.format = format_of(self.options)
        self.said: set[str] = set()
        self.broken = self.signal = 0
        self.mailing = False
        self.began = self.last_progress = time.monotonic()
        if self.options.verbose:
            run.log.addHandler(LogLines(terminal))

    def listen_for_signals(self) -> None:
        for number in signal.SIGINT, signal.SIGTERM:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self.interrupt)

    def interrupt(self, number: int, _: object) -> None:
        """The first signal asks for what is known. A second one does not wait for it."""
        impatient = self.interrupted or self.mailing
        self.interrupted, self.signal = True, number
        if impatient:
            raise KeyboardInterrupt
        if sys.platform != "win32":
            signal.signal(signal.SIGALRM, self.leave_if_stuck)
            signal.setitimer(signal.ITIMER_REAL, 0.7, 0.7)

    def leave_if_stuck(self, *_: object) -> None:
        if self.terminal.writing:  # Into a pipe that nobody reads.
            os._exit(128 + self.signal)

    def found(self, result: Result) -> None:
        if not (result.needs_attention or self.options.report_type == "all"):
            return
        self.broken += result.verdict == "broken"
        # Whether a baseline excuses a link is known only with all of its places.
        excusable = self.run.baseline and result.needs_attention
        if self.options.when == "always" and not excusable:
            self.show(result)

    def show(self, result: Result) -> None:
        line = status_line(result, self.options.report_type)
        if line and self.prints and self.format == "lines" and self.is_news(line):
            label, _, rest = line.partition(":")
            label = painted(label, result.verdict) if self.terminal.colours_stdout else label
            self.terminal.data(encoded([f"{label}:{rest}"], self.options))
        if (result.verdict == "broken" or result.fails) and not status_line(result, "errors"):
            detail = f" ({result.detail})" if result.detail else ""
            if self.is_news(message := f"{result.url} - {result.reason or 'redirect'}{detail}"):
                self.terminal.error(message)

    def is_news(self, line: str) -> bool:
        known = line in self.said
        self.said.add(line)
        return not known

    def tick(self, done: int, queued: int) -> None:
        now, live = time.monotonic(), self.terminal.live
        if self.options.quiet or not (live or self.options.progress):
            return
        if live or now - self.last_progress >= 2 or self.last_progress == self.began:
            self.last_progress, rate = now, done / (now - self.began)
            line = f"{done} done, {queued} queued, {self.broken} broken, {rate:.0f}/s"
            (self.terminal.progress if live else self.terminal.say)(line)

    def conclude(self, report: Report) -> int:
        """Deliver the report, printing it if it cannot go where it should, and give the status."""
        trouble = None
        try:
            self.mailing = bool(self.options.address) and not self.interrupted
            self.run.deliver(report, self.mailing)
        except (UsageError, KeyboardInterrupt) as error:
            trouble = str(error) or "interrupted before the report was delivered"
        self.mailing = False
        unsent = self.interrupted and self.options.address
        self.prints |= bool(self.options.console or trouble or unsent)
        if report.is_due:
            self.present(report)
        for message in filter(None, (report.shortfall, trouble)):
            self.terminal.error(message)
        if self.signal:
            return 128 + self.signal
        return 2 if trouble else report.exit_status

    def present(self, report: Report) -> None:
        for result in report.listed() or report.problems:
            self.show(result)
        printed = self.format if self.prints else "lines"
        if printed != "lines":
            self.terminal.data(render(report))
        if not self.options.quiet and printed != "plain":
            places = places_to_fix(report) if printed == "lines" else ()
            self.terminal.say(*places, *report.statistics())


def main(arguments: Sequence[str]) -> int:
    terminal = Terminal()
    try:
        with Run(*parse_arguments(arguments), is_command=True) as run:
            presenter = Presenter(run, terminal)
            presenter.listen_for_signals()
            return presenter.conclude(run.check(presenter))
    except UsageError as error:
        terminal.error(str(error))
        return 2
    except ClosedPipe:
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception:  # Our own bug must not exit with 1, which says that links are broken.
        terminal.say(traceback.format_exc() + "linkcheck: error: this is a bug in linkcheck")
        return 2
    finally:
        terminal.clear()


def command() -> NoReturn:
    """The entry point, which has the process to itself."""
    gc.set_threshold(100_000, 100)  # A crawl makes millions of objects and next to no cycles.
    for name in "stdin", "stdout", "stderr":
        if getattr(sys, name) is None:  # The caller has closed it.
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r+"))
    if sys.argv[1:] == [HELPER_FLAG]:
        serve_as_helper(sys.stdin.buffer, sys.stdout.buffer)
    # A normal exit would wait for blocked workers, and free those objects one by one.
    os._exit(main(sys.argv[1:]))


if __name__ == "__main__":
    command()
