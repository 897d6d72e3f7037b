#!/usr/bin/env python3
"""Find the dead links of a web site, a directory of HTML, or Markdown files.

    linkcheck.py https://example.com -r         report = linkcheck.crawl("https://example.com")

Facts are collected first and judged afterwards:

    targets -> Crawler (one thread, owns all state) -> Job -> worker: fetch and extract
                  ^                                                |
                  +------------------- Response <------------------+
    Findings -> Results -> strict -> baseline -> hints -> history -> Report -> formats -> delivery

A new verdict starts at REASONS, a new kind of file at EXTRACTORS, and a new format at FORMATS.
Each section has one job and uses only the sections above it:

  What everything shares
    Text              bytes to text, and text for people
    Options           every option, declared once for flags, config keys and keywords
    Records           what passes between the sections
    URLs              kinds of link, and resolving as the WHATWG URL standard does
    Actions           addresses that act when they are requested with a login
    Targets           what the user typed, as start URLs and paths
  Reading
    CSS               links in stylesheets
    HTML              the streaming link extractor
    Markdown          links and heading anchors, as GitHub renders them
    Other documents   MDX, a generator's Markdown, notebooks and plain text
    Sitemaps          the URLs that a sitemap lists
    Robots            robots.txt, by RFC 9309
    Bodies            the charset, the compression and the size of a body
    Surveys           what a page says about itself: an error, a shell for scripts, a login
    Pages             from a body to a Page of absolute links
  The disk
    Files             which files there are, and which to check
    Generators        the source page that a route means
    Serving files     answering Jobs as a static host or GitHub would
    Display           links and pages as they are shown, without secrets
    Writing           files that are written whole or not at all
    Rewriting         new addresses in a document, with no other change
    Mirror            naming, cleaning and saving a site's files
    Converting links  a mirror that browses from disk
  The network
    Access            who is sent which password, header and cookie
    Connections       pooled connections with deadlines, as a urllib handler
    Fetching          from one Job to one Response
    Signing in        filling in a login form
    Workers           the thread pool and helper processes
    Politeness        when each host is asked, and asked again
  Crawling
    Store             facts kept between runs, in SQLite
    Scope             what is internal, skipped or followed
    Families          telling an endless site from a large one
    Answers           the Response to each Job, asked for only once
    Navigation        from a link, hop by hop, to a Chain
    Verdicts          from a Chain to a Result
    Crawl             from pages to links to pages
    Phases            the steps of a crawl, and the loop that drives them
  Reporting
    Findings          results with their places, read off the finished crawl
    Completeness      why a run did not do its job in full
    Baselines         known problems that do not fail a run
    Hints             what a dead link probably meant
    Report            the results and their statistics, and whether they pass
    History           what is new, still broken or fixed
    Formats           the Report as text
    Patch             the Report as a diff
    Review page       the Report as HTML
    E-mail            the Report as a message
    Runs              one run from start to end, and the Python API
    Command           arguments, the terminal, signals and the exit status

A script is compiled at every start, so modules that only some runs need are imported late.
"""

from __future__ import annotations

import argparse
import base64
import bisect
import codecs
import contextlib
import copy
import enum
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
from urllib.parse import quote, unquote, unquote_plus, unquote_to_bytes, urlencode

if TYPE_CHECKING:
    import ssl
    from email.message import EmailMessage

__all__ = ["Report", "Result", "Source", "UsageError", "check", "crawl", "crawl_with_options"]
__version__ = "2.0.0"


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


def text_of(data: bytes, codec: str | None = None) -> str:
    mark = byte_order_mark(data)
    return "".join(decoded([data[len(mark) :]], BYTE_ORDER_MARKS.get(mark, codec)))


def printable(text: str) -> str:
    """Return text on one line, with nothing in it that could steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def first_of(names: Sequence[str], most: int = 1) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return printable(", ".join(names[:most])) + more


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
FORMAT_NAMES = "lines", "plain", "json", "csv", "junit", "github", "markdown", "html", "patch"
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
    max_variants: int = crawling(
        "N", "leave a family of URLs once N pages brought nothing new", whole(1), "100"
    )
    max_time: float = crawling("TIME", "stop after this long; 0 never does", duration, "0")
    max_page_size: int = crawling("SIZE", "read no page larger than this, unpacked", size, "32M")

    threads: int = requests("-w --workers N", "the most requests in flight", whole(1, 1000), "512")
    per_host: int | None = requests(
        "N", "requests in flight to one host (default: 8, more if it keeps up)", whole(1, 1000)
    )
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

    username: str | None = access("-u NAME", "for --login, or else for Basic authentication")
    password: str | None = access("-p TEXT", "its password; also LINKCHECK_PASSWORD")
    header: tuple[tuple[str, str], ...] = access("-D TEXT...", "send 'Name: value'", header_field)
    cookies: str | None = access("FILE", "send the cookies of a Netscape cookies.txt")
    login: str | None = access("URL", "sign in through this page's form, with -u and -p")
    no_login_check: bool = access("", "the cookies are no login, so do not check it", switch)
    safe: tuple[re.Pattern[str], ...] = access(
        "REGEX...", "request matching links even if they look like actions", regex
    )
    ca_file: str | None = access("FILE", "trust these certificates beside the system's")
    client_cert: str | None = access("FILE", "PEM file with a client certificate and its key")
    insecure: bool = access("", "do not verify certificates", switch)

    root: str | None = local("DIR", "the directory that / means")
    site_url: str | None = local("URL", "where it is published; links to that are checked here")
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
    convert_links: bool = memory("", "make the mirror one that a browser opens from disk", switch)

    hosts: Mapping[str, dict[str, Any]]  # The config file's sections, by host or host:port.
    overrides: Mapping[str, Any]  # What was given outside that file, and so beats its sections.

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(DEFAULTS, **values)

    @property
    def has_session(self) -> bool:
        """Whether the run is signed in by cookies, which can expire without a word."""
        return bool(self.login or self.cookies or "Cookie" in dict(self.header))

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
    "convert_links": ("mirror",),
    "log_rotate": ("log",),
    "login": ("username",),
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


FORMAT_OF_EXTENSION = {
    ".txt": "plain",
    ".json": "json",
    ".csv": "csv",
    ".xml": "junit",
    ".md": "markdown",
    ".html": "html",
    ".htm": "html",
    ".patch": "patch",
    ".diff": "patch",
}


def format_of(options: Options) -> str:
    extension = os.path.splitext(options.output or "")[1].lower()
    fallback = "plain" if options.address else "lines"
    return options.format or FORMAT_OF_EXTENSION.get(extension, fallback)


# == Records =======================================================================================

# How much of a body is wanted. Each level includes those before it.
READ_NOTHING, READ_PAGE, READ_SITEMAP, READ_TEXT = range(4)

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
        # By a link's offset, the bounds of its address where Markdown's syntax stands around it.
        self.addresses: dict[int, tuple[int, int]] = {}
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

    def offsets_in(self, text: str) -> list[int]:
        starts = [0, *(match.end() for match in compiled("\n").finditer(text))]
        return [starts[line - 1] + column - 1 for line, column in zip(self.lines, self.columns)]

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
    DYNAMIC = "dynamic"  # A site generator adds to it.
    SCRIPT = "script"
    BLANK = "blank"  # It has no text.
    DRAWN = "drawn"  # It has scripts, next to no text, and no link to a page of its site.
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

    kind: str  # A key of EXTRACTORS, or text, urlset or sitemapindex.
    packed_links: str
    packed_places: bytes  # Every line, then every column.
    packed_markup: bytes  # Every tag, then every tag as written, then every text; or none.
    anchors: frozenset[str] = frozenset()
    sheets: Sequence[str] = ()  # Links that load a stylesheet.
    padded: Sequence[int] = ()  # Occurrences with white space around their value.
    rooted: Sequence[str] = ()  # In a file, the links that were written from the root.
    assets: Sequence[str] = ()  # Links that load a script, a style or an image; if surveyed.
    refresh: str | None = None  # Where it sends its readers on to.
    title: str = ""
    traits: Sequence[str] = ()
    fingerprints: Sequence[str] = ()  # Pages that say the same share one; if surveyed.
    text: str = ""  # The whole body, at READ_TEXT.

    @property
    def links(self) -> list[str]:
        """The absolute link of each occurrence."""
        return self.packed_links.split("\n") if self.packed_links else []


class Job(NamedTuple):
    """One request: a single hop of a link."""

    key: str  # The URL, and anything else that makes this another question.
    url: str
    read: int = READ_NOTHING
    survey: bool = False  # Look at what the page says, too, and not only at its links.
    method: str = "GET"
    save: bool = False
    stand_in: Sequence[str] = ()  # The fingerprints of a page that must not replace a saved one.
    cookie: str = ""
    condition: tuple[str, str] | None = None  # The header that asks "only if changed".
    body: bytes | None = None
    is_test: bool = False  # It tests the site, so its answer is neither counted nor stored.
    is_start: bool = False  # The cookies that its answer sets are wanted.


class Timing(NamedTuple):
    latency: float = 0.0  # Seconds from a request to the head of its answer.
    is_reused: bool = False  # Its connection had served before.


class Response(NamedTuple):
    """The facts about one hop. Judging them comes later."""

    status: int | None = None
    location: str | None = None
    page: Page | None = None
    covers: int = READ_TEXT  # Asking with a higher level than this would tell more.
    error: str | None = None  # A key of REASONS.
    detail: str = ""
    transient: bool = False
    retry_after: float = 0.0
    timing: Timing = Timing()
    cookies: Sequence[str] = ()
    condition: tuple[str, str] | None = None
    saved: int | None = None  # The size of the mirrored file.
    cached: bool = False  # An earlier run was told this, and this run has not asked.
    abandoned: bool = False  # Its host was given up before this had its chance.

    @property
    def is_page(self) -> bool:
        """Whether the body has links, be it read or not."""
        return bool(self.page) or self.covers == READ_NOTHING

    @property
    def retryable(self) -> bool:
        return self.transient or (self.status in (429, 502, 503, 504) and not self.error)

    def answers(self, job: Job) -> bool:
        """Say whether this tells all that the job wants to know."""
        page = self.page
        lacks_survey = job.survey and page and page.kind == "html" and not page.fingerprints
        return self.covers >= job.read and not lacks_survey


class Reason(NamedTuple):
    verdict: str
    remedy: str = ""  # For the statistics: the option that changes it.


# Why a link is not ok. A new verdict needs a row here, a Response that has it as its error or a
# rule in `judge`, and a sentence in EXPLANATIONS. `is_dead_url` says which have a line on stdout.
REASONS = {
    "status": Reason("broken"),
    "anchor": Reason("broken"),
    "soft-404": Reason("unverified", "the site answers so for any name"),
    "dns": Reason("broken"),
    "connect": Reason("broken"),
    "tls": Reason("broken"),
    "timeout": Reason("broken"),
    "protocol": Reason("broken"),
    "bad-url": Reason("broken"),
    "redirect-loop": Reason("broken"),
    "whitespace": Reason("broken"),
    "rate-limit": Reason("unverified", "--delay"),
    "refused": Reason("unverified", "--accept"),
    "login": Reason("unverified", "--login, --cookies"),
    "too-large": Reason("unverified", "--max-page-size"),
    "encoding": Reason("unverified", "the server ignores Accept-Encoding"),
    "trap": Reason("unverified", "--exclude"),
    "host-down": Reason("unverified", "--timeout, --resume"),
    "offline": Reason("unverified", "--external ignore"),
    "unbuilt": Reason("unverified", "the built site is the final word, so check that too"),
    "ignored": Reason("skipped", "--external"),
    "excluded": Reason("skipped", "--exclude, --include, --ignore"),
    "scheme": Reason("skipped", "not http or https"),
    "robots": Reason("skipped", "--robots, --external"),
    "action": Reason("skipped", "--safe"),
    "variant": Reason("skipped", "--max-variants"),
    "nofollow": Reason("skipped", "with a query, on a page marked so"),
    "template": Reason("skipped", "a generator fills it in"),
    "baseline": Reason("skipped", "--baseline"),
}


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
PLAIN_URL = re.compile(
    r"(?a)https?://[-a-z0-9.]{1,200}\.[a-z]{2,20}(?:/(?!\.)[-\w.~]{0,200}){1,30}"
)
AUTHORITY = re.compile(r"[/\\]*([^/\\?]*)")
UNSAFE = re.compile(r"[^!-~]+")
UNSAFE_IN_PATH = re.compile(r"[^!$-;=@-\]_a-z|~]+")
UNSAFE_IN_QUERY = re.compile(r"[^!$-&(-;=?-~]+")
UNSAFE_IN_FRAGMENT = re.compile(r"[^!#-;=?-_a-~]+")
SAFE_IN_FRAGMENT = UNSAFE_IN_FRAGMENT.sub("", bytes(range(128)).decode()).encode()
DATE = re.compile(r"(?<!\d)(?:19|2[01])\d\d(?:\d{2}|\d{4}|(?:[-/_]W?\d\d?){1,2})?(?!\d)")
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
    # The two commonest forms, as the rest would resolve them several times more slowly.
    if PLAIN_PATH.fullmatch(address) and base.endswith("/") and "?" not in base:
        return base + address
    if PLAIN_URL.fullmatch(address):
        return address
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


def directory_of(link: str) -> str:
    return link[: link.partition("?")[0].rfind("/") + 1]


def under(url: str, prefix: str) -> str | None:
    """Return what follows a prefix that ends with a slash, be the URL http or https."""
    address, mark, query = url.partition("://")[2].partition("?")
    prefix = prefix.partition("://")[2]
    if is_web(url) and (address + "/").startswith(prefix):
        return address[len(prefix) :] + mark + query
    return None


def is_family_member(url: str) -> bool:
    """Say whether a URL has a query or a date, in which endlessly many others may differ."""
    return "?" in url or ";" in url or bool(DATE.search(url, url.find("/", 8)))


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
# These act on a name at the other end of a path, as in /subscribe/Guide or /people/ann/follow.
SWITCHES = word_set("""
    activate approve bookmark disable dismiss edit enable favorite favourite follow like lock modify
    patrol pin rename reopen star subscribe suspend toggle unblock unlock unpin unstar vote
""")
# These are also the names of ordinary pages, so they count only with an id or a query.
OTHER_VERBS = SWITCHES | word_set("""
    accept add apply archive assign block buy cancel checkout clear clone close confirm copy create
    decline deny drop duplicate empty execute flag flush hide install invite join kill leave mark
    merge move pay prune publish rebuild refund regenerate reject resend reset restart restore retry
    run save send set spam start stop submit switch sync truncate update upgrade watch
""")
# In an administration area, opening the form for something new may already create it.
ADMIN_WORDS = word_set("new editor customize compose cron import export setup repair")
ADMIN_AREAS = word_set("acp adm admin admincp administration administrator backend manage wpadmin")
SETTINGS_AREAS = word_set("settings preferences prefs")
# What follows one of these is something to read, or a person, whatever it is called.
MANUAL_FOLDERS = word_set("""
    commands doc docs documentation faq guide guides help howto manual reference support tutorial
    wiki
""")
TOPIC_FOLDERS = MANUAL_FOLDERS | word_set("author blog category tag tags topics user users")
VIEW_KEYS = word_set("hl lang language locale order page paged sort v ver version")
TEXT_KEYS = word_set("title id q s query search tag term name page category")
COMMAND_KEYS = word_set("action do act op cmd command task operation")
MODE_KEYS = word_set("a f fn func function method mode step")  # These only sometimes hold commands.
READING_COMMANDS = word_set("""
    backlink browse compare detail details diff display download feed get help history home index
    info list login media pages print raw read recent render revision revisions rss search serve
    show view
""")
ASSET_ENDINGS = word_set("avif css eot gif ico jpeg jpg js mjs otf png svg ttf webp woff woff2")

SIGN_OUT = (
    r"(?:log|sign) ?(?:out|off)|(?:end|destroy|close) ?session|sessions? ?(?:end|destroy)"
    r"|abmelden|ausloggen|d[eé]connexion|se d[eé]connecter|cerrar sesi[oó]n|uitloggen"
)
SPECIAL = r"e?sp[eé][cz]\w+"  # The namespace of MediaWiki's commands, in many languages.
SIGN_IN = r"(?:wp |service ?|(?:special )?user ?)?(?:log|sign) ?(?:in|on)|sso"
JOINED_VERB = (
    r"^(?:(?:delete|remove|destroy)(?=[a-z]{4})|del(?=post|user|item|msg|file|comment|row))"
)
TOKEN_KEY = (
    r"(?<!page)(?<!next)token|nonce|[cx]srf|sectok|(?:sess|post|form)key|^hash$|^[\da-f]{32}$"
)


def words_of(name: str) -> list[str]:
    """Split `deleteUser.php` or `deleteuser` into `delete` and `user`."""
    stem = compiled(r"\.(?:php\d?|[sx]?html?|as[ph]x?|jspa?|cgi|pl|py|do|action)$").sub("", name)
    stem = compiled(JOINED_VERB).sub(r"\g<0> ", stem)
    return [word.lower() for word in compiled(r"[A-Z]+(?![a-z])|[^\W_][^\W_A-Z]*").findall(stem)]


def phrase_of(name: str) -> str:
    return " ".join(words_of(name))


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
    return bool(compiled(SIGN_IN).fullmatch(phrase_of(name)))


def signs_out(url: str) -> bool:
    segments = segments_of(url)[: -1 if is_asset(url) else None]
    names = [*segments, " ".join(segments[-2:]), *itertools.chain(*parameters_of(url))]
    return any(map(says_sign_out, names))


def offers_sign_out(url: str) -> bool:
    """`signs_out` errs toward holding a link back. This errs the other way, for use as proof."""
    segments = segments_of(url)
    commands = (pair for pair in parameters_of(url) if pair[0] not in TEXT_KEYS or ":" in pair[1])
    names = [*segments[-1:], " ".join(segments[-2:]), *itertools.chain(*commands)]
    exact = compiled(rf"(?:{SPECIAL} )?(?:(?:user|customer|do|wp) ?)?(?:{SIGN_OUT})")
    return any(exact.fullmatch(phrase_of(name)) for name in names) and not is_article(url)


def is_article(address: str) -> bool:
    """Say whether an address is that of a manual's page, or of a wiki's such as `howto:logout`."""
    *folders, name = segments_of(address) or [""]
    if any(value not in READING_COMMANDS for _, value in parameters_of(address)):
        return False
    if ":" not in name:
        return not MANUAL_FOLDERS.isdisjoint(folders[-1:])
    in_namespace = compiled(rf"(?i)(?!{SPECIAL}:|javascript:)(?:\w+:)+([-\w]+)").fullmatch(name)
    return bool(in_namespace and says_sign_out(in_namespace[1]))


def signs_in(url: str) -> bool:
    names = [*segments_of(url)[-1:], *(value for _, value in parameters_of(url))]
    return not is_asset(url) and any(map(says_sign_in, names))


def admin_area(url: str) -> str | None:
    """Return the URL's part up to the name of an administration area, if it is in one."""
    segments = segments_of(url)
    for index, segment in enumerate(segments):
        name, before = "".join(words_of(segment)), [each.lower() for each in segments[:index]]
        is_manual = MANUAL_FOLDERS.intersection(before) or segment.endswith(".html")
        is_topic = TOPIC_FOLDERS.intersection(before[-1:]) and segment.isalpha()
        if (name in ADMIN_AREAS and not is_topic) or (name in SETTINGS_AREAS and not is_manual):
            return "/".join([site_of(url), *segments[: index + 1]])
    return None


def parameter_acts(key: str, value: str) -> bool:
    key_words = words_of(key)
    name = "".join(key_words)
    if compiled(TOKEN_KEY).search(name):
        return bool(value)
    if key_words and (name.rstrip("0123456789") in COMMAND_KEYS or key_words[-1] == "action"):
        return command_acts(words_of(value))
    if "/" in value:  # A route, as in ?r=post/delete.
        return path_acts(value.split("/"), has_query=True)
    value_words = [] if name in TEXT_KEYS else words_of(value)
    if name in MODE_KEYS and has_verb(value_words):
        return True
    commands = key_words + (value_words if len(value_words) <= 3 else [])
    is_verb = name in OTHER_VERBS and name not in ("start", "archive")  # Those two select pages.
    return is_verb or not DESTRUCTIVE_VERBS.isdisjoint(commands)


def has_verb(words: Collection[str]) -> bool:
    return not (DESTRUCTIVE_VERBS.isdisjoint(words) and OTHER_VERBS.isdisjoint(words))


def command_acts(words: list[str]) -> bool:
    """What is known to be a command must be plainly reading."""
    return bool(words) and (READING_COMMANDS.isdisjoint(words) or has_verb(words))


def marked_segment_acts(segment: str) -> bool:
    """Where any path may be a page's name, commands have a mark: `+modify`, `@@edit`, `_move`."""
    if not segment.startswith(("+", "@@", "_")):
        return False
    words = list(filter(str.isalpha, words_of(segment)))
    if segment.startswith("_"):  # Folders of files have it too, as `_static` has.
        return has_verb(words) or not (ADMIN_WORDS | SETTINGS_AREAS).isdisjoint(words)
    return command_acts(words)


def acts_on_name(segments: list[str]) -> bool:
    """Say whether a path has a command for a page or a person that it names, with no id."""
    if not segments or segments[-1].endswith((".html", ".htm")):
        return False
    first, last = segments[0], segments[-1]
    is_topic = MANUAL_FOLDERS.intersection(segments) or TOPIC_FOLDERS.intersection(segments[-2:])
    is_switch = (len(segments) > 1 and first in SWITCHES) or (
        len(segments) > 2 and last in SWITCHES
    )
    return (is_switch and not is_topic) or any(map(marked_segment_acts, segments))


def path_acts(segments: list[str], has_query: bool) -> bool:
    """Say whether a path holds a verb and something for it to act on."""
    undated, dates = compiled(r"/(?:19|20)\d\d(?:/\d\d){1,2}(?=/)").subn(
        "", "/" + "/".join(segments)
    )
    has_id = has_query or compiled(r"(?i)/(?:\d+|(?=[a-f-]*\d)[\da-f-]{8,})(?:/|$)").search(undated)
    for index, segment in enumerate(segments):
        words, before = words_of(segment), [name.lower() for name in segments[:index]]
        if not 0 < len(words) <= 3:  # A longer name is an article's.
            continue
        ends = [words[0], words[-1]]
        is_slug = "-" in segment and "." not in segment  # As in /12/apple-watch.
        if has_id and has_verb(ends[:1] if is_slug else ends):
            return True
        if DESTRUCTIVE_VERBS.isdisjoint(ends):
            continue
        # With no id, the object is a name after the verb or before it.
        is_text = dates or segment.endswith((".html", ".htm")) or MANUAL_FOLDERS & set(before)
        is_topic = is_text or TOPIC_FOLDERS.intersection(before[-1:])
        follows_object = len(before) >= min(2, len(words)) and not is_topic
        if has_id or follows_object or index < len(segments) - 1:
            return True
    return False


def looks_like_action(url: str, start_urls: Collection[str]) -> bool:
    parameters, segments = parameters_of(url), segments_of(url)
    if signs_out(url) or any(itertools.starmap(parameter_acts, parameters)):
        return True
    if is_asset(url):
        # An icon is often named for a verb, but a script so named may be the action itself.
        name = (
            segments[-1].removesuffix(".js") if segments[-2:-1] and segments[-2].isdigit() else ""
        )
        return path_acts([*segments[:-1], name if "." not in name else ""], has_query=False)
    if url.partition("?")[0] in start_urls:  # Another view of a page that the user asked for.
        return False
    if acts_on_name(segments):
        return True
    if area := admin_area(url):
        words = [word for segment in segments for word in words_of(segment)]
        may_act = has_verb(words) or not ADMIN_WORDS.isdisjoint(words)
        return may_act or area not in map(admin_area, start_urls)
    if compiled(r"\.(?:md|rst|txt|pdf)$").search(url.partition("?")[0]):  # A document's own name.
        segments[-1] = ""
    objects = {key for key, _ in parameters} - VIEW_KEYS - COMMAND_KEYS
    return path_acts(segments, has_query=bool(objects))


def locks_page(url: str) -> bool:
    """Opening a wiki's editor locks the page, even for a visitor without a login."""
    return "do=edit" in url and ("do", "edit") in parameters_of(url)


# == Targets =======================================================================================

FILE_KINDS = {
    **dict.fromkeys((".html", ".htm", ".shtml"), "html"),
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    **dict.fromkeys((".rst", ".adoc", ".asciidoc"), "prose"),
    ".mdx": "mdx",
    ".ipynb": "notebook",
    ".xhtml": "xhtml",
    ".css": "css",
}
MARKDOWN_KINDS = "markdown", "mdx", "notebook"
SITEMAP_ENDINGS = ".xml", ".xml.gz"


def file_kind(path: str) -> str | None:
    return FILE_KINDS.get(path[path.rfind(".") :].lower())


class Targets:
    """What the user asked to check."""

    def __init__(self, typed: Iterable[str]) -> None:
        self.links: list[str] = []  # Start URLs, with their fragments.
        self.paths: list[str] = []
        self.logins: dict[str, tuple[str, str]] = {}  # From `user:password@`, by origin.
        self.secrets: set[tuple[str, str]] = set()  # The keys and values of tokens in queries.
        for target in typed:
            if os.path.exists(target):
                self.add_path(target)
            elif target[:5].lower() == "file:":
                self.add_path(urllib.request.url2pathname(re.sub("^//[^/]*", "", target[5:])))
            else:
                self.add_url(with_scheme(trim(target)))
        if not self.links and not self.paths:
            raise UsageError("nothing to check: give a URL, a file or a directory")

    def add_path(self, path: str) -> None:
        if not os.path.exists(path):
            raise UsageError(f"{path}: no such file or directory")
        if not (os.path.isdir(path) or file_kind(path) or path.endswith(SITEMAP_ENDINGS)):
            if not os.path.isfile(path):
                raise UsageError(f"{path} is no regular file; for a list of targets use - <FILE")
            with failing_as(f"cannot read {path}"), open(path, "rb") as file:
                head = file.read(1024)
            if b"\0" in head and not byte_order_mark(head):
                raise UsageError(f"{path} is not text")
        self.paths.append(path)

    def add_url(self, typed: str) -> None:
        address, _, fragment = typed.partition("#")
        url = resolve(address)
        if not is_web(url):
            raise UsageError(
                f"{re.sub('//.*@', '//', typed).partition('?')[0]!r} is no valid http or https URL"
            )
        if match := re.match(r"\w+:/*([^/\\?]+)@", address):
            name, _, password = match[1].partition(":")
            self.logins[origin_of(url)] = unquote(name), unquote(password)
        self.secrets.update(secret_parameters(url))
        self.links.append(f"{url}#{escape(fragment, UNSAFE_IN_FRAGMENT)}" if fragment else url)


def secret_parameters(url: str) -> list[tuple[str, str]]:
    endings = "token|key|secret|pass|password|pwd|auth|sig|signature|nonce|session|sid|jwt|bypass"
    return re.findall(rf"(?i)[?&;]([\w.%-]*(?:{endings}|credential))=([^&;]+)", url)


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
NOTABLE_TAGS = {*LINK_ATTRIBUTES, *RAW_TEXT, "base", "svg", "template"}
SPACE = " \t\n\f\r"

# This marks a repeat that gains nothing by backtracking. Saying so is a fifth faster, where Python
# has sound possessive repeats.
POSSESSIVE = "+" if sys.version_info >= (3, 11, 5) else ""

# Any tag, as the HTML standard delimits it.
TAG_NAME = re.compile(rf"<(/?[a-zA-Z][^{SPACE}/>]*)")
ATTRIBUTE = (
    rf"([^{SPACE}/>][^{SPACE}/>=]*)"
    rf"""(?:[{SPACE}]*=[{SPACE}]*("[^"]*"?|'[^']*'?|[^{SPACE}>]*))?"""
)
SOME_ATTRIBUTES = rf"[{SPACE}/]*(?:{ATTRIBUTE}[{SPACE}/]*){{0,64}}{POSSESSIVE}"
TAG_OPENING = re.compile(TAG_NAME.pattern + SOME_ATTRIBUTES)
SCRIPT_MARKS = rf"(?ai)<!(?=--)|-->|</?script[{SPACE}/>]"
LINK_TEXT = r"[^<]{0,300}(?:<(?!/?[aA][\s>])[^<]{0,300}){0,12}"
LINK_TEXT_REACH = 4000  # More than LINK_TEXT can look ahead.

# The first tier. It knows only plainly written markup, and stops at anything else.
DULL_NAME = rf"(?!(?:{'|'.join(sorted(NOTABLE_TAGS))})[ \t\n/>])[a-z][-a-z0-9]*{POSSESSIVE}"
DULL_ATTRIBUTES = rf"""(?:[ \t\n]+{POSSESSIVE}(?:
      class="[^"]*"
    | (?!id\b|style|href\b|name|xlink|background|data-(?:turbo-)?method)[a-z][-a-z0-9]*{POSSESSIVE}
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
          | !--[^>]*{POSSESSIVE}>(?<=-->)
        ) [^<]*{POSSESSIVE} ){{0,500}}{POSSESSIVE}
    (?:   (<a{DULL_ATTRIBUTES}[ \t\n]+href{CAPTURED_VALUE}{DULL_END}) (?=(%s))
        | <(?:(?:a|{DULL_NAME}){DULL_ATTRIBUTES}[ \t\n]+id|a\ name){CAPTURED_VALUE}
          (?:\ (?:id|name)="\4"|) {DULL_END}  # Many generators give the same name twice.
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


def is_prompt(refresh: str) -> bool:
    """Say whether a refresh makes its page a mere stub, and is no time-out for idle readers."""
    return bool(re.match(r"\s*0*\d(?!\d)", refresh))


class Element(NamedTuple):
    """What a start tag means for us."""

    tag: str
    attributes: dict[str, str]
    links: list[tuple[str, str]]  # The tag that each counts under, and its value.
    anchors: list[str]
    traits: list[str]


def is_refresh(attributes: dict[str, str]) -> bool:
    return attributes.get("http-equiv", "").lower() == "refresh"


def link_attributes(tag: str, attributes: dict[str, str]) -> Sequence[str]:
    """Return the names of the attributes in which a browser would find URLs to load or offer."""
    method = attributes.get("data-method") or attributes.get("data-turbo-method", "")
    if tag in TAGS_WITH_BACKGROUND:
        return ("background",)
    if tag == "meta":
        name = attributes.get("property") or attributes.get("name", "")
        has_links = is_refresh(attributes) or name.lower() in PREVIEW_IMAGES
    elif tag == "input":
        has_links = attributes.get("type", "").lower() == "image"
    elif tag == "link":
        relations = attributes.get("rel", "").lower().split()
        has_links = not (relations and NO_LINK_RELATIONS.issuperset(relations))
    else:
        # A script sends such a link as a form, and a server may take a GET for that.
        has_links = method.lower() not in ("post", "put", "patch", "delete")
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
    is_password = tag == "input" and attributes.get("type", "").lower() == "password"
    if tag == "script":
        yield Trait.SCRIPT
    if is_robots and says_nofollow(attributes.get("content", "")):
        yield Trait.NOFOLLOW
    if is_password and not changes_password(attributes):
        yield Trait.SIGN_IN


def changes_password(attributes: dict[str, str]) -> bool:
    is_telling = compiled(r"(?:old|new|confirm|repeat)(?:pass|pw|$)").match
    is_named_so = any(map(is_telling, words_of(attributes.get("name", ""))))
    return is_named_so or attributes.get("autocomplete") == "new-password"


def says_nofollow(directives: str) -> bool:
    return not {"nofollow", "none"}.isdisjoint(directives.lower().replace(",", " ").split())


def attribute_runs(text: str, start: int) -> list[int]:
    """Return the bounds of a tag's attributes, in runs. The last is at its `>`, if it has one."""
    bounds = [start]
    while bounds[-1] < len(text) and text[bounds[-1]] != ">":
        bounds.append(match_end(compiled(SOME_ATTRIBUTES), text, bounds[-1]))
    return bounds


class TagParser(HTMLParser):
    """Reads the attributes of one start tag."""

    # html.parser would misread these, so they pass through it percent-encoded.
    misread = re.compile(rf"[&%]|[^\S{SPACE}]|(?<==)=")

    def __init__(self, written: str, name_end: int) -> None:
        super().__init__()
        self.attributes: dict[str, str] = {}
        # Its patterns take memory for each attribute, so a huge tag is fed in parts.
        bounds = attribute_runs(written, name_end) if len(written) > 1000 else [name_end, -1]
        for start, end in zip(bounds, bounds[1:]):
            run = self.misread.sub(lambda match: quote(match[0]), written[start:end])
            self.feed(f"<tag {run}>")
            self.reset()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for name, value in attrs:  # Of two with one name, the first wins.
            value = unescape_attribute(unquote(value)) if value and "%" in value else value
            self.attributes.setdefault(name, value or "")


def parse_element(written: str) -> Element:
    name_end = match_end(TAG_NAME, written, 0)
    tag, attributes = written[1:name_end].lower(), TagParser(written, name_end).attributes
    naming = ("id", "name") if tag == "a" else ("id",)
    anchors = list({attributes[name]: None for name in naming if name in attributes})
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
        opening = TAG_OPENING.match(text, start)
        if not opening:
            end = non_tag_end(text, start, self.xml)
            return Markup("", start, end, end)
        name = opening[1].lower()
        end = opening.end() + 1
        if not text.startswith(">", end - 1):
            end = attribute_runs(text, end - 1)[-1] + 1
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


def elements_in(text: str) -> Iterator[Element]:
    """Yield every finished tag of a document, with its attributes."""
    for markup in Scanner().markup_in(text):
        if markup.name and markup.end <= len(text):
            yield element_of(text[markup.start : markup.end])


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
            self.links.anchors += element.anchors
            self.links.traits.update(element.traits)
            if element.links or element.tag == "iframe":
                self.take_links(element, markup, text)
            if element.tag in ("base", "title", "style"):
                self.take_content(element, markup, text)
        if markup.name == "template" and not markup.is_empty:
            is_shown = "shadowrootmode" in element.attributes and not self.open_templates
            self.open_templates += not is_shown

    def take_links(self, element: Element, markup: Markup, text: str) -> None:
        tag, attributes, links, *_ = element
        if "srcdoc" in attributes and tag == "iframe" and not self.nested:
            inner = LinkParser(nested=True).parse_fragment(attributes["srcdoc"])
            links = links + [link[1:3] for link in inner if not link[2].startswith("#")]
        if tag == "a":
            label = text[markup.end : match_end(compiled(LINK_TEXT), text, markup.end)]
        else:
            label = html.escape(attributes["alt"][:300]) if "alt" in attributes else ""
        written = text[markup.start : min(markup.end, markup.start + 1000)]
        self.found += [(markup.start, kind, value, written, label) for kind, value in links]
        if tag == "link" and "stylesheet" in attributes.get("rel", "").lower():
            self.links.sheets += [value for _, value in links]
        elif tag == "meta" and is_refresh(attributes) and is_prompt(attributes.get("content", "")):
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
    descriptions = (element.attributes.get("alt") for element in elements_in(markup))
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
# A line, the marks of its lists and quotes, and the start of what can only be words after them.
LINE_MARKS = r" {0,40}(?:(?:[-*+>]|\d{1,3}\.) {1,4}){0,3}"
LINE = rf"""(?m)^(({LINE_MARKS})([^\W\d_]|\[[^^\n]|[*`]{{1,2}}\w|[("@])?.*)"""
LABEL = r"\[((?:[^\[\]\\]|\\[\s\S]){0,999})\]"
TITLE = "|".join(
    rf"\{first}[^{first}{last}\\]*(?:\\[\s\S][^{first}{last}\\]*){{0,999}}\{last}"
    for first, last in ('""', "''", "()")
)
PLAIN_LINK = r"\[([^\[\]`<\\$]{0,300}|`[^\[\]`]{1,298}`)\]\(([^\0- ()<\\;]{0,600})\)"
CODE_SPAN = r"``[^\n]{1,1000}?``|`[^`\n]*`"
LINK_TAIL = rf"(?:\s+(?:{TITLE}))?\s*\)"
IMAGE = "\ufffc"  # Stands for one among a heading's words, and keeps the space beside it.
SPACE_IN_PLACEHOLDER = "\ue000"  # A real one would end the address that a template fills in.
BARE_REST = rf"[^\s<{SPACE_IN_PLACEHOLDER}]*"
ESCAPED = r"\\([!-/:-@\[-`{-~])"
# Each choice starts with a plain character, which lets the pattern engine skip all others.
INLINE_SPECIAL = (
    rf"{ESCAPED}|``*|<|!\[|\[|\]|\$|w(?<![^\s*_~(]w)ww\."
    r"|h(?<![a-zA-Z]h)ttps?://|H(?<![a-zA-Z]H)(?i:ttps?)://"
)
FORMULA = r"\$\$[^$]{1,5000}\$\$|(?<![^\s(])\$(?!\s)[^$`\n]{1,1000}(?<![\s\\])\$(?!\w)"
# The first line of an admonition or a tab, whose body is indented.
INDENTING_BLOCK = r""" {0,3}(?:!!!|\?\?\?\+?|===[!+]*) +["\w]"""
# MyST's directives that hold text, and the fences of those and of MDX that do.
TEXT_DIRECTIVES = (
    r"(?:admonition|attention|card|caution|container|danger|deprecated|div|dropdown|epigraph|error"
    r"|figure|grid|hint|image|important|list-table|margin|note|only|seealso|sidebar|tab|table|tip"
    r"|todo|toggle|topic|version[a-z]+|warning)\b"
)
TEXT_FENCE = rf" {{0,3}}(`{{3,}}|~{{3,}})(?:\{{{TEXT_DIRECTIVES}|mdx-code-block)"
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


class Dialect(NamedTuple):
    """How a document's Markdown differs from GitHub's."""

    is_source: bool = False  # A site generator reads it.
    is_mdx: bool = False  # JSX may stand anywhere, and indenting makes no code.


GITHUB = Dialect()


class Definition(NamedTuple):
    value: str
    start: int  # Of the address.
    end: int


class Block(NamedTuple):
    kind: str  # text, heading, html, or the first line of a fence
    offset: int
    text: str  # With the marks of quotes and lists blanked, so that offsets hold.


class BlockFinder:
    """Finds the blocks of a document that can hold links, and its link definitions."""

    def __init__(self, text: str, dialect: Dialect) -> None:
        self.dialect = dialect
        self.blocks: list[Block] = []
        self.definitions: dict[str, Definition] = {}
        self.containers: tuple[int, ...] = ()
        self.open_components = 0
        self.directives: list[str] = []  # The fence of each open one.
        self.kind = ""  # Of the open block: text, table, html, fence, or none.
        self.closer = ""  # What ends an open fence or block of HTML.
        self.lines: list[str] = []
        self.start = 0
        self.offset = match_end(compiled(FRONT_MATTER), text, 0)
        for line, marks, word in compiled(LINE).findall(text[self.offset :]) if text else ():
            is_plain = word or len(marks) == len(line)
            if is_plain and self.kind in ("", "text") and dialect is GITHUB:
                self.take_plain_line(line, marks, bool(word))
            else:
                self.take_line(line)
            self.offset += len(line) + 1
        self.close()

    def take_plain_line(self, line: str, marks: str, has_words: bool) -> None:
        """Most lines do just what the last one with the same marks did in the same state."""
        effect = line_effect(self.containers, self.kind, marks, has_words)
        if not effect:
            self.take_line(line)
            return
        self.containers, goes_on, blanks = effect
        if not goes_on:
            if self.lines:
                self.close()
            self.kind = "text" if has_words else ""
            self.start = self.offset
        if has_words:
            self.lines.append(blanks + line[len(blanks) :] if blanks else line)

    def take_line(self, line: str) -> None:
        if self.kind == "fence" and not self.containers and "```" not in line and "~~~" not in line:
            return
        wide = line.expandtabs(4).rstrip(" ")
        if self.dialect.is_mdx or self.open_components:
            wide = wide.lstrip(" ")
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
            self.containers = (*self.containers[:kept], *opened)[:DEEPEST_NESTING]
            continues = True
        if self.dialect is not GITHUB and self.take_extension(line, rest):
            return
        if not (continues and self.kind == "text" and self.take_underline(rest)):
            self.take_leaf(line, rest)

    def take_extension(self, line: str, rest: str) -> bool:
        """Take a line that opens or closes something whose body is text, however it is indented."""
        is_indenting = compiled(INDENTING_BLOCK).match(rest) or rest.startswith(":   ")
        is_component = compiled(r" {0,3}</?[A-Z][a-z]").match(rest)
        holds_markdown = compiled(r" {0,3}<\w[^>]*\bmarkdown\b").match(rest)
        is_jsx = self.dialect.is_mdx and compiled(r"</?(?!pre|script|style)[a-z]+\b").match(rest)
        if self.take_directive(line, rest):
            return True
        if not (is_indenting or is_component or holds_markdown or is_jsx):
            return False
        self.close()
        self.kind = "text"
        self.start = self.offset
        self.lines.append(line)
        if is_indenting and len(self.containers) < DEEPEST_NESTING:
            self.containers += (4,)
        elif is_component:
            opened = len(compiled(r"<[A-Z]").findall(rest)) - rest.count("/>")
            self.open_components = max(0, self.open_components + opened - rest.count("</"))
        return True

    def take_directive(self, line: str, rest: str) -> bool:
        if opening := compiled(TEXT_FENCE).match(rest):
            self.directives.append(opening[1])
        elif self.directives[-1:] == [rest.strip()]:
            self.directives.pop()
        else:
            return False
        self.close()
        self.take_fence_line(line)
        return True

    def take_fence_line(self, line: str) -> None:
        """Tildes stand for its backticks, which would be taken for a code span's."""
        self.blocks.append(Block("fence", self.offset, line.replace("`", "~")))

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
            self.kind = kind
            self.closer = closer
            self.start = self.offset
        if kind == "text":
            self.lines.append(line)
        elif kind == "html":
            self.take_html(line, rest)
        elif kind == "fence" and self.dialect.is_source:
            self.take_fence_line(line)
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
        cells = cells_of(line) if may_link(line) or self.dialect.is_source else ()
        self.blocks += [Block("text", offset + cell.start(), cell[0]) for cell in cells]

    def close(self, paragraph_as: str = "text") -> bool:
        """End the open block, and say whether it held anything but definitions."""
        kind, text = self.kind, "\n".join(self.lines)
        self.kind = ""
        self.lines = []
        start = self.take_definitions(text) if kind == "text" and "]:" in text else 0
        kind = paragraph_as if kind == "text" else kind
        if start < len(text) and (kind != "text" or may_link(text) or self.dialect.is_source):
            self.blocks.append(Block(kind, self.start + start, text[start:]))
        return start < len(text)

    def take_definitions(self, text: str) -> int:
        position = 0
        while label := compiled(rf"[ \t]*{LABEL}:\s*").match(text, position):
            value, end = destination_at(text, label.end()) or ("", label.end())
            tail = compiled(rf"(?:\s+(?:{TITLE}))?[ \t]*(?:\n|\Z)").match(text, end)
            if end == label.end() or not tail or not label[1].strip():
                break
            definition = Definition(value, self.start + label.end(), self.start + end)
            self.definitions.setdefault(label_key(label[1]), definition)
            position = tail.end()
        return position


@functools.lru_cache(maxsize=4096)
def line_effect(
    containers: tuple[int, ...], kind: str, marks: str, has_words: bool
) -> tuple[tuple[int, ...], bool, str] | None:
    """Try a plain line out. Return the containers after it, whether the open paragraph goes on,
    and what its marks become; or None if it turns out to be neither text nor blank.
    """
    if marks.strip() and not has_words:  # It may be a rule or an underline.
        return None
    trial = BlockFinder("", GITHUB)
    trial.containers, trial.kind, trial.lines = containers, kind, ["x"] * bool(kind)
    trial.take_line(marks + "x" * has_words)
    if has_words and trial.kind != "text":
        return None
    return trial.containers, len(trial.lines) > 1, "".join(trial.lines[-1:])[:-1]


def may_link(text: str, opener: str = "[") -> bool:
    return opener in text or "<" in text or "://" in text or "www." in text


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

    def __init__(self, block: Block, definitions: dict[str, Definition]) -> None:
        text = self.text = block.text
        self.offset = block.offset
        self.is_heading = block.kind == "heading"  # Only then do its words matter.
        self.definitions = definitions
        self.links: list[Found] = []
        self.addresses: dict[int, tuple[int, int]] = {}
        self.tags: list[tuple[int, int]] = []
        self.words: list[str] = []  # An underscore that cannot be emphasis is kept as NUL.
        self.brackets: list[Bracket] = []
        self.last_link = -1  # A link cannot hold another, so brackets before it are spent.
        self.unclosed: set[str] = set()
        self.code_marks: dict[int, deque[int]] = defaultdict(deque)
        for mark in compiled("``*").finditer(text) if "`" in text else ():
            self.code_marks[len(mark[0])].append(mark.start())
        special = compiled(INLINE_SPECIAL)
        position = 0
        while match := special.search(text, position):
            self.words.append(text[position : match.start()])
            position = INLINE_TAKERS.get(match[0][0], InlineFinder.take_bare)(self, *match.span())
        self.words.append(text[position:])

    def keep(self, literal: str, end: int) -> int:
        self.words.append(literal.replace("_", "\0").replace("&", "&amp;"))
        return end

    def add(self, tag: str, value: str, start: int, end: int, label: str = "") -> None:
        self.place(
            tag, value, self.offset + start, self.text[start : min(end, start + 1000)], label
        )

    def place(self, tag: str, value: str, offset: int, written: str, label: str) -> None:
        if value or tag == "a":
            value = value.replace("\\", "%5C")  # As rendered, so a browser takes it for no slash.
            self.links.append((offset, tag, value, written, label))

    def take_formula(self, start: int, end: int) -> int:
        formula = compiled(FORMULA).match(self.text, start)
        return self.keep(formula[0], formula.end()) if formula else end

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
            self.words += [IMAGE] if match[0][:4].lower() == "<img" else []
            return match.end()
        for opener, closer in ("<!--", "-->"), ("<?", "?>"), ("<![CDATA[", "]]>"):
            if self.text.startswith(opener, start) and closer not in self.unclosed:
                if (found := self.text.find(closer, start + 2)) >= 0:
                    return found + len(closer)
                self.unclosed.add(closer)
        return end

    def take_opener(self, start: int, end: int) -> int:
        plain = not self.is_heading and compiled(PLAIN_LINK).match(self.text, start)
        if not plain:
            self.brackets.append(Bracket(start, end - start == 2, len(self.links), len(self.words)))
            return end
        # This is what take_closer would find, for most links.
        offset = self.offset
        self.last_link = start
        self.addresses[offset + start] = offset + plain.start(2), offset + plain.end(2)
        self.links.append((offset + start, "a", plain[2], plain[0], plain[1]))
        return plain.end()

    def take_closer(self, start: int, end: int) -> int:
        if not self.brackets:
            return end
        opener = self.brackets.pop()
        if not opener.image and opener.start < self.last_link:
            return end
        inside = opener.start + 1 + opener.image
        label = self.text[inside : min(start, inside + 1000)]
        inline = self.inline_target(end)
        target = inline or self.defined_target(label, end)
        if not target:
            return end
        if opener.image:  # Its description is plain text, and no part of a heading's anchor.
            del self.links[opener.links_before :]
            self.words[opener.words_before :] = [IMAGE]
        else:
            self.last_link = opener.start
        (value, *address), end = target
        # A reference link is placed at its definition, since that is the line to fix.
        offset = self.offset + opener.start if inline else address[0]
        written = self.text[opener.start : min(end, opener.start + 1000)]
        self.addresses[offset] = address[0], address[1]
        self.place("img" if opener.image else "a", value, offset, written, label[:300])
        return end

    def inline_target(self, start: int) -> tuple[Definition, int] | None:
        opening = compiled(r"\(\s*").match(self.text, start)
        target = destination_at(self.text, opening.end()) if opening else None
        tail = target and compiled(LINK_TAIL).match(self.text, target[1])
        if not (opening and target and tail):
            return None
        address = self.offset + opening.end(), self.offset + target[1]
        return Definition(target[0], *address), tail.end()

    def defined_target(self, label: str, end: int) -> tuple[Definition, int] | None:
        if second := compiled(LABEL).match(self.text, end):
            label, end = second[1] or label, second.end()
        definition = self.definitions.get(label_key(label))
        return definition and (definition, end)

    def take_bare(self, start: int, end: int) -> int:
        """GitHub links a bare address, less the punctuation of the sentence around it."""
        host = compiled(r"\w[-\w.]{0,255}").match(self.text, end)
        if self.brackets or not host or "_" in "".join(host[0].rstrip("_.").split(".")[-2:]):
            return self.keep(self.text[start:end], end)
        address = trim_punctuation(
            self.text[start : match_end(compiled(BARE_REST), self.text, end)]
        )
        scheme = "http://" if address.startswith("www") else ""
        self.add("a", scheme + address, start, start + len(address))
        return self.keep(address, start + len(address))


INLINE_TAKERS = {
    "\\": InlineFinder.take_escape,
    "`": InlineFinder.take_code,
    "$": InlineFinder.take_formula,
    "<": InlineFinder.take_angle,
    "[": InlineFinder.take_opener,
    "!": InlineFinder.take_opener,
    "]": InlineFinder.take_closer,
}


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
    title = "".join(words).strip(" \t\n")[:1000]
    emphases = "_" in title
    while emphases:
        title, count = compiled(r"(?<!\w)(_+)(?=[^\s_])(.*?[^\s_])\1(?!\w)").subn(r"\2", title)
        emphases = count > 0
    title = unescape_attribute(compiled(r"\s*\n\s*").sub("", title).replace("\0", "_")).lower()
    return compiled(r"[^-a-z0-9 ]").sub(slug_character, title).replace(" ", "-")


def slug_character(match: re.Match[str]) -> str:
    category = unicodedata.category(match[0])
    stays = category[0] in "LM" or category in ("Nd", "Nl", "Pc") or match[0] in "\u200c\u200d"
    return match[0] if stays else ""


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


def html_heading_slugs(markup: str) -> Iterator[str]:
    for heading in compiled(r"(?is)<h([1-6])\b[^<>]*>(.{0,2000}?)</h\1").finditer(markup):
        words = compiled(r"(?i)<img\b[^<>]*>").sub(IMAGE, heading[2])
        yield heading_slug([html.escape(visible_text(words)).replace("_", "\0")])


def markdown_links(text: str) -> Links:
    return links_in_blocks(BlockFinder(text, GITHUB), text)


def links_in_blocks(document: BlockFinder, text: str, more: Iterable[Found] = ()) -> Links:
    parser = LinkParser()
    links = parser.links
    found = list(more)
    slugs = []
    opener = "[" if document.definitions else "]("  # Most brackets are only punctuation.
    for block in document.blocks:
        kind, offset, content = block
        tags = [(0, len(content))] if kind == "html" else []
        if kind == "heading" or (kind == "text" and may_link(content, opener)):
            inline = InlineFinder(block, document.definitions)
            found += inline.links
            links.addresses.update(inline.addresses)
            tags = [(start, end) for start, end in inline.tags if "=" in content[start:end]]
            slugs += [heading_slug(inline.words)] if kind == "heading" else []
        if "</h" in content or "</H" in content:
            slugs += html_heading_slugs(without_code(content))
        for start, end in tags:
            in_html = parser.parse_fragment(content[start:end])
            found += [(offset + start + link[0], *link[1:]) for link in in_html]
    once = {link[:3]: link for link in reversed(found)}  # A definition may have many uses.
    links.add(sorted(once.values()), text)
    links.anchors += numbered(slugs)
    links.base = links.refresh = None
    return links


def without_code(text: str) -> str:
    return compiled(CODE_SPAN).sub(" ", text)


# == Other documents ===============================================================================

PLACEHOLDER = r"\{\{[^\n]{0,300}?\}\}|\{%[^\n]{0,300}?%\}"
# A template's comments and listings, and MDX's comments and statements.
TEMPLATE_CODE = (
    r"(?ms)^ *\{%-? *(highlight|comment)\b(?:(?!\{%-? *\1).){0,20000}?\{%-? *end\1"
    r"|^ *\{\{< *(highlight|code)\s(?:(?!\{\{< *\2).){0,20000}?\{\{< */\2"
)
JSON_CHARACTER = r"(?i)\\ud[89ab]..\\ud[c-f]..|\\u....|\\.|."
MDX_CODE = r"(?ms)\{/\*(?! *#).*?(?:\*/\}|\Z)|^(?:import|export) (?:(?!```).)*?(?=\n\n|\n```|\Z)"
# The literal text of reStructuredText and AsciiDoc, whose addresses are examples.
PROSE_CODE = (
    r"(?m)^\[(?:source|listing)[^\n]*\n(?s:(----+)\n.*?(?:^\1$|\Z))"
    r"|^( *)(?:\.\. (?:code|sourcecode|literal).*|(?!\.\. )\S.*::|::) *\n(?= *\n| +:)"
    r"(?P<code>(?: *\n|\2 .*\n?){0,9999})"
)

# {#id} in its many spellings, MyST's (id)=, the term of a definition list, and a tab's title.
DECLARED_ANCHORS = (
    r"""\{[^{}#\n]{0,99}(?:#|\bid=["']?)([^\s{}\\"']+)[^{}\n]{0,99}\}""",
    r"(?m)^\(([^()\s]+)\)=$",
    r"(?m)^(.+)\n+ *: ",
    r'(?m)^ *===[!+]* +"(.+)"',
)
# What a generator takes out of a heading: an emoji's name, and the target of a cross-reference.
HEADING_EXTRAS = r":[-+\w]+:|(?<=\])\[[^\[\]]*\]"
# Includes, components, a placeholder on its own line, and directives that are not text or code.
INCLUSION = (
    r"(?m)--8<--|\{!|\{\{[<%#]|\{%-?\s*(?:include|for)|@include|<[A-Z][a-z]|^ *\{\{.*\}\} *$"
    rf"|^ *[:~]{{3,}} ?\{{(?!{TEXT_DIRECTIVES}|code|literal|math|mermaid|toctree)[a-z]"
)
# The links of MyST and JSX. Code and comments are matched too, so that they are stepped over.
OTHER_LINK = rf"""(?mx) {CODE_SPAN} | \{{`[^`]*`? | <!--(?s:.*?)(?:-->|\Z) | ^[ ]*%.*
    | ^[ ]*[:~]{{3,}}\{{(?:image|figure)\}}[ ]+(?P<image>[^\s*]+)[ \t]*$
    | \{{(?:doc|download)\}}`(?:[^`<\n]*<)?(?P<role>[^`<>\s]+)>?`
    | <Link\s(?:[^<>]{{0,500}}\s)?to=\{{?["'](?P<route>[^"'\n]+)["'](?![ ]*\+)
    | \b(?:href|src)=\{{(?:require\((?=.(?:\.|@site/)))?["'](?P<literal>[^"'\n]+)["'][)}}]"""


def blanked(pattern: str, text: str) -> str:
    """Put spaces for each match, or for its last group if that is named, so that places hold."""

    def spaces(match: re.Match[str]) -> str:
        start = match.start(match.lastgroup or 0)
        return text[match.start() : start] + compiled(r"[^\n]").sub(" ", text[start : match.end()])

    return compiled(pattern).sub(spaces, text)


def source_links(text: str, dialect: Dialect) -> Links:
    """Read MDX, or the Markdown that a site generator reads."""
    if dialect.is_mdx:
        text = blanked(MDX_CODE, text)
    if dialect.is_source:
        text = compiled(PLACEHOLDER).sub(as_one_word, blanked(TEMPLATE_CODE, text))
    document = BlockFinder(text, dialect)
    links = links_in_blocks(
        document, text, other_links(document.blocks) if dialect.is_source else ()
    )
    for column in links.values, links.written, links.texts:
        column[:] = [cell.replace(SPACE_IN_PLACEHOLDER, " ") for cell in column]
    links.anchors += front_matter(text).get("title", ())
    if dialect.is_source:
        note_extensions(document.blocks, links)
    return links


def as_one_word(placeholder: re.Match[str]) -> str:
    return placeholder[0].replace(" ", SPACE_IN_PLACEHOLDER)


def other_links(blocks: list[Block]) -> Iterator[Found]:
    """Each is placed at its address. No patch edits them, as they are not escaped as URLs are."""
    for kind, offset, content in blocks:
        has_any = kind != "html" and ("{" in content or "<Link" in content)
        for match in compiled(OTHER_LINK).finditer(content) if has_any else ():
            if form := match.lastgroup:
                tag = "img" if form == "image" else "a"
                yield offset + match.start(form), tag, match[form], match[0], ""


def note_extensions(blocks: list[Block], links: Links) -> None:
    """Add the anchors that a generator makes, and note whether it may make still others."""
    prose = "\n\n".join(block.text for block in blocks)
    headings = [block for block in blocks if block.kind == "heading"]
    for pattern in DECLARED_ANCHORS:
        links.anchors += compiled(pattern).findall(prose)
    for heading in headings:
        title, extras = compiled(HEADING_EXTRAS).subn("", heading.text)
        if extras:
            links.anchors.append(heading_slug(InlineFinder(heading._replace(text=title), {}).words))
    # `::: name` is a container if something closes it, and else stands for an API's pages.
    colon_fences = compiled(r"(?m)^ *:{3,} *(\S?)").findall(prose)
    has_api = 2 * colon_fences.count("") < len(colon_fences)
    has_hook = any(heading.text.lstrip().startswith("<!--") for heading in headings)
    if has_api or has_hook or not prose.strip() or compiled(INCLUSION).search(without_code(prose)):
        links.traits.add(Trait.DYNAMIC)


def front_matter(text: str) -> dict[str, list[str]]:
    """Return the plain values and lists at the top level of a page's YAML or TOML."""
    head = text[: match_end(compiled(FRONT_MATTER), text, 0)]
    fields = compiled(r"(?m)^(\w+) *[:=] *(.*(?:\n *- .*)*)").findall(head)
    items = compiled(r"(?m)^\[|\]$|, |^ *- |\n").split
    return {key: [i.strip(" \"'") for i in items(value) if i.strip()] for key, value in fields}


def markdown_cells(text: str) -> Iterator[tuple[str, list[int]]]:
    """Yield each Markdown cell of a notebook, and the offset in the JSON of each character."""
    import json

    cells = deque(json.loads(text)["cells"] if text.strip() else ())
    for key in compiled(r'(?<!\\)"source"\s*:\s*').finditer(text):
        source, end = json.JSONDecoder().raw_decode(text, key.end())
        if cells and source == cells[0]["source"] and cells.popleft()["cell_type"] == "markdown":
            strings = compiled(r'"([^"\\]*(?:\\.[^"\\]*)*)"').finditer(text, key.end(), end)
            characters = (compiled(JSON_CHARACTER).finditer(text, *s.span(1)) for s in strings)
            offsets = [character.start() for character in itertools.chain(*characters)]
            yield "".join(source).encode(errors="replace").decode(), offsets


def notebook_links(text: str) -> Links:
    markdown, offsets = "", []
    try:
        for cell, cell_offsets in markdown_cells(text):
            markdown += cell + "\n\n"
            offsets += [*cell_offsets, 0, 0]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise Unreadable("protocol", "not a Jupyter notebook of version 4") from None
    inner, links = markdown_links(markdown), Links()
    starts = (offsets[offset] for offset in inner.offsets_in(markdown))
    links.add(sorted(zip(starts, inner.tags, inner.values, inner.written, inner.texts)), text)
    links.anchors = inner.anchors
    return links


def prose_links(text: str) -> Links:
    """Take only the web addresses of a text whose markup we do not know."""
    links = Links()
    found: list[Found] = []
    prose = blanked(r"``[^`\n]+``", blanked(PROSE_CODE, text))
    for match in compiled(r"""\bhttps?://\w[^\s<>"`\[\]|\\]*""").finditer(prose):
        address = trim_punctuation(match[0])
        is_pattern = compiled(r"[{}]|%[sd]\b|\$[(A-Z]").search(address)
        if not (is_pattern or text.startswith("<", match.end())):
            found.append((match.start(), "a", address, address, ""))
    links.add(found, text)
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


# == Bodies ========================================================================================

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


def meta_attributes(head: str) -> Iterator[dict[str, str]]:
    """Yield those of each <meta> outside comments and scripts."""
    position = 0
    while found := compiled(r"<(?ai:meta|script|!--)").search(head, position):
        markup = Scanner().markup_at(head, found.start())
        if markup.name == "meta" and markup.end <= len(head):
            yield element_of(head[markup.start : markup.end]).attributes
        position = markup.content_end


def declared_labels(data: bytes, kind: str) -> Iterator[str]:
    head = data.decode("latin-1")
    if kind == "css":
        yield from re.findall(r'^@charset "([-\w:.]{1,40})";', head[:60])
    if kind == "html":
        for attributes in meta_attributes(head):
            if "charset" in attributes:
                yield from CHARSET.findall(f"charset={attributes['charset']}")
            elif attributes.get("http-equiv", "").lower() == "content-type":
                yield from CHARSET.findall(attributes.get("content", ""))
    if kind in ("html", "xhtml"):
        yield from re.findall(r"""^<\?xml[^>]*encoding=["']([-\w:.]{1,40})""", head[:200])


def charset_of(head: bytes, content_type: str, kind: str) -> str | None:
    """Return the codec that a document declares, looking in the HTML standard's order."""
    if mark := byte_order_mark(head):
        return BYTE_ORDER_MARKS[mark]
    for codec in filter(None, map(web_codec, CHARSET.findall(content_type))):
        return codec
    for codec in filter(None, map(web_codec, declared_labels(head, kind))):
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


# == Surveys =======================================================================================

ADDRESS_ATTRIBUTE = r"""(?i)\s(?:href|(?:form)?action|data-url|hx-post)=["']?([^\s"'<>]+)"""
CONTROL_LABEL = r"(?i)>([^<>]{2,200})(?:</(?:span|b|i)>\s*){0,2}</(?:a|button)>"
LEADING_TAGS = "a", "area", "frame", "iframe"
SAYS_ERROR = (
    r"(?i)\b(?:404|410|error|oops|not.?found|no such|no longer (?:exists|available)|introuvable"
    r"|(?:\w{1,6}n.t|(?:can)?not|unable to) (?:be )?(?:find|found|exist)"
    r"|nicht gefunden|no encontrad[ao])\b"
)


def survey_of(markup: str, links: Links, url: str) -> tuple[list[str], list[str]]:
    """Return the traits of a page's words, and its fingerprints.

    An error page may echo its address, the time or a request's id, so those are left out.
    """
    words = visible_text(markup)
    headings = compiled(r"(?is)<h[12]\b[^<>]*>(.{0,300}?)</h").findall(markup)[:2]
    prominent = " ".join([links.title or "", *headings, words if len(words) < 500 else ""])
    # A shell for scripts may say "Loading", or at more length that it needs them.
    is_bare = len(words) < (200 if {"a", "img"}.isdisjoint(links.tags) else 20)
    traits = {
        Trait.BLANK: not words,
        Trait.DRAWN: Trait.SCRIPT in links.traits and is_bare and not leads_on(links, url),
        Trait.ERROR: compiled(SAYS_ERROR).search(without_echo(prominent, url)),
    }
    whole = " ".join([links.title or "", words, *links.values])
    gist = without_echo(whole, url)
    last_name = "".join(segments_of(url)[-1:]).lower()
    unnamed = re.sub(rf"(?<!\w){re.escape(last_name)}(?!\w)", "", gist)
    versions = [without_echo(whole, ""), gist, unnamed]
    if compiled(SAYS_ERROR).search(title := without_echo(links.title or "", url)):
        versions.append(title)  # The rest of an error page may be suggestions that change.
    letters = (compiled(r"\b[^\W\d]+\b").findall(version) for version in versions)
    return [name for name in traits if traits[name]], [digest(" ".join(each)) for each in letters]


def leads_on(links: Links, url: str) -> bool:
    """Say whether a page refreshes, or has a link to another page of its site."""
    onward = (trim(value) for tag, value in zip(links.tags, links.values) if tag in LEADING_TAGS)
    sites = (site_of(resolve(value, url)) for value in onward if value[:1] not in "#")
    return bool(links.refresh) or site_of(url) in sites


def without_echo(text: str, url: str) -> str:
    text = unquote(unescape_attribute(text))
    for echo in url, path_of(url), path_of(url).partition("?")[0]:
        text = text.replace(unquote(echo), " ") if len(echo) > 1 else text
    return text.lower()


def login_traits(markup: str, url: str) -> set[str]:
    """Say whether a page offers a way to sign out or in: by a link, a form or a button."""
    markup = compiled(r"(?is)<script\b.*?(?:</script|$)|<!--.*?(?:-->|$)").sub("", markup)
    traits = set()
    for written in filter(mentions_login, set(compiled(ADDRESS_ATTRIBUTE).findall(markup))):
        link = resolve(unescape_attribute(written).partition("#")[0], url)
        if site_of(link) == site_of(url) and link != url:
            traits.add(address_trait(link))
    for label in compiled(CONTROL_LABEL).finditer(markup):
        if mentions_login(label[1]) and not labels_article(markup, label):
            traits.add(label_trait(label[1]))
    return traits - {""}


@functools.lru_cache(maxsize=4096)
def mentions_login(text: str) -> bool:
    return bool(compiled(f"{SIGN_OUT}|{SIGN_IN}").search(phrase_of(unquote(text))))


def labels_article(markup: str, label: re.Match[str]) -> bool:
    """Say whether a link that reads "Log out" leads to a page about that."""
    opening = markup.rfind("<a ", max(0, label.start() - 5000), label.start())
    href = compiled(ADDRESS_ATTRIBUTE).search(markup, opening, label.start())
    if label[0].lower().endswith("button>") or opening < 0 or not href:
        return False
    address = unescape_attribute(href[1])
    names_page = any(key in TEXT_KEYS for key, _ in parameters_of(address))
    return names_page or is_article(address) or not MANUAL_FOLDERS.isdisjoint(segments_of(address))


def address_trait(url: str) -> str:
    return Trait.SIGN_OUT if offers_sign_out(url) else Trait.SIGN_IN if signs_in(url) else ""


def label_trait(label: str) -> str:
    words = phrase_of(unescape_attribute(label))
    if compiled(SIGN_OUT).fullmatch(words):
        return Trait.SIGN_OUT
    return Trait.SIGN_IN if says_sign_in(words) else ""


# == Pages =========================================================================================

ASSET_TAGS = "script", "img", "source", "style"


class ResolvedLinks(dict[str, str]):
    """The link that each address means. Looking one up here is quicker than calling a cache."""

    def __init__(self, link_of: Callable[[str], str]) -> None:
        self.link_of = link_of

    def __missing__(self, address: str) -> str:
        link = self[address] = self.link_of(address)
        return link


class Linker:
    """Makes the links of a document on the web absolute. FileLinker does the same for files."""

    needs_page = False  # An address means the same on every page of a directory.

    def __init__(self) -> None:
        self.shared_links = functools.lru_cache(maxsize=256)(self.links_in)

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

    def links_in(self, directory: str, encoding: str) -> ResolvedLinks:
        """Most addresses mean the same on every page of a directory. The others give nothing."""

        def link_of(address: str) -> str:
            path = address.partition("?")[0]
            needs_page = self.needs_page or not path or path.endswith(":")  # As `http:?a` does.
            return "" if needs_page else self.link_of(address, directory, encoding)

        return ResolvedLinks(link_of)

    def join(self, values: list[str], url: str, href: str | None, codec: str) -> list[str]:
        base = self.base_of(url, href and trim(href).partition("#")[0])
        encoding = "utf-8" if codec.startswith("utf-16") else codec
        shared = self.shared_links(directory_of(base), encoding)
        own = ResolvedLinks(lambda address: self.link_of(address, base, encoding))
        if not href or base == self.base_of(url, None):
            own[""] = url
        if "".join(values).encode().translate(None, SAFE_IN_FRAGMENT):
            values = [tidy(v) if UNSAFE_IN_FRAGMENT.search(v) else v for v in values]
        parts = map(str.partition, values, itertools.repeat("#"))
        return [(shared[address] or own[address]) + mark + name for address, mark, name in parts]


class PreviewLinker(Linker):
    """Leads links to a site's published address to the preview that is being checked."""

    def __init__(self, site_url: str, start_url: str) -> None:
        super().__init__()
        self.site_url = site_url
        same_place = origin_of(start_url) + path_of(site_url)
        directory = directory_of(start_url)
        self.preview = directory if under(start_url, same_place) is None else same_place

    def link_of(self, address: str, base: str, encoding: str = "utf-8") -> str:
        link = super().link_of(address, base, encoding)
        path = under(link, self.site_url)
        return link if path is None or link.startswith(self.preview) else self.preview + path


def tidy(value: str) -> str:
    address, mark, fragment = trim(value).partition("#")
    return address + mark + escape(fragment, UNSAFE_IN_FRAGMENT)


# How each kind of document is read. A new kind needs a row here, and one in FILE_KINDS or
# MEDIA_KINDS; `lacks_anchor` says how its anchors match. An extractor is given the text in
# pieces, and whether link texts are wanted.
EXTRACTORS: dict[str, Callable[[Iterable[str], bool], Links]] = {
    "html": lambda text, texts: html_links(text, False, texts),
    "xhtml": lambda text, texts: html_links(text, True, texts),
    "css": lambda text, _: stylesheet_links("".join(text)),
    "markdown": lambda text, _: markdown_links("".join(text)),
    "mdx": lambda text, _: source_links("".join(text), Dialect(is_mdx=True)),
    "markdown source": lambda text, _: source_links("".join(text), Dialect(is_source=True)),
    "mdx source": lambda text, _: source_links("".join(text), Dialect(is_source=True, is_mdx=True)),
    "notebook": lambda text, _: notebook_links("".join(text)),
    "prose": lambda text, _: prose_links("".join(text)),
}


class Body(NamedTuple):
    """A document to read, and what its server said about it."""

    kind: str
    chunks: Iterable[bytes]
    content_type: str = ""
    refresh: str = ""
    robots: str = ""


class PageReader:
    """Turns bodies into Pages."""

    def __init__(self, options: Options, keeps_markup: bool = True) -> None:
        self.options = options
        self.keeps_markup = keeps_markup

    def read(self, body: Body, job: Job, linker: Linker) -> Page | None:
        """None means that the body turned out not to be of its kind."""
        head, rest = split_head(body.chunks, ROBOTS_SIZE if body.kind == "text" else CHUNK)
        if body.kind == "sitemap":
            return self.read_sitemap(head, rest, job.url, linker)
        codec = charset_of(head, body.content_type, body.kind)
        head = head.removeprefix(byte_order_mark(head))
        try:
            if body.kind == "text":
                text = "".join(decoded([head], codec))
                return self.pack("text", robots_links([text]), job.url, linker)._replace(text=text)
            chunks = limited(itertools.chain([head], rest), self.options.max_page_size)
            return self.read_page(body, decoded(chunks, codec), job, linker, codec or "utf-8")
        except UnicodeError as error:  # ISO-2022-JP gives up on some input, even with `replace`.
            raise Unreadable("protocol", f"not valid {codec}") from error

    def read_page(
        self, body: Body, text: Iterable[str], job: Job, linker: Linker, codec: str
    ) -> Page:
        has_cookie = job.cookie or "Cookie" in dict(self.options.header)
        shows_login = self.options.has_session and (has_cookie or job.survey)
        text = list(text) if job.survey or shows_login else text
        links = EXTRACTORS[body.kind](text, self.keeps_markup)
        for value in filter(None, refresh_links(body.refresh) if body.refresh else ()):
            links.add_at(1, 1, "meta", value, f"Refresh: {body.refresh}")
            links.refresh = value if is_prompt(body.refresh) else None
        is_for_all = not compiled(r"(?i)[\w-]*bot[\w-]*\s*:").match(body.robots)
        if is_for_all and says_nofollow(body.robots):
            links.traits.add(Trait.NOFOLLOW)
        fingerprints: list[str] = []
        if job.survey:
            traits, fingerprints = survey_of("".join(text), links, job.url)
            links.traits.update(traits)
        if shows_login:
            links.traits.update(login_traits("".join(text), job.url))
        if self.options.types:
            links.keep_tags(self.options.types)
        page = self.pack(body.kind.replace("xhtml", "html"), links, job.url, linker, codec)
        if not job.survey:
            return page
        assets = [link for tag, link in zip(links.tags, page.links) if tag in ASSET_TAGS]
        return page._replace(assets=[*assets, *page.sheets], fingerprints=fingerprints)

    def read_sitemap(
        self, head: bytes, rest: Iterable[bytes], url: str, linker: Linker
    ) -> Page | None:
        body: Iterable[bytes] = itertools.chain([head], rest)
        if head.startswith(b"\x1f\x8b"):
            body = inflated(body)
        limit = self.options.max_page_size
        is_default = limit == DEFAULTS["max_page_size"]
        head, rest = split_head(limited(body, SITEMAP_SIZE if is_default else limit))
        if is_web(text_of(head).lstrip()):
            links = text_sitemap_links(text_of(head + b"".join(rest)))
            return self.pack("urlset", links, url, linker) if links else None
        parser = SitemapParser()
        parser.parse(head, rest)
        return self.pack(parser.kind, parser.links, url, linker) if parser.kind else None

    def pack(self, kind: str, links: Links, url: str, linker: Linker, codec: str = "utf-8") -> Page:
        options, values = self.options, links.values
        refresh = [links.refresh] if links.refresh else []
        absolute = linker.join(values + links.sheets + refresh, url, links.base, codec)
        onward = absolute.pop() if refresh else None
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
            padded=list(padded) if options.strict else (),
            rooted=linker.rooted(values, absolute),
            refresh=onward,
            title=(links.title or "") if is_family_member(url) else "",
            traits=tuple(links.traits),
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


def name_of(link: str) -> str:
    return link[len(parent_of(link)) :]


def is_listing(link: str) -> bool:
    return link.endswith(LISTING) and is_file(link)


def ask_git(directory: str, *arguments: str) -> list[str]:
    """Return the paths that a git command prints, spelled as in links, or none without git."""
    import subprocess

    # A hook's variables would point git elsewhere, and a repository may name a program to run.
    hook_variables = "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"
    environment = {name: value for name, value in os.environ.items() if name not in hook_variables}
    command = ["git", "-c", "core.fsmonitor=", "-C", file_path(directory), *arguments]
    try:
        done = subprocess.run(command, input=b"", capture_output=True, env=environment, check=False)
    except OSError:
        return []
    return [quote(path, safe="/:") for path in re.split(b"[\0\n]", done.stdout) if path]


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
        self.typed = {directory_of(link): typed_directory(p) for link, p in self.targets.items()}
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

    def documents(self, target: str) -> list[str]:
        """Return the files to check for a target."""
        if not target.endswith("/"):
            return [target]
        listed = self.listed_by_git(target)
        files = list(filter(self.is_document, self.walk(target, listed)))
        if listed and not files:  # Then git ignores them all, as it does a build.
            files = list(filter(self.is_document, self.walk(target, None)))
        if not files:
            typed = self.targets[target]
            raise UsageError(f"nothing to check: {typed} holds no HTML, CSS or Markdown files")
        return files

    def listed_by_git(self, top: str) -> set[str] | None:
        """Return what git would list below a directory, unless that is a build which it ignores."""
        if not self.work_tree(top) or self.is_ignored(top, top + "index.html"):
            return None
        listed: set[str] = set()
        for path in ask_git(top, "ls-files", "-z", "--cached", "--others", "--exclude-standard"):
            link = top + path
            while link not in listed and link != top:
                listed.add(link)
                link = parent_of(link)
        return listed or None

    def is_ignored(self, *links: str) -> bool:
        top = self.work_tree(directory_of(links[0]))
        return bool(top and ask_git(top, "check-ignore", "--", *map(file_path, links)))

    def is_document(self, link: str) -> bool:
        """Our own report is none, and nor is the lock or metadata file of an editor or of macOS."""
        is_page = file_kind(link) and not compiled(r"/\.(_|%23)[^/]*$").search(link)
        return link.endswith("/") or bool(is_page and link != self.report)

    def walk(self, top: str, listed: Collection[str] | None) -> Iterator[str]:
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
                link = directory + name + "/" * is_directory
                if not (self.is_ours(link) if listed is None else link in listed):
                    continue
                if not is_directory:
                    yield link
                elif name != "node_modules":
                    # Symbolic links go last, so that a directory is met under its own name.
                    linked = os.path.islink(file_path(directory + name))
                    (pending.append if linked else pending.appendleft)(link)

    def is_ours(self, link: str) -> bool:
        """Without git's word, hidden directories and virtualenvs are taken to be other people's."""
        if not link.endswith("/"):
            return True
        is_hidden = name_of(link).startswith(".") and name_of(link) != ".github/"
        return not (is_hidden or os.path.exists(file_path(link) + "pyvenv.cfg"))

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

    def has_file(self, link: str) -> bool:
        with contextlib.suppress(OSError):
            return self.is_directory(link) is False and not link.endswith("/")
        return False

    def serves(self, link: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.locate(link))
        return False

    def root_of(self, link: str) -> str | None:
        """Return the directory that `/` means in a file, if that is known."""
        if self.root:
            return self.root
        work_tree = self.work_tree(parent_of(link)) if file_kind(link) in MARKDOWN_KINDS else None
        return work_tree or self.target_above(link)

    def site_root(self, link: str) -> str | None:
        """Return the top of the built site that a file is in, whatever work tree holds that."""
        return self.root or self.target_above(link)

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

    def path_from_top(self, path: str) -> str:
        """Return a path as git names it: from the top of its work tree, or else from here."""
        top = self.work_tree(parent_of(file_link(path)))
        with contextlib.suppress(ValueError):  # It is on another drive.
            path = os.path.relpath(path, top and file_path(top))
        return path.replace(os.sep, "/")

    def path_as_typed(self, link: str) -> str:
        """Return a path that starts as the nearest target does."""
        link = link.removesuffix(LISTING)
        directory = directory_of(link)
        while directory and directory not in self.typed:
            directory = parent_of(directory)
        if directory:
            path = self.typed[directory] + file_path(link)[len(file_path(directory)) :]
        else:
            directory, typed = next(iter(self.typed.items()))
            steps = posixpath.relpath(file_path(link), file_path(directory))
            path = posixpath.normpath(typed + steps) + ("/" if link.endswith("/") else "")
        return os.fsencode(path or "./").decode(errors="surrogateescape")  # Whatever the locale.


def typed_directory(path: str) -> str:
    directory = (path if os.path.isdir(path) else os.path.dirname(path)).replace(os.sep, "/")
    return directory and directory.rstrip("/") + "/"


def one_word(text: str) -> str:
    if not text.isprintable():
        text = "".join(c if c.isprintable() else quote(c, errors="surrogateescape") for c in text)
    return text.replace(" ", "%20").replace("#", "%23")


# == Generators ====================================================================================

# The sources of a site generator link to routes, which exist only once the site is built. No
# generator is imitated. One generous rule finds the source that a route means, and what it cannot
# find is left for the built site to tell.


class Generator(NamedTuple):
    """A new generator needs only a row in GENERATORS. Spaces separate the names of folders."""

    config: str  # A pattern for the name of its configuration file.
    content: str  # The folders of pages, from the folder of that file.
    static: str = ""  # The folders that are published as they are.
    setting: str = "(?!)"  # The one that names another folder of pages.
    telltale: str = ""  # What the file must hold, where its name alone proves little.
    finds_files_from_root: bool = False  # `guide/a.md` may be meant from the top of the content.
    reads_mdx: bool = False  # Even in .md files.
    label: str = ""  # A pattern for the names that any page may link to, as `name` or `#name`.


GENERATORS = {
    "MkDocs": Generator(r"mkdocs(?:\.\w+)?\.ya?ml", "docs", setting="docs_dir"),
    "Hugo": Generator(
        r"hugo\.\w+|config(?:\.ya?ml|\.toml)?",
        "content",
        "static assets themes/*/static",
        setting="contentDir",
        finds_files_from_root=True,
    ),
    "Hugo, set up in JSON": Generator(
        r"config\.json",
        "content",
        "static",
        telltale='"(?:languageCode|taxonomies|disableKinds|permalinks|markup)"',
        finds_files_from_root=True,
    ),
    "Zola": Generator(r"zola\.toml", "content", "static themes/*/static"),  # Or as Hugo's row.
    "Jekyll": Generator(r"_config\.(?:ya?ml|toml)", ".", setting="source"),
    "Docusaurus": Generator(
        r"docusaurus\.config\.\w+|siteConfig\.js",
        "docs blog src/pages versioned_docs i18n ../docs",
        "static",
        finds_files_from_root=True,
        reads_mdx=True,
    ),
    "VitePress": Generator(r"\.vitepress", ".", "public */public"),
    "mdBook": Generator(r"book\.toml", "src", setting="src"),
    "Astro": Generator(r"astro\.config\.\w+", "src/content/docs src/content src/pages", "public"),
    "Docsify": Generator(r"_(?:sidebar|navbar|coverpage)\.md", ".", finds_files_from_root=True),
    "Sphinx": Generator(
        r"conf\.py",
        ".",
        "_static",
        telltale="(?i)sphinx|myst|extensions|html_",
        label=r"(?m)^ *(?:\((?=\S+\)=$)|\.\. _|:name: |:label: )([-\w.:/]*\w)",
    ),
}
SETTING = r"""(?mi)^[ \t]*(?:%s)[ \t]*[:=][ \t]*["']?(?:https?://[^/\s]+)?([-\w./]+)"""
BASE_SETTINGS = "base|base_?url|site[-_]url"  # They put a site under a sub-path.
BUILD_FOLDERS = word_set("_site site _build build dist out book public")
TEMPLATE_FOLDERS = word_set(
    "_layouts _includes _templates layouts templates theme themes overrides archetypes _vendor"
)
ROUTE_KEYS = "permalink", "slug", "url", "id", "path", "aliases", "redirect_from"
PAGE_ENDING = r"\.(?:md|mdx|markdown|html?|rst|adoc|ipynb|astro|[jt]sx)$"
# A link with one of these endings names a file. Any other may be a route, as `v1.x` is.
FILE_ENDINGS = ASSET_ENDINGS | word_set("""
    7z adoc bmp bz2 c cfg conf cpp csv doc docx drawio epub go gz h ini ipynb jar java json lock
    markdown md mdx mov mp3 mp4 odt ogg parquet pdf ppt pptx py rb rs rst sh sql tar tgz tif tiff
    toml ts tsv txt wav webm xls xlsx xml xz yaml yml zip
""")
BUILT_ENDINGS = word_set("css js json txt xml")  # From the root, these may be a build's.
HAS_PLACEHOLDER = r"\{[{%]|^\{|\$\{|<%"


def names_file(path: str) -> bool:
    ending = path.rpartition(".")[2].lower() if "." in name_of("/" + path) else ""
    is_alias = path.startswith(("~", "%7E", "@")) and not path.startswith(("@/", "@site/"))
    may_be_built = ending in BUILT_ENDINGS and path.startswith("/")
    return ending in FILE_ENDINGS and not (is_alias or may_be_built)


def route_key(path: str) -> str:
    """Return what a page's path and its routes have in common: `01-Guide/_index.md` is `guide`."""
    path = compiled(PAGE_ENDING).sub("", unquote(path).lower().rstrip("/")).replace(" ", "-")
    path = compiled(r"(?<![^/])(?:_|\d+(?:-\d\d-\d\d)?[-_](?=\D))").sub("", path)
    return compiled(r"(?:^|/)(?:index|readme)$").sub("", path)


def is_route_of(path: str, file: str) -> bool:
    """A route may lose a page's capitals and numbers but gains none, so each of its names is a part
    of the file's path, as that is written or in lower case.
    """
    route = compiled(PAGE_ENDING).sub("", unquote(path).rstrip("/")).removesuffix("/index")
    written = unquote(file)
    lowered = written.lower().replace(" ", "-")
    return all(name in written or name in lowered for name in route.split("/"))


def text_in(file: str, most: int = -1) -> str:
    """Return nothing for a folder, or for a file that cannot be read."""
    with contextlib.suppress(OSError), open(file_path(file), "rb") as opened:
        return text_of(opened.read(most))
    return ""


class Project:
    """The sources of one generated site."""

    def __init__(self, tree: Tree, home: str, settings: str, generator: Generator) -> None:
        self.tree = tree
        self.home = home
        self.generator = generator
        moved = self.folders(re.findall(SETTING % generator.setting, settings)[:1])
        self.content = moved or self.folders(generator.content.split())
        self.static = self.folders(generator.static.split()) if self.content else []
        self.bases = re.findall(SETTING % BASE_SETTINGS, settings)[:1]
        self.bases += [path_of(tree.site_url)] if tree.site_url else []

    def folders(self, patterns: list[str]) -> list[str]:
        import glob

        home = glob.escape(file_path(self.home))
        paths = (path for pattern in patterns for path in sorted(glob.glob(home + pattern)))
        return [file_link(path) for path in paths if os.path.isdir(path)]

    def role_of(self, file: str) -> str | None:
        """Say whether a file is a `source`, a `template`, a `neighbour` that may hold
        placeholders, or no part of the project.
        """
        if any(map(file.startswith, self.static)):
            return "source"
        top = next(filter(file.startswith, self.content), None)
        if top not in (None, self.home):
            return "source"
        if not (self.content and file.startswith(self.home)):
            return None
        path = file[len(self.home) :]
        folders = path.split("/")[:-1]
        if file_kind(file) in MARKDOWN_KINDS:
            if path.startswith(("_includes/", "_layouts/", "archetypes/", "_vendor/")):
                return "template"
            is_top = self.tree.work_tree(self.home) == self.home
            is_for_github = is_top and compiled(r"[A-Z_]+\.md$|\.github/").match(path)
            return "source" if top and not is_for_github else None
        if not BUILD_FOLDERS.isdisjoint(folders[:2]):
            return None
        if not TEMPLATE_FOLDERS.isdisjoint(folders) and file_kind(file) in ("html", "css"):
            return "template"
        return "source" if top else "neighbour"

    @functools.cached_property
    def pages(self) -> list[str]:
        files = (file for top in self.content for file in self.tree.walk(top, None))
        return [f for f in files if compiled(PAGE_ENDING).search(f) and self.role_of(f) == "source"]

    @functools.cached_property
    def by_path(self) -> dict[str, str]:
        return {route_key(file): file for file in self.pages}

    @functools.cached_property
    def by_front_matter(self) -> dict[str, str]:
        return {
            route_key(route): file for file in self.pages for route in self.declared_routes(file)
        }

    @functools.cached_property
    def by_label(self) -> dict[str, str]:
        find = compiled(self.generator.label).findall
        pages = self.pages if self.generator.label else ()
        return {label.lower(): file for file in pages for label in find(text_in(file))}

    def declared_routes(self, file: str) -> list[str]:
        """Return the routes in a page's front matter, as paths on the disk."""
        fields = front_matter(text_in(file, 4096))
        routes = (quote(route, safe="/%") for key in ROUTE_KEYS for route in fields.get(key, ()))
        top = next(filter(file.startswith, self.content), self.home)
        return [top + r[1:] if r.startswith("/") else parent_of(file) + r for r in routes]

    def roots_for(self, page: str) -> list[str]:
        """A page's top folder in the content may be a root, as for a language or a version."""
        top = next(filter(page.startswith, self.content), page)
        above = [page[: n + 1] for n in range(len(top), len(page)) if page[n] == "/"]
        return [*self.content, *self.static, *above[:1], *map(parent_of, self.content)]

    def places(self, address: str, page: str) -> Iterator[str]:
        """Yield the paths on the disk that an address on a page may mean, the likeliest first."""
        if alias := compiled("@(?:site)?/").match(address):
            yield from (top + address[alias.end() :] for top in (self.home, *self.content))
        elif address.startswith("/"):
            under_base = (
                address[len(base.rstrip("/")) :] for base in self.bases if address.startswith(base)
            )
            for path in address, *under_base:
                yield from (root + parse_path(path)[1:] for root in self.roots_for(page))
        else:
            yield parse_path(parent_of(page) + address)
            yield from self.built_places(address, page)

    def built_places(self, address: str, page: str) -> Iterator[str]:
        if file_kind(address) in MARKDOWN_KINDS:  # The generator looks for it among the sources.
            if address.endswith("index.md"):  # A README stands in for it.
                yield parse_path(parent_of(page) + address.removesuffix("index.md") + "README.md")
            if self.generator.finds_files_from_root and not address.startswith("."):
                yield from self.places("/" + address, page)
            return
        top = next(filter(page.startswith, (*self.static, *self.content)), self.home)
        as_folder = compiled(r"(?i)(?:/(?:_?index|readme))?\.\w+$").sub("/", page)
        for built in as_folder, page, *self.declared_routes(page):
            yield from self.places(parse_path(from_root(address, built[len(top) - 1 :])), page)

    def find(self, address: str, page: str) -> str | None:
        """Return the file that an address on a page leads to."""
        paths = []
        for path in self.places(address, page):
            if self.tree.has_file(path):
                return path
            paths.append(path)
        if file_kind(address) in MARKDOWN_KINDS:
            return None
        return next(filter(None, self.pages_for(address, paths)), None)

    def pages_for(self, address: str, paths: list[str]) -> Iterator[str | None]:
        """Look a route up in each index in turn, since the later ones have to read every page."""
        keys = list(map(route_key, paths))
        for path, file in zip(paths, map(self.by_path.get, keys)):
            yield file if file and is_route_of(path, file) else None
        yield from map(self.by_front_matter.get, keys)
        yield from filter(self.tree.has_file, (path.rstrip("/") + "/index.html" for path in paths))
        yield self.by_label.get(address.lower())

    def with_labels(self, page: Page, file: str) -> Page:
        """Count as a page's own anchors the labels of other pages that it links to."""
        own = {link[len(file) + 1 :] for link in page.links if link.startswith(file + "#")}
        labels = {name for name in own - page.anchors if name.lower() in self.by_label}
        return page._replace(anchors=page.anchors | labels)


class Projects:
    """Finds the generator, if any, that a file belongs to."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.by_folder: dict[str, list[Project]] = {}
        self.by_home: dict[str, list[Project]] = {}

    def role_of(self, file: str) -> tuple[Project | None, str | None]:
        roles = ((project, project.role_of(file)) for project in self.around(parent_of(file)))
        known = [pair for pair in roles if pair[1]]
        return min(known, key=lambda pair: pair[1] == "neighbour", default=(None, None))

    def around(self, folder: str) -> list[Project]:
        """Return the projects in and above a folder, and beside one that is named docs."""
        if folder not in self.by_folder:
            above = parent_of(folder) if self.tree.work_tree(folder) != folder else ""
            siblings = self.names_in(above) if above and name_of(folder) == "docs/" else {}
            homes = [folder, *(f"{above}{name}/" for name in siblings if siblings[name])]
            near = [project for home in dict.fromkeys(homes) for project in self.at(home)]
            self.by_folder[folder] = near + (self.around(above) if above else [])
        return self.by_folder[folder]

    def at(self, home: str) -> list[Project]:
        if home not in self.by_home:
            names = "\n".join(self.names_in(home))
            self.by_home[home] = [
                Project(self.tree, home, settings, generator)
                for generator in GENERATORS.values()
                for config in compiled(f"(?m)^(?:{generator.config})$").findall(names)[:1]
                if not (settings := text_in(home + config))
                or re.search(generator.telltale, settings)
            ]
        return self.by_home[home]

    def names_in(self, folder: str) -> dict[str, bool]:
        with contextlib.suppress(OSError):
            return self.tree.listing(folder)
        return {}


# == Serving files =================================================================================

# The disk is another way to fetch: it gives the same Responses as the web, and a linker for files
# makes their links absolute, so nothing further on needs to know about files.

GITHUB_PAGES = word_set("""
    actions activity archive blame blob branches commit commits community compare contributors
    deployments discussions edit find fork forks graphs issues labels milestone milestones network
    new packages pkgs projects pull pulls pulse raw releases search security settings stargazers
    tags tree watchers wiki workflows
""")
DRIVE = r"(?i)(?:file:/*)?[a-z]:(?:[/\\]|%5C)"
ABSOLUTE = r"[a-zA-Z][-+.a-zA-Z0-9]*:|[/\\]{2}"


class FileLinker(Linker):
    """Makes the links of a built site's files absolute, for the files of one root."""

    def __init__(self, tree: Tree, root: str | None) -> None:
        super().__init__()
        self.tree = tree
        self.root = root
        self.published = root  # What --site-url stands for.

    def base_of(self, url: str, href: str | None) -> str:
        base = self.tree.published_url(url) or url
        other = self.link_of(href, base) if href else ""
        if is_file(other):
            return self.base_of(other, None)
        return other if is_web(other) or mark_of(other) == Mark.UNROOTED else base

    def link_of(self, address: str, base: str, encoding: str = "utf-8") -> str:
        is_written_in_full = compiled(ABSOLUTE).match(address)
        if not (is_written_in_full or is_web(base)):
            return self.link_of_path(address, base)
        if compiled(DRIVE).match(address):
            return Mark.OUTSIDE + opaque(address)
        url = super().link_of(address, base if is_web(base) else "https://-/", encoding)
        if not (self.published and self.tree.site_url):
            return url
        if (path := under(url, self.tree.site_url)) is not None:
            return respelled(self.published + path)
        # The rest of the host is other sites', but a page that we have is surely meant.
        path = path_of(url)[1:] if origin_of(url) == origin_of(self.tree.site_url) else ""
        lacks_prefix = (
            path and not is_written_in_full and self.tree.serves(respelled(self.published + path))
        )
        return Mark.OUTSIDE + url if lacks_prefix else url

    def link_of_path(self, address: str, base: str) -> str:
        """On a host, `..` stops at the root."""
        if is_file(base) and base.endswith("/") and PLAIN_PATH.fullmatch(address):
            return base + address
        is_rooted = address.startswith(("/", "\\"))
        top = self.root if self.root and (is_rooted or base.startswith(self.root)) else "/"
        link = path_below(top, address, unmarked(base))
        return Mark.UNROOTED + link if mark_of(base) or (is_rooted and not self.root) else link

    def rooted(self, values: list[str], links: list[str]) -> list[str]:
        if "\n/" not in "\n".join(["", *values]):  # A quick way to see that there are none.
            return []
        return list({link for value, link in zip(values, links) if value[:1] == "/" == link[0]})


def path_below(top: str, address: str, base: str) -> str:
    """Resolve an address in the file `base`, where the directory `top` is the root."""
    path = from_root(address, base[len(top) - 1 :]).partition("?")[0]
    return respelled(top + parse_path(path)[1:])


class RepositoryLinker(FileLinker):
    """Makes the links of Markdown absolute, as GitHub does."""

    def __init__(self, tree: Tree, root: str | None) -> None:
        super().__init__(tree, root)
        self.published = tree.published_root()

    def base_of(self, url: str, href: str | None) -> str:
        return url

    def link_of_path(self, address: str, base: str) -> str:
        if address.startswith("{") and address.endswith("}"):  # An expression, in MDX.
            return Mark.TEMPLATE + opaque(address)
        is_rooted = address.startswith("/")
        if is_rooted and not self.root:
            return Mark.UNROOTED + path_below("/", address, base)
        if is_rooted and self.root:
            address, base = "." + address, self.root
        link = path_below("/", address, base)
        work_tree = self.tree.work_tree(directory_of(base))
        top = work_tree or self.root
        if top and ".." in address and self.is_githubs_own(address, base, top):
            return Mark.UNROOTED + opaque(address)
        if work_tree and not (link + "/").startswith(work_tree):
            return Mark.OUTSIDE + link
        return link + LISTING if os.path.isdir(file_path(link)) else link

    def is_githubs_own(self, address: str, base: str, top: str) -> bool:
        """A file is shown at OWNER/REPOSITORY/blob/BRANCH/, two levels below its pages."""
        shown_at = "/blob/%/" + base[len(top) :]
        first, _, rest = path_below("/", address, shown_at)[1:].partition("/")
        is_ours = first == "blob" and (rest + "/").startswith("%25/")
        is_branch = first == "blob" and "blob/" not in address
        return not (is_ours or is_branch) and (first in GITHUB_PAGES or not first)


class TemplateLinker(FileLinker):
    """Makes links absolute in a file that a generator may fill in."""

    def link_of(self, address: str, base: str, encoding: str = "utf-8") -> str:
        if compiled(HAS_PLACEHOLDER).search(address):
            return Mark.TEMPLATE + opaque(address)
        return super().link_of(address, base, encoding)


class SourceLinker(TemplateLinker):
    """Makes the links of a site generator's sources absolute."""

    needs_page = True

    def __init__(self, project: Project) -> None:
        super().__init__(project.tree, None)
        self.project = project

    def base_of(self, url: str, href: str | None) -> str:
        return url

    def link_of(self, address: str, base: str, encoding: str = "utf-8") -> str:
        link = super().link_of(address, base, encoding)
        path = under(link, self.tree.site_url) if self.tree.site_url else None
        return link if path is None else self.link_of_path("/" + path, base)

    def link_of_path(self, address: str, base: str) -> str:
        path = quote(unquote_to_bytes(address.partition("?")[0]), safe="/:@")
        if not path:
            return base
        if file := self.project.find(path, base):
            return respelled(file)
        places = list(self.project.places(path, base))
        in_folders = (each for each in places if os.path.isdir(file_path(parent_of(each))))
        link = respelled(next(itertools.chain(in_folders, places), base))
        is_missing = names_file(path) and not self.tree.is_ignored(link)
        return link if is_missing else Mark.UNBUILT + link

    def rooted(self, values: list[str], links: list[str]) -> list[str]:
        return []


class RedirectRule(NamedTuple):
    pattern: str
    target: str
    status: int
    is_forced: bool  # It holds even where there is a file.


class Redirects:
    """The rules of a `_redirects` file, as Netlify and Cloudflare Pages read it."""

    def __init__(self, path: str) -> None:
        self.exact: dict[str, tuple[int, RedirectRule]] = {}
        self.wildcards: list[tuple[int, RedirectRule]] = []
        text = read_text(path, "redirects file") if os.path.isfile(path) else ""
        line = r"(?m)^[ \t]*(/\S*)[ \t]+([/h]\S*)(?:[ \t]+(\d{3})(!?))?[ \t]*(?:#.*)?$"
        for number, (source, target, status, forced) in enumerate(re.findall(line, text)):
            source = unquote(source).rstrip("/")
            pattern = re.sub(r"/:(\w+)", r"/(?P<p_\1>[^/]+)", re.escape(source))
            pattern = re.sub(r"(/?)\\\*$", r"(?:\1(?P<p_splat>.*))?", pattern)
            rule = RedirectRule(pattern, target, int(status or 301), bool(forced))
            if "(?P<" in pattern:
                self.wildcards.append((number, rule))
            else:
                self.exact.setdefault(source, (number, rule))

    def rule_for(self, path: str) -> RedirectRule | None:
        """Return the first rule that matches, with its target filled in."""
        path = unquote(path).rstrip("/")
        last, exact = self.exact.get(path, (sys.maxsize, None))
        for _, rule in itertools.takewhile(lambda entry: entry[0] < last, self.wildcards):
            with contextlib.suppress(re.error):  # It names one placeholder twice.
                if match := compiled(rule.pattern).fullmatch(path):
                    target = rule.target
                    for name, value in match.groupdict("").items():
                        target = target.replace(":" + name.removeprefix("p_"), quote(value))
                    return rule._replace(target=target)
        return exact


class FileServer:
    """Answers Jobs from the disk."""

    def __init__(self, tree: Tree, reader: PageReader) -> None:
        self.tree = tree
        self.reader = reader
        self.projects = Projects(tree)
        self.site_linker = functools.cache(functools.partial(FileLinker, tree))
        self.repository_linker = functools.cache(functools.partial(RepositoryLinker, tree))
        self.template_linker = functools.cache(functools.partial(TemplateLinker, tree))
        self.source_linker = functools.cache(SourceLinker)
        self.redirects = functools.cache(lambda root: Redirects(file_path(root) + "_redirects"))

    def answer(self, job: Job) -> Response:
        try:
            file = self.tree.locate(job.url)
            if response := self.redirect(job.url, file):
                return response
            if file != job.url:  # An index file or a pretty URL is served without a redirect.
                return Response(200, file) if file else Response(404)
            if not is_listing(file) and not os.path.isfile(file_path(file)):
                return Response(404, detail="a dangling link or a special file")
            return self.read(job)
        except OSError as error:
            return Response(403, detail=error.strerror or "")

    def redirect(self, link: str, file: str | None) -> Response | None:
        root = self.tree.site_root(link)
        if not (root and link.startswith(root)) or file_kind(link) in MARKDOWN_KINDS:
            return None
        rule = self.redirects(root).rule_for(link[len(root) - 1 :])
        if not rule or (file and not rule.is_forced):
            return None
        if rule.status >= 400:
            return Response(rule.status)
        if rule.status == 200 and rule.pattern.startswith("(") and "splat" not in rule.target:
            return None if is_asset(link) else Response(200, error="soft-404")  # Any name gets it.
        (location,) = self.site_linker(root).join([rule.target], root, None, "utf-8")
        return Response(rule.status, location)

    def reading_of(self, file: str) -> tuple[str | None, Linker]:
        """Return the kind that a file is read as, and what makes its links absolute."""
        kind = file_kind(file) or ("prose" if file in self.tree.targets else None)
        root = self.tree.root_of(file)
        project, role = self.projects.role_of(file) if kind else (None, None)
        if project and role == "source":
            kind = "mdx" if kind == "markdown" and project.generator.reads_mdx else kind
            kind = f"{kind} source" if f"{kind} source" in EXTRACTORS else kind
            return kind, self.source_linker(project)
        if role and kind not in MARKDOWN_KINDS:
            return kind, self.template_linker(root)
        return kind, (self.repository_linker if kind in MARKDOWN_KINDS else self.site_linker)(root)

    def read(self, job: Job) -> Response:
        kind, linker = self.reading_of(job.url)
        level = READ_PAGE
        if job.url.endswith(SITEMAP_ENDINGS):
            kind, level = "sitemap", READ_SITEMAP
        if not kind or job.read < level:
            if not os.access(file_path(job.url), os.R_OK):
                raise PermissionError(errno.EACCES, "Permission denied")
            return Response(200, covers=level - 1 if kind else READ_TEXT)
        with open(file_path(job.url), "rb", buffering=0) as file:
            chunks = iter(functools.partial(file.read, CHUNK), b"")
            page = self.reader.read(Body(kind, chunks), job, linker)
        if page and isinstance(linker, SourceLinker) and linker.project.generator.label:
            page = linker.project.with_labels(page, job.url)
        return Response(200, page=page)


def start_files(tree: Tree) -> tuple[list[str], int]:
    """Return the files that the targets name, and how many templates were left out."""
    files = [file for target in tree.targets for file in tree.documents(target)]
    projects = Projects(tree)
    pages = [
        file for file in files if file in tree.targets or projects.role_of(file)[1] != "template"
    ]
    return pages, len(files) - len(pages)


# == Display =======================================================================================

HIDDEN = "REDACTED"


class Display:
    """Spells links and pages for people. Every report, log and baseline goes through it."""

    def __init__(self, tree: Tree, secrets: Iterable[tuple[str, str]]) -> None:
        self.tree = tree
        self.replacements = {}
        for key, value in secrets:
            self.replacements[f"{key}={value}"] = f"{key}={HIDDEN}"
            if len(value) >= 6:  # A shorter one would match in all manner of words.
                spellings = value, unquote(value), quote(value, safe="")
                self.replacements.update(dict.fromkeys(spellings, HIDDEN))
        longest_first = sorted(self.replacements, key=len, reverse=True)
        self.secret = re.compile("|".join(map(re.escape, longest_first)))

    def redact(self, text: str) -> str:
        """Hide the tokens of the start URLs."""
        if not self.replacements:
            return text
        return self.secret.sub(lambda match: self.replacements[match[0]], text)

    def link(self, link: str) -> str:
        """Return a link as a result shows it: one word, whose only `#` starts a fragment."""
        if mark_of(link) in (Mark.OUTSIDE, Mark.UNBUILT):
            link = unmarked(link)
        if not is_file(link):
            return self.redact(unmarked(link))
        file, mark, fragment = link.partition("#")
        return one_word(self.tree.path_as_typed(file)) + mark + one_word(unquote(fragment))

    def page(self, link: str) -> str:
        """Return a page as a place shows it: a path that an editor can open."""
        return printable(self.tree.path_as_typed(link)) if is_file(link) else self.redact(link)

    def source(self, source: Source) -> Source:
        if not self.replacements:
            return source
        written = source.html and self.redact(source.html)
        return source._replace(text=self.redact(source.text), html=written)


def readable(url: str) -> str:
    """Return an address with its letters as people write them. Other escapes stay."""

    def letters(match: re.Match[str]) -> str:
        with contextlib.suppress(UnicodeError):
            text = (
                match[1].encode().decode("punycode")
                if match[1]
                else unquote(match[0], errors="strict")
            )
            return text if text.isprintable() and not any(map(str.isspace, text)) else match[0]
        return match[0]

    return compiled(r"(?<=[/.])xn--([-a-z0-9]{1,60})(?=[./:])|(?:%[89a-fA-F]\w)+").sub(letters, url)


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


# == Rewriting =====================================================================================

# The patch and the browsable mirror both put new addresses into a document and change nothing else.

# The bounds of an address in a document's text, and how a new one is escaped there.
Slot = tuple[int, int, Callable[[str], str]]
Edit = tuple[int, int, str]


def in_css(address: str) -> str:
    return compiled("""[()'"\\\\]""").sub(lambda match: quote(match[0]), address)


def in_markdown(address: str) -> str:
    is_balanced = compiled(r"[^()]*(?:\([^()]*\)[^()]*){0,99}").fullmatch(address)
    address = address if is_balanced else in_css(address)
    return compiled(r"&(?=#?\w+;)").sub("&amp;", address.replace("|", "%7C"))


def in_running_text(address: str) -> str:
    """Punctuation at its end would be taken for the sentence's."""
    address = address.replace("|", "%7C")
    kept = trim_punctuation(address) if is_web(address) else address
    return kept + "".join(f"%{ord(character):02X}" for character in address[len(kept) :])


def in_style_attribute(address: str) -> str:
    return html.escape(in_css(address))


def spellings_within(text: str, start: int, end: int, value: str) -> Iterator[tuple[int, int]]:
    """Yield the bounds of a value that stands among others, as in a srcset or in url()."""
    for spelled in {value, value.replace("&", "&amp;")}:
        found = start - 1
        while spelled and (found := text.find(spelled, found + 1, end)) >= 0:
            before, after = text[found - 1], text[found + len(spelled) : found + len(spelled) + 1]
            is_first, is_last = found == start, found + len(spelled) == end
            if (is_first or before in SPACE + "\"'(,=;<") and (
                is_last or after in SPACE + "\"'),>&"
            ):
                yield found, found + len(spelled)


def slots_in_tag(text: str, offset: int, value: str) -> Iterator[Slot]:
    name_end = match_end(TAG_NAME, text, offset)
    tag_end = attribute_runs(text, name_end)[-1]
    names = (*LINK_ATTRIBUTES.get(text[offset + 1 : name_end].lower(), ()), "background", "style")
    for attribute in compiled(ATTRIBUTE).finditer(text, name_end, tag_end):
        name = attribute[1].lower()
        if name not in names or not attribute[2]:
            continue
        quoted = attribute[2][0] in "\"'"
        start, end = attribute.start(2) + quoted, attribute.end(2) - quoted
        if unescape_attribute(text[start:end]) == value:
            yield start, end, html.escape
        elif name in ("style", "content") or "srcset" in name:
            escaped = in_style_attribute if name == "style" else html.escape
            yield from ((*span, escaped) for span in spellings_within(text, start, end, value))


def slots_of(links: Links, n: int, text: str, offset: int) -> Iterable[Slot]:
    value, written = links.values[n], links.written[n]
    if offset in links.addresses:
        start, end = links.addresses[offset]
        angled = text.startswith("<", start)
        start, end = start + angled, end - angled
        is_there = unescape_markdown(text[start:end]).replace("\\", "%5C") == value
        return [(start, end, in_markdown)] if is_there else []
    if not text.startswith(written, offset):  # It is in a notebook's JSON, or in a directive.
        return []
    if written.startswith("<") and written != f"<{value}>":
        return slots_in_tag(text, offset, value)
    spans = spellings_within(text, offset, offset + len(written), value)
    return [(*span, in_css if links.tags[n] == "style" else in_running_text) for span in spans]


def edits_for(text: str, links: Links, new_values: Iterable[str | None]) -> list[Edit]:
    """Return the edits that give each link its new value, if it has one."""
    edits = {}
    for n, (new, offset) in enumerate(zip(new_values, links.offsets_in(text))):
        if new is not None and new != links.values[n]:
            for start, end, escaped in slots_of(links, n, text, offset):
                edits[start] = start, end, escaped(new)
    return sorted(edits.values())


def edited(original: str, edits: list[Edit]) -> str:
    """Apply edits that were found in a copy of the text whose CRLFs had become line feeds."""
    crlfs = [match.start() - n for n, match in enumerate(compiled("\r\n").finditer(original))]
    pieces, position = [], 0
    for *bounds, new in edits:
        start, end = (offset + bisect.bisect_left(crlfs, offset) for offset in bounds)
        if start >= position:
            pieces += [original[position:start], new]
            position = end
    return "".join([*pieces, original[position:]])


def edited_attributes(tag: str, edit: Callable[[re.Match[str]], str]) -> str:
    """Replace each attribute of a tag, and the space before it, by what `edit` makes of it."""
    name_end = match_end(TAG_NAME, tag, 0)
    return tag[:name_end] + compiled(" ?" + ATTRIBUTE).sub(edit, tag[name_end:])


# == Mirror ========================================================================================

# A name depends on its URL alone, so one that could collide with any other gets a suffix: files
# keep a name with an extension, directories one without, and neither one with a capital letter.
EXTENSION = r"\.(?:[a-z][a-z0-9]{0,11}|[0-9][a-z][a-z0-9]?)$"
NOT_PORTABLE = (
    r'[\0-\x1f\x7f-\x9f<>:"/\\|?*\ufffd]|[. ]$|~(?=[0-9a-f]{12})'
    r"|(?i:^(?=(?:con|prn|aux|nul|com[\d¹²³]|lpt[\d¹²³]|conin\$|conout\$) *(?:\.|$)))"
)
ORIGINALS = ".linkcheck", "originals"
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


def browsable_path(url: str, kind: str) -> list[str]:
    """Return the names of a page or a stylesheet, with the ending by which a browser knows it."""
    *directories, name = mirror_path(url)
    if file_kind(name) != kind or name.endswith(".shtml"):
        has_suffix = re.search("~[0-9a-f]{12}", name)
        name += f".{kind}" if has_suffix else f"~{digest(name)[:12]}.{kind}"
    return [*directories, name]


def unless_active(attribute: re.Match[str]) -> str:
    name = attribute[1].lower()
    value = element_of(f"<tag {attribute[0]} >").attributes.get(name, "")
    value = re.sub(r"[\0- ]", "", value).lower()
    url = "".join(refresh_links(value)) if name == "content" else value
    is_script = name in URL_ATTRIBUTES and url.startswith(("javascript:", "vbscript:"))
    if name.startswith("on") or name == "srcdoc" or is_script:
        # A slash must not become the end of an unquoted value.
        return " " if attribute.string.startswith("/", attribute.end()) else ""
    return attribute[0]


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
    """The folder that a site is saved in.

    A run whose login may have expired saves to a staging folder, and moves its files into place
    only once the login is known to have held. What a stopped run staged waits for the next.

    With --convert-links, pages and stylesheets are saved among the ORIGINALS, and converted from
    there. So a page that has not changed need not be fetched again when its links must change.
    """

    def __init__(self, directory: str, options: Options) -> None:
        self.directory = directory
        self.cleans = options.clean
        self.stages = options.has_session
        self.converts = options.convert_links
        own = os.path.join(directory, ".linkcheck")
        self.scratch = os.path.join(own, "unfinished")
        self.staging = os.path.join(own, "staged")
        self.state = os.path.join(own, "state.db")
        self.stamp = os.path.join(own, "converted")  # A digest of the names that links were given.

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
            if not self.converts and os.path.exists(self.stamp):
                os.remove(self.stamp)
        if not self.stages:
            self.discard_staged()

    def names_for(self, url: str, kind: str | None) -> list[str]:
        is_converted = self.converts and kind in PAGE_KINDS
        return [*ORIGINALS, *browsable_path(url, kind or "")] if is_converted else mirror_path(url)

    def holds(self, url: str, length: int | None) -> bool:
        kinds = (*PAGE_KINDS, None) if self.converts else (None,)
        tops = self.staging, self.directory
        paths = (long_path(top, *self.names_for(url, kind)) for top in tops for kind in kinds)
        path = next(filter(os.path.isfile, paths), None)
        return bool(path and os.path.getsize(path) == length)

    def save(self, url: str, kind: str | None, content_type: str, chunks: Iterable[bytes]) -> int:
        if self.cleans and kind in ("html", "xhtml"):
            chunks = [cleaned(b"".join(chunks), content_type)]
        if self.converts and kind and kind in PAGE_KINDS:
            # No header tells a browser the charset of a file, but a byte order mark does.
            data = b"".join(chunks)
            text = text_of(data, charset_of(data[:CHUNK], content_type, kind))
            chunks = [text.encode("utf-8-sig", "replace")]
        top = self.staging if self.stages else self.directory
        return self.write(long_path(top, *self.names_for(url, kind)), chunks)

    def write(self, path: str, chunks: Iterable[bytes]) -> int:
        """Store a whole body, and return its size."""
        with self.failing(), scratch_file(self.scratch) as scratch:
            with open(scratch, "xb") as file:
                length = sum(map(file.write, chunks))
            move_if_changed(scratch, path)
        return length

    def commit_staged(self) -> None:
        top = long_path(self.staging)
        with self.failing():
            for folder, _, names in os.walk(top):
                for name in names:
                    path = long_path(self.directory, os.path.relpath(folder, top), name)
                    move_if_changed(os.path.join(folder, name), path)
        self.discard_staged()

    def discard_staged(self) -> None:
        import shutil

        shutil.rmtree(long_path(self.staging), ignore_errors=True)


def long_path(*names: str) -> str:
    """Without this prefix, Windows stops at 260 characters."""
    path = os.path.abspath(os.path.join(*names))
    return "\\\\?\\" + path if os.name == "nt" and not path.startswith("\\") else path


def move_if_changed(new: str, path: str) -> None:
    same_size = os.path.isfile(path) and os.path.getsize(path) == os.path.getsize(new)
    if not (same_size and same_bytes(new, path)):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        replace_file(new, path)


def same_bytes(path: str, other_path: str) -> bool:
    with open(path, "rb") as file, open(other_path, "rb") as other:
        return all(chunk == other.read(CHUNK) for chunk in iter(lambda: file.read(CHUNK), b""))


# == Converting links ==============================================================================

# A browser checks a file against these, and refuses a converted or local one.
ONLINE_ATTRIBUTES = "integrity", "crossorigin"


class Converter:
    """Makes a mirror's pages lead to its files, and to the live site for what was not saved."""

    def __init__(self, mirror: Mirror, ends: Mapping[str, str], linker: Linker) -> None:
        self.mirror = mirror
        self.ends = ends  # Where each URL's redirects end, with any fragment of their own.
        self.linker = linker
        self.saved_as = functools.cache(self.find_saved)
        self.address_from = functools.lru_cache(maxsize=1 << 16)(self.address_of)

    def find_saved(self, url: str) -> tuple[str | None, str | None]:
        """Return the path of a URL's file within the mirror, and its kind if it is converted."""
        for kind in *PAGE_KINDS, None:
            if os.path.isfile(long_path(self.mirror.directory, *self.mirror.names_for(url, kind))):
                return "/".join(browsable_path(url, kind) if kind else mirror_path(url)), kind
        return None, None

    def run(self, is_complete: bool) -> None:
        """An incomplete run knows too few redirects to improve on pages that are converted."""
        targets = {url: self.saved_as(end.partition("#")[0]) for url, end in self.ends.items()}
        stamp = digest(repr(sorted(item for item in targets.items() if item[1][0])))
        has_stamp = os.path.exists(self.mirror.stamp)
        is_same = has_stamp and read_text(self.mirror.stamp, "mirror") == stamp
        names_hold = is_same or (has_stamp and not is_complete)
        with self.mirror.failing():
            for url in {end.partition("#")[0] for end in self.ends.values()}:
                path, kind = self.saved_as(url)
                if path and kind:
                    self.update(url, path, kind, names_hold)
        write_whole(self.mirror.stamp, stamp.encode() if is_complete else b"")

    def update(self, url: str, path: str, kind: str, names_hold: bool) -> None:
        original = long_path(self.mirror.directory, *ORIGINALS, path)
        browsable = long_path(self.mirror.directory, path)
        is_converted = names_hold and os.path.exists(browsable)
        if not (is_converted and os.path.getmtime(original) < os.path.getmtime(self.mirror.stamp)):
            text = self.converted(read_text(original, "mirrored file"), url, path, kind)
            self.mirror.write(browsable, [text.encode("utf-8-sig")])

    def converted(self, text: str, url: str, path: str, kind: str) -> str:
        links = EXTRACTORS[kind]([text], False)
        absolute = self.linker.join(links.values, url, links.base, "utf-8")
        folder = posixpath.dirname(path)
        new_values = (
            None if value[:1] in "#" and not links.base else self.address_from(link, folder)
            for value, link in zip(links.values, absolute)
        )
        text = edited(text, edits_for(text, links, new_values))
        needs_more = links.base is not None or any(name in text for name in ONLINE_ATTRIBUTES)
        return without_online_attributes(text) if needs_more and kind != "css" else text

    def address_of(self, link: str, folder: str) -> str | None:
        if not is_web(link):
            return None
        url, mark, fragment = link.partition("#")
        end, own_mark, own_fragment = self.ends.get(url, url).partition("#")
        path, _ = self.saved_as(end)
        if not path:
            return link
        relative = posixpath.relpath("/" + path, "/" + folder)
        return quote(relative) + (own_mark + own_fragment or mark + fragment)


def without_online_attributes(text: str) -> str:
    edits = []
    for name, start, end, *_ in Scanner().markup_in(text):
        if name == "base" or (name and any(each in text[start:end] for each in ONLINE_ATTRIBUTES)):
            edit = functools.partial(
                unless_named, ("href",) if name == "base" else ONLINE_ATTRIBUTES
            )
            edits.append((start, end, edited_attributes(text[start:end], edit)))
    return edited(text, edits)


def unless_named(names: Collection[str], attribute: re.Match[str]) -> str:
    return " " if attribute[1].lower() in names else attribute[0]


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
        self.options = options
        self.logins = targets.logins
        self.start_origins = set(map(origin_of, targets.links))
        self.login_url = parse_login_url(options.login) if options.login else None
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
        if self.login_url and origin_of(self.login_url) in (origin, plain):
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
        if self.options.login:  # This password is for the form alone.
            general, overrides = without_password(general), without_password(overrides)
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
        if options.username is not None or options.client_cert or self.cookies.header_for(url):
            return True
        return any(is_secret_header(name) for name, _ in options.header)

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


def without_password(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in values if name not in ("username", "password")}


def is_secret_header(name: str) -> bool:
    return name != "User-Agent" and not name.startswith("Accept")


def without_secrets(values: Mapping[str, Any]) -> dict[str, Any]:
    public = tuple(header for header in values.get("header", ()) if not is_secret_header(header[0]))
    return {**without_password(values), "client_cert": None, "header": public}


def parse_login_url(typed: str) -> str:
    url = resolve(trim(typed).partition("#")[0])
    if not is_web(url):
        raise UsageError("--login: expected the http or https URL of the sign-in page")
    return url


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


@functools.cache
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


def affordable(requests: int) -> int:
    """Return how many of these requests in flight the limits of this process leave room for."""
    if sys.platform == "win32":
        return requests
    import resource

    # For each limit: what the program needs in any case, and what one more request may take.
    # glibc reserves 64 MiB of address space for each of the first threads.
    needs = {
        resource.RLIMIT_NOFILE: (32, 2),
        resource.RLIMIT_AS: (256 << 20, 80 << 20),
        resource.RLIMIT_DATA: (256 << 20, 16 << 20),
    }
    for name, (fixed, each) in needs.items():
        limit = resource.getrlimit(name)[0]
        if limit != resource.RLIM_INFINITY:
            requests = min(requests, max(1, (limit - fixed) // each))
    return requests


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
        self.raw = raw
        self.deadline = deadline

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
    timing: Timing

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
            self.chunked = False
            self.length = 0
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
        self.status = int(start[2])
        self.fields = {}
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
        self.origin = origin
        self.proxy = proxy
        self.dialer = dialer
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
        response.connection = self
        response.timing = Timing(time.monotonic() - began, is_reused=self.idle_since > 0)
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

    def shrink(self) -> None:
        self.most_sockets = len(self.dialer.sockets) // 2
        self.make_room()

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


CHALLENGE_HEADERS = "cf-mitigated", "x-amzn-waf-action", "x-vercel-mitigated", "x-datadome"
SAYS_CHALLENGE = rb"(?i)captcha|checking your browser|just a moment|are you a (?:human|robot)"


class Setup(NamedTuple):
    """All that a worker needs to know, in a form that can be sent to another process."""

    options: Options
    access: Access
    tree: Tree
    start_urls: Sequence[str]
    start_files: Sequence[str]
    mirror: Mirror | None
    keeps_markup: bool  # The tags and texts of links are most of a crawl's memory.


def web_linker(setup: Setup) -> Linker:
    if setup.tree.site_url and not setup.tree.targets:
        return PreviewLinker(setup.tree.site_url, setup.start_urls[0])
    return Linker()


def body_kind(job: Job, content_type: str) -> tuple[str | None, int]:
    """Return how a body would be read, and the level from which that is wanted."""
    if job.read == READ_TEXT:
        return "text", READ_TEXT
    kind = MEDIA_KINDS.get(content_type.partition(";")[0].partition(",")[0].strip().lower())
    if job.url.partition("?")[0].endswith(SITEMAP_ENDINGS):
        kind = "sitemap" if job.read == READ_SITEMAP or kind in (None, "untyped") else kind
    elif job.save and "gzip" in content_type:  # An archive, which has no size limit.
        kind = None
    return kind, READ_SITEMAP if kind == "sitemap" else READ_PAGE


def location_of(reply: HttpResponse, url: str) -> str:
    value = reply.field("location").encode("latin-1").decode("ascii", "surrogateescape")
    address, mark, fragment = trim(value).partition("#")
    try:  # Bytes are sent back as they came, but a host's name has to be text.
        address = address.encode("ascii", "surrogateescape").decode()
    except UnicodeDecodeError:
        address = escape(address, UNSAFE)
    return resolve(address, url) + mark + escape(fragment, UNSAFE_IN_FRAGMENT)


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


def is_challenge(reply: HttpResponse) -> bool:
    """Say whether an answer is a test for browsers, which says nothing about the link."""
    if reply.status not in (202, 403, 405, 429, 503):
        return False
    if any(map(reply.field, CHALLENGE_HEADERS)):
        return True
    with contextlib.suppress(Unreadable):
        head, _ = split_head(body_of(reply, False, False) if reply.status == 503 else (), 1 << 14)
        return bool(re.search(SAYS_CHALLENGE, head))
    return False


class Fetcher:
    """Answers Jobs, from any number of threads."""

    def __init__(self, setup: Setup) -> None:
        self.options = setup.options
        self.mirror = setup.mirror
        self.reader = PageReader(setup.options, setup.keeps_markup)
        self.linker = web_linker(setup)
        self.files = FileServer(setup.tree, self.reader)
        self.headers_for = functools.cache(setup.access.headers_for)
        self.pool = PoolingHandler(setup.access, affordable(max(64, setup.options.threads)))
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
        request = TimedRequest(job, self.headers_of(job), Deadline(self.options.timeout))
        reply: HttpResponse = self.opener.open(request)
        response = None
        try:
            response = self.describe(reply, job)
            return response
        finally:
            self.pool.release(reply, reusable=response is not None)

    def headers_of(self, job: Job) -> dict[str, str]:
        headers = dict(self.headers_for(origin_of(job.url)))
        if job.cookie:
            names = {pair.partition("=")[0] for pair in job.cookie.split("; ")}
            given = filter(None, map(str.strip, headers.get("Cookie", "").split(";")))
            kept = [pair for pair in given if pair.partition("=")[0] not in names]
            headers["Cookie"] = "; ".join([*kept, job.cookie])
        if job.condition:
            headers.update([job.condition])
        if job.body is not None:  # Frameworks refuse a form that does not say where it is from.
            origin = origin_of(job.url)
            headers["Content-Type"] = "application/x-www-form-urlencoded"
            headers.update({"Origin": origin, "Referer": origin + "/"})
        return headers

    def describe(self, reply: HttpResponse, job: Job) -> Response:
        status, timing = reply.status, reply.timing
        is_redirect = status in REDIRECTS
        keeps_cookies = is_redirect or job.is_test or (job.is_start and job.cookie)
        cookies = reply.fields.get("set-cookie", ()) if keeps_cookies else ()
        if is_redirect and not reply.field("location"):
            raise Unreadable("protocol", f"a {status} redirect that names no Location")
        if is_redirect:
            return Response(status, location_of(reply, job.url), timing=timing, cookies=cookies)
        if is_challenge(reply):
            return Response(status, error="refused", detail="a bot challenge", timing=timing)
        if status >= 300 and not (job.is_test and job.read == READ_TEXT):
            return Response(status, retry_after=retry_after(reply), timing=timing)
        kind, level = body_kind(job, reply.field("content-type"))
        wanted = kind if job.read >= level else None
        if status not in (200, 203):  # No other body is the whole file.
            job = job._replace(save=False)
        page, saved = (
            self.take_body(reply, job, kind, wanted) if wanted or job.save else (None, None)
        )
        return Response(
            status,
            page=page,
            covers=level - 1 if kind and not wanted else READ_TEXT,
            timing=timing,
            cookies=cookies,
            condition=condition_of(reply) if self.options.state or self.mirror else None,
            saved=saved,
        )

    def take_body(
        self, reply: HttpResponse, job: Job, kind: str | None, wanted: str | None
    ) -> tuple[Page | None, int | None]:
        """Return the page, if one is wanted, and the size of the file, if one is saved."""
        content_type = reply.field("content-type")
        patient = job.save and kind not in PAGE_KINDS
        is_archive = patient and job.url.endswith((".gz", ".tgz", ".svgz"))
        chunks: Iterable[bytes] = body_of(reply, patient, is_archive)
        if kind == "untyped":
            head, rest = split_head(chunks, 512)
            chunks = itertools.chain([head], rest)
            kind = "html" if looks_like_html(head) else None
            wanted = wanted and kind
        if job.save and (wanted or kind in PAGE_KINDS):  # It is gone through twice.
            chunks = list(limited(chunks, self.options.max_page_size))
        page = None
        if wanted:
            said = content_type, reply.field("refresh"), reply.field("x-robots-tag")
            page = self.reader.read(Body(wanted, chunks, *said), job, self.linker)
        is_stand_in = page and job.stand_in and not set(job.stand_in).isdisjoint(page.fingerprints)
        if is_stand_in or not (job.save and self.mirror):
            return page, None
        return page, self.mirror.save(job.url, kind, content_type, self.unless_aborted(chunks))

    def unless_aborted(self, body: Iterable[bytes]) -> Iterator[bytes]:
        """A body that ends with its connection looks whole when we are the ones who hung up."""
        yield from body
        if self.pool.dialer.aborted:
            raise Unreadable("connect", "aborted")


# == Signing in ====================================================================================

# --login does what a browser would: it gets the page, fills in the form that asks for a password,
# sends it, and keeps the cookies that are set on the way.

NAME_FIELDS = "text", "email", "tel"


class LoginForm(NamedTuple):
    attributes: dict[str, str]
    controls: list[Element]

    def of_type(self, *types: str) -> list[Element]:
        return [control for control in self.controls if control_type(control) in types]

    def fields(self, username: str, password: str) -> list[tuple[str, str]]:
        """Fill in the password and the last name field before it, and press the first button."""
        secret = self.of_type("password")[0]
        before = LoginForm({}, self.controls[: self.controls.index(secret)])
        typed = [(control, username) for control in before.of_type(*NAME_FIELDS)[-1:]]
        typed.append((secret, password))
        ticked = [box for box in self.of_type("checkbox", "radio") if "checked" in box.attributes]
        kept = self.of_type("hidden", *NAME_FIELDS) + ticked + self.of_type("submit")[:1]
        filled = [control for control, _ in typed]
        for control in kept:
            if control not in filled:
                typed.append((control, control.attributes.get("value", "on" * (control in ticked))))
        return [(c.attributes["name"], value) for c, value in typed if c.attributes.get("name")]


def control_type(control: Element) -> str:
    return control.attributes.get("type", "submit" if control.tag == "button" else "text").lower()


def login_form(text: str) -> LoginForm | None:
    """Return the first form with one password field. One with two is for signing up."""
    forms = [LoginForm({}, [])]
    for element in elements_in(text):
        if element.tag in ("form", "/form"):
            forms.append(LoginForm(element.attributes, []))
        elif element.tag in ("input", "button") and "disabled" not in element.attributes:
            forms[-1].controls.append(element)
    return next((form for form in forms if len(form.of_type("password")) == 1), None)


def is_past_sign_in(url: str) -> bool:
    """Say whether a redirect after the form is better not followed. Even the first sight of a
    dashboard can change something. A token is no sign here, as single sign-on needs them.
    """
    words = words_of(path_of(url))
    acts = admin_area(url) or signs_out(url) or not DESTRUCTIVE_VERBS.isdisjoint(words)
    return bool(acts) and not signs_in(url)


class SignIn:
    """Puts a session's cookies into the jar, or raises UsageError."""

    def __init__(self, setup: Setup, login_url: str) -> None:
        self.options = setup.options
        self.access = setup.access
        self.login_url = login_url
        self.fetcher = Fetcher(setup)

    def run(self) -> None:
        with contextlib.closing(self.fetcher.pool.dialer):
            url, text = self.visit(self.login_url)
            form = login_form(text)
            if not form:
                self.fail("the page has no form with a password field (JavaScript is not run)")
            if form.attributes.get("method", "").lower() != "post":
                self.fail("its form is not sent by POST (JavaScript is not run)")
            fields = form.fields(self.options.username or "", self.options.password or "")
            base = html_links([text]).base
            (action,) = Linker().join([form.attributes.get("action", "")], url, base, "utf-8")
            body = urlencode(fields, errors="surrogateescape").encode()
            url, text = self.visit(action.partition("#")[0], body)
        if login_form(text) and Trait.SIGN_OUT not in login_traits(text, url):
            self.fail("the form came back, so check the name and the password")

    def visit(self, url: str, body: bytes | None = None) -> tuple[str, str]:
        """Follow redirects, and return the last URL and its text."""
        has_posted = body is not None
        for _ in range(self.options.max_redirects + 1):
            response = self.request(url, body)
            if not response.location:
                return url, response.page.text if response.page else ""
            url = response.location.partition("#")[0]
            body = body if response.status in (307, 308) else None
            if has_posted and not body and is_past_sign_in(url):
                return url, ""
        return self.fail("too many redirects")

    def request(self, url: str, body: bytes | None) -> Response:
        if not is_web(url):
            self.fail("it leads to an address that is not http or https")
        if body and not self.access.is_named(origin_of(url)):
            advice = "name that host with --accepted-hosts if you trust it"
            self.fail(f"the password would go to {origin_of(url)}; {advice}")
        method, cookie = "POST" if body else "GET", self.access.cookies.header_for(url)
        job = Job(url, url, READ_TEXT, method=method, cookie=cookie, body=body, is_test=True)
        response = self.fetcher.fetch(job)
        self.access.cookies.add(cookies_set(response.cookies, url))
        # Some applications serve their sign-in form with 401 or 403.
        is_form = not body and response.page and login_form(response.page.text)
        if response.error or ((response.status or 0) >= 400 and not is_form):
            advice = "; for Basic authentication, leave out --login" * (response.status == 401)
            self.fail(f"{url.partition('?')[0]} gave {response.error or response.status}{advice}")
        return response

    def fail(self, cause: str) -> NoReturn:
        raise UsageError(f"cannot sign in at {self.login_url.partition('?')[0]}: {cause}")


# == Workers =======================================================================================

# Jobs go out in batches, each for one host, and a thread makes a batch's requests one after the
# other. Extracting links is bound by the CPU, so a large run has helper processes, each with a
# thread pool of its own. They get their orders and send their answers as pickles through pipes.
# multiprocessing is no use here, because it would run the caller's main program again.

HELPER_FLAG = "--serve-as-helper"
MOST_HELPERS = 8
OVERDUE = 0.4  # A batch that takes more seconds than this has stalled.


class Progress(NamedTuple):
    batch: int
    answers: list[tuple[str, Response | None]]  # By job key. None hands a job back untried.
    finished: bool
    exhausted: bool = False  # The machine could not afford so many requests at once.


def drained(items: deque[Any]) -> Iterator[Any]:
    """Empty a deque that another thread may be taking from too."""
    with contextlib.suppress(IndexError):
        while True:
            yield items.popleft()


class Threads:
    """One process's thread pool."""

    is_ready = True

    def __init__(self, setup: Setup, send: Callable[[Progress | BaseException], None]) -> None:
        self.fetcher = Fetcher(setup)
        self.send = send
        self.for_web = ThreadPoolExecutor(setup.options.threads, "linkcheck")
        self.for_files = ThreadPoolExecutor(1, "linkcheck")  # More would only fight for the GIL.
        self.batches: dict[int, tuple[deque[Job], deque[tuple[str, Response]]]] = {}
        self.lock = threading.Lock()

    def submit(self, batch: int, jobs: list[Job]) -> None:
        self.batches[batch] = deque(jobs), deque()
        executor = self.for_files if is_file(jobs[0].url) else self.for_web
        try:
            executor.submit(self.work, batch)
        except RuntimeError:  # No thread could be started. The work is queued for those there are.
            if not executor._threads:
                self.work(batch)

    def work(self, batch: int) -> None:
        jobs, answers = self.batches.get(batch) or (deque(), deque())
        try:
            for job in drained(jobs):
                response = self.fetcher.fetch(job)
                answers.append((job.key, response))
                if response.retryable or self.fetcher.pool.dialer.aborted:  # The host needs a rest.
                    break
            self.report(batch, finished=True)
        except Exhausted:
            self.fetcher.pool.shrink()
            jobs.append(job)
            self.report(batch, finished=True, exhausted=True)
        except BaseException as error:  # The user's trouble or our bug, but no verdict on a link.
            self.send(error)

    def report(self, batch: int, finished: bool = False, exhausted: bool = False) -> None:
        """Send a batch's answers so far, and hand back its untried jobs."""
        with self.lock:
            if batch in self.batches:
                jobs, answers = self.batches.pop(batch) if finished else self.batches[batch]
                untried = [(job.key, None) for job in drained(jobs)]
                if finished or answers or untried:
                    self.send(Progress(batch, [*drained(answers), *untried], finished, exhausted))

    def unblock(self, batches: list[int], origins: set[str]) -> None:
        """Free the jobs that wait behind stalled requests, and the requests themselves.

        A server with one thread serves no other connection while one of ours is idle.
        """
        for batch in batches:
            self.report(batch)
        for origin in origins:
            self.fetcher.pool.drop_idle(origin, OVERDUE)

    def close(self, wait: bool) -> None:
        self.fetcher.pool.dialer.abort()
        for executor in self.for_web, self.for_files:
            executor.shutdown(wait, cancel_futures=True)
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
        send_message(answers, None)  # Ready.
        for method, *arguments in messages:
            getattr(threads, method)(*arguments)
    finally:
        os._exit(0)


class Helper:
    """A process with Threads of its own."""

    def __init__(self, setup: Setup, siblings: Sequence[Helper], fork: bool) -> None:
        # A new interpreter takes a tenth of a second, which is waited for only if it was asked for.
        self.is_ready = fork or bool(setup.options.processes)
        self.relay: threading.Thread | None = None
        if fork:
            self.fork(setup, siblings)
        else:
            self.spawn(setup)
        with contextlib.suppress(ImportError, AttributeError, OSError):
            import fcntl

            fcntl.fcntl(self.answers, fcntl.F_SETPIPE_SZ, 1 << 20)  # A batch's pages fit at once.

    def fork(self, setup: Setup, siblings: Sequence[Helper]) -> None:
        their_orders, orders = os.pipe()
        answers, their_answers = os.pipe()
        self.orders: IO[bytes] = os.fdopen(orders, "wb")
        self.answers: IO[bytes] = os.fdopen(answers, "rb")
        self.pid = os.fork()
        if self.pid == 0:
            for helper in (*siblings, self):
                helper.orders.close()
                helper.answers.close()
            serve_as_helper(os.fdopen(their_orders, "rb"), os.fdopen(their_answers, "wb"), setup)
        os.close(their_orders)
        os.close(their_answers)
        self.kill: Callable[[], object] = functools.partial(os.kill, self.pid, signal.SIGKILL)
        self.reap: Callable[[], object] = functools.partial(os.waitpid, self.pid, 0)

    def spawn(self, setup: Setup) -> None:
        from subprocess import DEVNULL, PIPE, Popen

        command = [sys.executable, "-S", globals().get("__file__", ""), HELPER_FLAG]
        process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        assert process.stdin and process.stdout
        self.orders = process.stdin
        self.answers = process.stdout
        self.pid = process.pid
        self.kill = process.kill
        self.reap = process.wait
        send_message(self.orders, setup)

    def listen(self, send: Callable[[Any], None]) -> None:
        """Pass on each message, and at last the Helper itself as the sign that it is gone."""

        def relay() -> None:
            messages = messages_from(self.answers)
            next(messages, None)
            self.is_ready = True
            for message in itertools.chain(messages, [self]):
                send(message)

        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        self.relay = thread

    def submit(self, batch: int, jobs: list[Job]) -> None:
        send_message(self.orders, ("submit", batch, jobs))

    def unblock(self, batches: list[int], origins: set[str]) -> None:
        send_message(self.orders, ("unblock", batches, origins))

    def close(self, wait: bool) -> None:
        self.kill()
        if wait and self.relay:
            self.relay.join()
            with contextlib.suppress(OSError), self.answers, self.orders:
                self.reap()


Worker = Union[Threads, Helper]


class Batch:
    """Jobs for one host that are out with a worker."""

    def __init__(self, jobs: list[Job]) -> None:
        self.origin = origin_of(jobs[0].url)
        self.jobs = {job.key: job for job in jobs}  # Those that have not come back.
        self.size = len(jobs)
        self.started = time.monotonic()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerPool:
    """Gives batches to helper processes, or to this process's threads while there are none.

    Helpers are started before any thread, since a fork is safe only then. A program that calls the
    API is never forked.
    """

    def __init__(self, setup: Setup, helpers: int, owns_process: bool) -> None:
        self.owns_process = owns_process
        self.inbox: queue.SimpleQueue[Progress | BaseException | Helper] = queue.SimpleQueue()
        self.started: list[Helper] = []
        self.helpers: list[Helper] = []  # Those that are alive.
        with contextlib.suppress(OSError, RuntimeError):  # With none to be had, threads will do.
            self.start_helpers(setup, helpers)
        self.threads = Threads(setup, self.inbox.put)
        self.batches: dict[int, tuple[Batch, Worker]] = {}
        self.numbers = itertools.count()
        self.loads: Counter[Worker] = Counter()
        self.host_loads: Counter[tuple[Worker, str]] = Counter()

    def start_helpers(self, setup: Setup, count: int) -> None:
        fork = self.owns_process and sys.platform == "linux"
        for _ in range(count):
            self.started.append(Helper(setup, self.started, fork))
        for helper in self.started:
            helper.listen(self.inbox.put)
            self.helpers.append(helper)
        if sys.platform == "linux" and count == usable_cores():
            # A helper's threads take turns anyway, and do so faster on one core.
            for helper, core in zip(self.helpers, os.sched_getaffinity(0)):
                os.sched_setaffinity(helper.pid, {core})

    def ready(self) -> Sequence[Worker]:
        return [helper for helper in self.helpers if helper.is_ready] or [self.threads]

    def submit(self, batch: Batch) -> None:
        # Spreading each host evenly keeps its connections few, since every worker has its own.
        worker = min(self.ready(), key=lambda w: (self.host_loads[w, batch.origin], self.loads[w]))
        number = next(self.numbers)
        self.batches[number] = batch, worker
        self.loads[worker] += 1
        self.host_loads[worker, batch.origin] += 1
        worker.submit(number, list(batch.jobs.values()))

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
        batch, worker = self.batches[progress.batch]
        if progress.finished:
            del self.batches[progress.batch]
            self.loads[worker] -= 1
            self.host_loads[worker, batch.origin] -= 1
        return batch

    def lose(self, helper: Helper) -> list[Progress]:
        """Take back the jobs of a helper that has died."""
        self.helpers.remove(helper)
        return [
            Progress(number, [(key, None) for key in batch.jobs], finished=True)
            for number, (batch, worker) in self.batches.items()
            if worker is helper
        ]

    def unblock_overdue(self) -> None:
        cutoff = time.monotonic() - OVERDUE
        overdue = {n: batch for n, (batch, _) in self.batches.items() if batch.started < cutoff}
        for worker in {self.threads, *self.ready()} if overdue else ():
            worker.unblock(list(overdue), {batch.origin for batch in overdue.values()})

    def close(self) -> None:
        """The command leaves by os._exit, so only a caller of the API waits for the workers."""
        workers: list[Worker] = [self.threads, *self.started]
        for worker in workers:
            worker.close(wait=not self.owns_process)


# == Politeness ====================================================================================

# Each host has a window (its requests in flight), a gap (the pause between them) and a state.
#
# A failure may be the URL's fault or the host's. To tell which, the host is asked for its control
# URL: the last page that it served. If that works, the failures belong to their URLs, which are
# tried again in rounds once the queue is empty. If not, the host is down or is limiting our rate,
# so it is left alone for growing pauses and its URLs are not blamed.

CONTROL = "control"  # The key of its job.
OUTSIDE_WINDOW = 8  # Also where an internal host's begins.
WIDEST_WINDOW = 256
LEAD = 3  # How many times wider than what a host is seen to serve its window may grow.
NEARBY = 0.005  # With answers this quick, a wider window only makes more threads take turns.
FIRST_BACKOFF = 0.5  # Before the first round of retries. It doubles with each.
REFUSALS = 429, 503
SHORTEST_GAP = 0.02
LONGEST_GAP = 4.0
LONGEST_PAUSE = 60.0  # That a host may ask for.
PATIENCE = 30.0  # With a host that has answered before,
FIRST_PATIENCE = 12.0  # and with one that has only refused.
FAILURES_IN_A_ROW = 3  # So many call the host into question.
MOST_SILENCES = 8  # Time-outs from a host that has never answered.
EXTRA_ROUNDS = 2  # Where so many URLs fail that the control URL may be exempt from a limit.
EXTRA_TRIES = 12  # At most, for a URL whose failures were put down to its host.
BATCH_SECONDS = 0.04  # A fast host's jobs go out in batches that take about this long,
FIXED_BATCH_SECONDS = 0.2  # or this, where the window is fixed and so needs no quick news.
LARGEST_BATCH = 64


class State(enum.Enum):
    SERVING = "jobs go out as the window and the gap allow"
    CHECKING = "only the control URL is asked"
    PAUSED = "after each pause, one job is tried"
    GIVEN_UP = "its jobs are returned untried"


class Event(enum.Enum):
    ANSWER = "a request was served"
    FAILURES = "URLs have failed, and the control URL can tell whose fault that is"
    REFUSAL = "the host asked us to wait, or failed on its control URL"
    NO_HOPE = "our patience has run out"
    NEW_LINK = "another link to the host was found"


# Any other event leaves the state as it is.
TRANSITIONS = {
    (State.SERVING, Event.FAILURES): State.CHECKING,
    (State.SERVING, Event.REFUSAL): State.PAUSED,
    (State.SERVING, Event.NO_HOPE): State.GIVEN_UP,
    (State.CHECKING, Event.ANSWER): State.SERVING,
    (State.CHECKING, Event.REFUSAL): State.PAUSED,
    (State.CHECKING, Event.NO_HOPE): State.GIVEN_UP,
    (State.PAUSED, Event.ANSWER): State.SERVING,
    (State.PAUSED, Event.FAILURES): State.CHECKING,
    (State.PAUSED, Event.REFUSAL): State.PAUSED,
    (State.PAUSED, Event.NO_HOPE): State.GIVEN_UP,
    (State.GIVEN_UP, Event.ANSWER): State.SERVING,
    (State.GIVEN_UP, Event.NEW_LINK): State.PAUSED,
}


class Window:
    """How many requests a host may have in flight, found as TCP Vegas finds it.

    While answers come about as fast as they ever did, nothing is queueing at the server, so the
    window widens. When they slow down it holds, and then narrows to what the server can take.
    """

    def __init__(self, size: int) -> None:
        self.first = self.most = size
        self.size = float(size)
        self.growth = 4.0  # For each quick answer. It is less once the limit has been felt.
        self.answered: deque[float] = deque()  # When, within the time that one answer takes.
        self.has_reused = False
        self.samples = 0
        self.latency = 0.0  # A moving average,
        self.best_latency = 0.0  # and its lowest value.
        self.narrowed = 0.0

    def measure(self, timing: Timing) -> None:
        """A connection's first answer is slow, so those count only while there are no others."""
        if timing.is_reused and not self.has_reused:
            self.has_reused = True
            self.samples = 0
        if timing.is_reused == self.has_reused:
            self.samples += 1
            self.latency += (timing.latency - self.latency) / min(self.samples, 8)
            if self.samples <= 2 or self.latency < self.best_latency:
                self.best_latency = self.latency

    def note_answer(self, timing: Timing, is_limiting: bool) -> None:
        self.measure(timing)
        self.answered.append(time.monotonic())
        while self.answered[0] < self.answered[-1] - self.best_latency:
            self.answered.popleft()
        slowdown = self.latency / (self.best_latency + 1e-6)
        if self.size < self.first:
            self.size += 1 / self.size
        elif slowdown > 1.7:
            # The average lags, so narrowing stops a little above what the host is seen to serve.
            self.size = max(self.first, min(self.size, 1.3 * len(self.answered)), self.size - 0.4)
            self.growth = min(self.growth, 0.2)
        elif slowdown < 1.25 and is_limiting and self.best_latency > NEARBY:
            # New connections take a while to load the server, so the window may not run far ahead
            # of what it is seen to serve.
            limit = min(self.most, max(self.size, LEAD * len(self.answered)))
            self.size = min(limit, self.size + self.growth)

    def note_failure(self, started: float) -> None:
        if started > self.narrowed:  # Requests that were out together count as one.
            self.size = max(min(2, self.first), self.size / 2)
            self.growth = 0.02
            self.narrowed = time.monotonic()


class Attempt(NamedTuple):
    """How a job has fared so far."""

    response: Response
    tries: int
    strikes: int  # The rounds in which it failed by its own fault.


def asks_to_wait(response: Response) -> bool:
    return response.status == 429 or bool(response.retry_after)


class Host:
    """The queue of one site, and what its answers say about it.

    A job goes from `queue` into flight, and from there to `finished` or to `failed`. When the queue
    is empty, `end_round` queues the failed ones again or finishes them. Each such round is a strike
    against them, unless the host was to blame. A host has no `control` until it has answered.
    """

    def __init__(self, options: Options, finished: deque[tuple[Job, Response]]) -> None:
        self.options = options
        self.finished = finished
        self.state = State.SERVING
        self.changed = 0.0  # When the state last did.
        self.window = Window(options.per_host or OUTSIDE_WINDOW)
        self.delay = options.delay
        self.gap = 0.0  # What its refusals have taught us.
        self.due = 0.0  # No request starts before then.
        self.batch_size = 1
        self.in_flight = 0
        self.queue: deque[Job] = deque()
        self.failed: list[Job] = []  # Waiting for the next round.
        self.attempts: dict[str, Attempt] = {}
        self.doubled: set[str] = set()  # Jobs that have two tries under way,
        self.obsolete: set[str] = set()  # and those whose other try has been answered.
        self.control: Job | None = None
        self.control_is_page = False
        self.failures = 0  # Since the last answer.
        self.last_failure = Response()
        self.down_since: float | None = None
        self.is_limiter = False  # It has refused everything for a while, and then served again.
        self.is_to_blame = False  # For this round's failures.

    # What goes out

    def add(self, job: Job) -> None:
        self.queue.append(job)
        if self.state is State.GIVEN_UP:
            self.handle(Event.NEW_LINK)

    @property
    def doubles_tries(self) -> bool:
        """A host that has yet to answer gets its second tries early, so silence costs less."""
        return not self.control and self.window.first > 1 and self.options.retries > 0

    @property
    def wants_turn(self) -> bool:
        if self.state is not State.SERVING:
            has_job = self.queue or self.state is State.CHECKING
            return bool(has_job) and not self.in_flight and self.state is not State.GIVEN_UP
        if not self.queue or self.in_flight >= int(self.window.size):
            return False
        if self.in_flight and self.doubles_tries and self.queue[0].key not in self.doubled:
            silences = self.failures if self.last_failure.error == "timeout" else 0
            has_room = self.in_flight - len(self.doubled) < max(1, self.window.first // 2)
            return has_room and silences + self.in_flight < MOST_SILENCES - 1  # It takes two.
        return True

    def take_batch(self) -> Batch:
        pause = max(self.gap, self.delay[1] and random.SystemRandom().uniform(*self.delay))
        self.wait(pause)
        self.in_flight += 1
        if self.state is State.CHECKING and self.control:
            return Batch([self.control])
        is_unproven = not self.control and (self.in_flight > 1 or self.failures)
        if is_unproven and self.queue[0].key not in self.doubled:
            # Neighbouring links fail together. Golden-ratio steps sample the whole queue evenly.
            self.queue.rotate(int(len(self.queue) * 0.382))
        count = min(self.batch_size, 1 + len(self.queue) // (int(self.window.size) + 1))
        count = 1 if pause or self.failures or not self.control else count
        return Batch([self.queue.popleft() for _ in range(count)])

    def wait(self, seconds: float) -> None:
        self.due = max(self.due, time.monotonic() + seconds)

    def double(self, batch: Batch) -> None:
        for job in batch.jobs.values() if self.doubles_tries else ():
            # A token may work only once, and then the quicker refusal would win.
            if (
                job.key not in self.attempts
                and job.method == "GET"
                and not secret_parameters(job.url)
            ):
                self.doubled.add(job.key)
                self.queue.appendleft(job)

    # What comes back

    def take(self, job: Job, response: Response | None, started: float) -> None:
        if job.key in self.obsolete:
            self.obsolete.remove(job.key)
        elif job.key == CONTROL:
            self.take_control(response)
        elif not response:
            self.queue.appendleft(job)
        elif job.method == "HEAD" and response.status not in (*range(200, 300), 304):
            self.queue.appendleft(job._replace(method="GET"))  # Only a GET may declare a link dead.
        elif self.is_failure(response):
            self.take_failure(job, response, started)
        else:
            self.take_answer(job, response, started)

    def is_failure(self, response: Response) -> bool:
        """Say whether another try might go better."""
        if response.status and self.options.accepts(response.status):
            return False
        return response.retryable or (response.error == "connect" and bool(self.control))

    def take_answer(self, job: Job, response: Response, started: float) -> None:
        if job.key in self.doubled:
            self.doubled.remove(job.key)
            self.obsolete.add(job.key)
        before = self.attempts.pop(job.key, None)
        self.finished.append((job, response))
        if not response.status:
            return
        if before and before.response.status:  # Waiting has cured a refusal.
            self.is_to_blame = True
        self.note_control(job, response)
        is_limiting = len(self.queue) > 0 and not self.delay[1]
        self.window.note_answer(response.timing, is_limiting)
        self.gap = self.gap * 0.9 if self.gap > SHORTEST_GAP / 4 else 0.0
        if started >= self.changed or self.state in (State.SERVING, State.GIVEN_UP):
            self.handle(Event.ANSWER)

    def note_control(self, job: Job, response: Response) -> None:
        """A page is preferred, because images may be served while the application is down."""
        if response.is_page or not self.control_is_page:
            self.control = Job(CONTROL, job.url, cookie=job.cookie, is_test=True)
            self.control_is_page = response.is_page

    def take_failure(self, job: Job, response: Response, started: float) -> None:
        before = self.attempts.get(job.key, Attempt(response, 0, 0))
        self.attempts[job.key] = Attempt(response, before.tries + 1, before.strikes)
        if job.key in self.doubled:
            self.doubled.remove(job.key)
        else:
            self.failed.append(job)
        self.window.note_failure(started)
        self.wait(response.retry_after if response.retry_after <= LONGEST_PAUSE else 0)
        self.last_failure = response
        if started < self.changed and self.state is not State.SERVING:
            return  # It was already out when we noticed the trouble.
        self.failures += 1
        if self.is_limiter and response.status in REFUSALS:
            self.widen_gap(1.4)
        if self.failures < FAILURES_IN_A_ROW:
            return
        if asks_to_wait(response):
            self.handle_refusal()
        elif self.control:
            self.handle(Event.FAILURES)
        elif response.error == "timeout" and self.failures >= MOST_SILENCES:
            self.handle(Event.NO_HOPE)

    def take_control(self, response: Response | None) -> None:
        if response and self.is_failure(response):
            self.last_failure = response
            self.is_to_blame = True
            self.wait(min(response.retry_after, LONGEST_PAUSE))
            self.handle_refusal()
        elif response:
            if self.last_failure.error == "timeout":  # Slow URLs are no reason to crawl slowly.
                self.window.size = max(self.window.size, self.window.first)
            self.handle(Event.ANSWER)

    # The state

    def handle(self, event: Event) -> None:
        if event is Event.ANSWER:
            if self.down_since is not None and self.last_failure.status in REFUSALS:
                self.is_limiter = True
                self.widen_gap(1.4)
            self.failures = 0
            self.down_since = None
        if state := TRANSITIONS.get((self.state, event)):
            self.state = state
            self.changed = time.monotonic()

    def widen_gap(self, factor: float) -> None:
        self.gap = min(max(factor * self.gap, SHORTEST_GAP), LONGEST_GAP)

    def handle_refusal(self) -> None:
        """Pause for as long again as the host has been in trouble, or give it up."""
        now = time.monotonic()
        self.down_since = self.down_since or now
        patience = PATIENCE if self.control else FIRST_PATIENCE
        if now - self.down_since > patience or self.last_failure.retry_after > LONGEST_PAUSE:
            self.handle(Event.NO_HOPE)
        else:
            self.wait(min(max(now - self.down_since, FIRST_BACKOFF / 8), LONGEST_GAP))
            self.handle(Event.REFUSAL)

    # Rounds of retries

    def settle(self) -> None:
        """With nothing left to try, decide what becomes of the jobs that have failed."""
        if self.in_flight or self.state is State.CHECKING:
            return
        if self.state is State.GIVEN_UP:
            self.abandon()
        elif self.failed and not self.queue:
            self.end_round()

    def end_round(self) -> None:
        is_last = any(map(self.is_out_of_tries, self.failed))
        if is_last and self.failures and self.control and not asks_to_wait(self.last_failure):
            if self.state is State.SERVING:
                self.handle(Event.FAILURES)
                return
            self.is_to_blame = True
        verdicts = [(job, self.is_out_of_tries(job)) for job in self.failed]
        self.failed = []
        for job, is_out in verdicts:
            response, tries, strikes = self.attempts.pop(job.key)
            if is_out:
                self.finished.append(
                    (job, self.excused(response) if self.is_to_blame else response)
                )
                continue
            earned = 0 if self.down_since else strikes + (not self.is_to_blame)
            self.attempts[job.key] = Attempt(response, tries, earned)
            self.queue.append(job)
            self.wait(FIRST_BACKOFF * 2 ** min(strikes, 3))
        if self.is_to_blame and self.last_failure.status in REFUSALS:
            self.widen_gap(2)
        self.is_to_blame = False

    def is_out_of_tries(self, job: Job) -> bool:
        response, tries, strikes = self.attempts[job.key]
        retries = self.options.retries
        if response.retry_after > LONGEST_PAUSE or tries > retries + EXTRA_TRIES:
            return True
        if response.error == "timeout" and not self.control:
            return tries > min(retries, 1)
        is_crowd = retries and self.control and response.status and len(self.failed) >= 8
        return not self.is_to_blame and strikes >= retries + (EXTRA_ROUNDS if is_crowd else 0)

    def excused(self, response: Response) -> Response:
        """Return the answer for a URL whose failure was its host's."""
        if asks_to_wait(response):
            return response
        is_limited = self.is_limiter or asks_to_wait(self.last_failure)
        return Response(error="rate-limit" if is_limited else "host-down")

    def abandon(self) -> None:
        for job in [*self.failed, *drained(self.queue)]:
            if job.key in self.obsolete:
                self.obsolete.remove(job.key)
                continue
            self.doubled.discard(job.key)
            had_chances = (
                job.key in self.attempts and not self.control and self.is_out_of_tries(job)
            )
            response = self.attempts.pop(job.key, Attempt(Response(), 0, 0)).response
            if not (had_chances and response.error == "timeout"):
                response = self.excused(response)._replace(abandoned=True)
            self.finished.append((job, response))
        self.failed = []


class Scheduler:
    """Decides which jobs go out when. Nobody sleeps: a host that must wait has a timer."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.capacity = affordable(access.options.threads)
        self.in_flight = 0
        self.hosts: dict[str, Host] = {}
        # Hosts take turns. Those that have yet to answer may be silent, so beyond one request each
        # they share a quarter of the capacity, and what no other host wants.
        self.first_turns: OrderedDict[Host, None] = OrderedDict()
        self.spare_turns: OrderedDict[Host, None] = OrderedDict()
        self.spare_batches: set[Batch] = set()
        self.timers: list[tuple[float, int, Host, Batch | None]] = []
        self.alarms: dict[Host, float] = {}
        self.order = itertools.count()
        self.finished: deque[tuple[Job, Response]] = deque()

    def host(self, url: str) -> Host:
        site = site_of(url)
        if site not in self.hosts:
            options = self.access.options_for(origin_of(url))
            if not site:  # The disk needs no politeness, only enough batches to keep workers busy.
                options = Options({"per_host": 2 * usable_cores(), "retries": 0})
            self.hosts[site] = Host(options, self.finished)
        return self.hosts[site]

    def add(self, job: Job, internal: bool = False) -> None:
        host = self.host(job.url)
        if internal and not host.options.per_host:
            host.window.most = WIDEST_WINDOW
        host.add(job)
        self.wake(host)

    def wake(self, host: Host) -> None:
        (self.spare_turns if host.in_flight and not host.control else self.first_turns)[host] = None

    def set_timer(self, when: float, host: Host, slow_batch: Batch | None = None) -> None:
        heapq.heappush(self.timers, (when, next(self.order), host, slow_batch))

    def slow_down(self, url: str, seconds: float) -> None:
        host, seconds = self.host(url), min(seconds, LONGEST_PAUSE)
        host.delay = max(host.delay[0], seconds), max(host.delay[1], seconds)
        host.wait(seconds)

    def seconds_to_next_timer(self) -> float:
        return max(0.0, self.timers[0][0] - time.monotonic()) if self.timers else LONGEST_PAUSE

    def due_batches(self) -> Iterator[Batch]:
        while self.timers and self.timers[0][0] <= time.monotonic():
            *_, host, slow_batch = heapq.heappop(self.timers)
            if slow_batch:
                host.double(slow_batch)
            self.wake(host)
        while self.in_flight < self.capacity and (turns := self.next_turns()):
            host, _ = turns.popitem(last=False)
            if not host.wants_turn:
                continue
            if host.due <= time.monotonic():
                yield self.take_batch(host)
            elif self.alarms.get(host) != host.due:
                self.alarms[host] = host.due
                self.set_timer(host.due, host)

    def next_turns(self) -> OrderedDict[Host, None]:
        if self.spare_turns and len(self.spare_batches) < self.capacity // 4:
            return self.spare_turns
        return self.first_turns or self.spare_turns

    def take_batch(self, host: Host) -> Batch:
        is_spare = host.in_flight and not host.control
        batch = host.take_batch()
        if is_spare:
            self.spare_batches.add(batch)
        self.in_flight += 1
        is_first_try = host.doubled.isdisjoint(batch.jobs)
        if host.doubles_tries and host.options.timeout and is_first_try:
            self.set_timer(batch.started + host.options.timeout / 5, host, batch)
        self.wake(host)
        return batch

    def take(self, batch: Batch, progress: Progress) -> None:
        host = self.host(batch.origin + "/")
        for key, response in progress.answers:
            host.take(batch.jobs.pop(key), response, batch.started)
        if progress.exhausted and self.capacity == 1:
            raise UsageError("this process cannot open one more file: raise `ulimit -n`")
        if progress.exhausted:
            self.capacity = max(1, min(self.capacity, self.in_flight) * 3 // 4)
        if progress.finished:
            host.in_flight -= 1
            self.in_flight -= 1
            self.spare_batches.discard(batch)
            seconds = FIXED_BATCH_SECONDS if host.options.per_host else BATCH_SECONDS
            fitting = batch.size * seconds / (time.monotonic() - batch.started + 1e-4)
            host.batch_size = max(1, min(int(fitting), 4 * batch.size, LARGEST_BATCH))
        host.settle()
        self.wake(host)


# == Store =========================================================================================

APPLICATION_ID = 0x4C6E6B43
SCHEMA = f"""
    PRAGMA application_id = {APPLICATION_ID};
    CREATE TABLE salt (value BLOB);
    INSERT INTO salt VALUES (randomblob(16));
    CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, targets TEXT, started REAL,
                       total INTEGER, broken INTEGER, unverified INTEGER);  -- NULL until complete
    CREATE TABLE facts (key TEXT PRIMARY KEY, asked TEXT, run INTEGER, checked REAL, response TEXT);
    CREATE TABLE pages (key TEXT PRIMARY KEY, links TEXT, places BLOB, markup BLOB, rest TEXT);
    CREATE TABLE problems (targets TEXT, url TEXT, link TEXT, verdict TEXT, since TEXT, seen REAL,
                           reach TEXT, pages TEXT, PRIMARY KEY (targets, url));
"""
# The script at index N makes version N + 1 from version N. An empty file is version 0.
MIGRATIONS = (
    SCHEMA,
    """
    ALTER TABLE runs ADD COLUMN signed_in INTEGER;
    UPDATE pages SET rest = replace(rest, '"rules":', '"text":');
    """,
)
RUNS_KEPT = 30
SECONDS_KEPT = 90 * 86400
STORED_FIELDS = "status", "location", "covers", "condition", "saved"
STORED_PAGE_FIELDS = (
    "kind", "anchors", "sheets", "padded", "assets", "refresh", "title", "traits", "fingerprints",
    "text",
)  # fmt: skip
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
        self.path = path
        self.setup = setup
        self.targets = targets
        self.json = json
        self.sqlite_error = sqlite3.Error
        self.stale: dict[str, Response] = {}  # Waiting to hear whether they still hold.
        self.asking = functools.cache(self.describe_asking)
        self.slow_digest = functools.cache(self.stretch)
        if os.path.exists(path) and os.path.getsize(path) % 512:  # SQLite would take over 1 byte.
            raise self.not_ours()
        with failing_as(f"cannot write {path}"):  # It may hold a token, and a private site's links.
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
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
        is_empty = not (owner or version or self.query("SELECT 1 FROM sqlite_master"))
        if owner != APPLICATION_ID and not is_empty:
            raise self.not_ours()
        if version > len(MIGRATIONS):
            raise UsageError(f"{self.path} comes from a newer linkcheck (format {version})")
        if steps := "".join(MIGRATIONS[version:]):
            with self.failing():
                self.db.executescript(f"BEGIN; {steps} PRAGMA user_version = {len(MIGRATIONS)};")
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

    def asked_as(self, job: Job) -> str:
        """The cookies that the user gave say who is asking, however the site has renewed them."""
        return self.asking(origin_of(job.url), self.setup.access.cookies.header_for(job.url))

    def describe_asking(self, origin: str, cookie: str) -> str:
        """Digest all that could change an origin's answers. Secrets cannot be read back from it."""
        options = self.setup.access.options_for(origin)
        headers = self.setup.access.headers_for(origin)
        del headers["Host"]
        settings = [getattr(options, name) for name in (*SHAPING_OPTIONS, *TRUST_OPTIONS)]
        if options.mirror and options.state:  # One state may serve several mirrors.
            settings.append(os.path.abspath(options.mirror))
        settings += filter(None, (options.site_url, options.convert_links))
        if options.login and cookie:  # Each sign-in gets new cookies, but is the same user.
            cookie = f"{options.login} {self.setup.options.username}"
        secret = bool(cookie or options.header or "Authorization" in headers)
        return self.slow_digest(repr((settings, headers, cookie)), secret)

    def stretch(self, text: str, secret: bool) -> str:
        rounds = 100_000 if secret else 1
        return hashlib.pbkdf2_hmac("sha256", as_typed(text), self.salt, rounds).hex()[:16]

    def recall(self, job: Job, may_be_cached: bool) -> Response | Job:
        """Return the stored answer if it can stand, or else the job that will get a new one."""
        if not is_storable(job):
            return job
        asked = self.asked_as(job)
        select = "SELECT run, checked, response FROM facts WHERE key = ? AND asked = ?"
        for run, checked, fields in self.query(select, job.key, asked):
            response = Response(**self.json.loads(fields), page=self.load_page(job.key))
            if not self.is_usable(job, response):
                break
            is_young = 0 <= time.time() - checked < self.setup.options.cache_max_age
            is_of_this_run = run == self.run and checked >= self.started
            is_current = is_of_this_run and self.was_with_login(job, response)
            if is_current or (may_be_cached and is_young and (response.status or 0) < 400):
                self.query("UPDATE facts SET run = ? WHERE key = ?", self.run, job.key)
                return response._replace(cached=not is_current)
            if response.condition:
                self.stale[job.key] = response
                return job._replace(condition=response.condition)
        return job

    def is_usable(self, job: Job, response: Response) -> bool:
        status, mirror = response.status or 0, self.setup.mirror
        is_lost = job.save and mirror and status < 300 and not mirror.holds(job.url, response.saved)
        return response.answers(job) and status < 500 and not is_lost

    def was_with_login(self, job: Job, response: Response) -> bool:
        """A stopped run may have lost its login unnoticed, and --login gives the next a new one."""
        if not (self.setup.options.login and job.cookie):
            return True
        page = response.page
        is_anonymous = page and page.kind == "html" and Trait.SIGN_OUT not in page.traits
        return not (is_anonymous or response.location or response.status in (401, 403))

    def remember(self, job: Job, response: Response) -> Response:
        """Store an answer and return it, or what it confirms if it says "not modified"."""
        stale = self.stale.pop(job.key, None)
        if stale and response.status == 304:
            confirm = "UPDATE facts SET run = ?, checked = ? WHERE key = ?"
            self.query(confirm, self.run, time.time(), job.key)
            return stale
        if not is_storable(job):
            return response
        self.query("DELETE FROM pages WHERE key = ?", job.key)
        if response.error or response.retryable or response.cookies:
            self.query("DELETE FROM facts WHERE key = ?", job.key)
            return response
        fields = self.json.dumps({name: getattr(response, name) for name in STORED_FIELDS})
        row = job.key, self.asked_as(job), self.run, time.time(), fields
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

    def was_signed_in(self) -> bool:
        """Say whether the last complete run saw a way to sign out."""
        complete = "SELECT signed_in FROM runs WHERE targets = ? AND total IS NOT NULL"
        return self.query(f"{complete} ORDER BY id DESC LIMIT 1", self.targets) == [(1,)]

    def finish_run(self, run: PastRun, signed_in: bool) -> None:
        update = "UPDATE runs SET total = ?, broken = ?, unverified = ?, signed_in = ? WHERE id = ?"
        self.query(update, run.total, run.broken, run.unverified, signed_in, self.run)

    def forget_answers(self) -> None:
        self.query("DELETE FROM pages WHERE key IN (SELECT key FROM facts WHERE run = ?)", self.run)
        self.query("DELETE FROM facts WHERE run = ?", self.run)

    def save_problems(self, problems: Iterable[Problem]) -> None:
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
    return not (is_file(job.url) or job.is_test or "\n" in job.key)


# == Scope =========================================================================================

FAR = sys.maxsize  # Deeper than any page.
PIECE = 4  # Characters by which a pattern is indexed.


class Prefixes:
    """Some `host/path`, `/path` or paths on disk, matched by whole hosts and segments."""

    def __init__(self, typed: Iterable[str], option: str) -> None:
        self.files: set[str] = set()
        self.paths: dict[str, set[str]] = defaultdict(set)  # By host, or by "" for any.
        self.query_lengths: set[int] = set()  # A prefix that has a query may end anywhere in it.
        for prefix in typed:
            self.files.add(file_link(prefix).removesuffix("/"))
            host, _, path = re.sub(r"(?i)^https?://", "", prefix).partition("/")
            path = comparable(path_of(resolve(f"http://host/{path}"))).removesuffix("/")
            on_disk = host.startswith(".") or os.path.exists(prefix)
            self.paths[host if not host or on_disk else parse_host_name(host, option)].add(path)
            if "?" in path:
                self.query_lengths.add(len(path))

    def __bool__(self) -> bool:
        return bool(self.files)

    def covers(self, link: str) -> bool:
        if is_file(link):
            return not self.files.isdisjoint(self.beginnings(link))
        return self.covers_path(path_of(link), host_names(link))

    def covers_path(self, path: str, hosts: Iterable[str] = ()) -> bool:
        groups = [self.paths[host] for host in ("", *hosts) if host in self.paths]
        beginnings = self.beginnings(comparable(path)) if groups else []
        return any(not group.isdisjoint(beginnings) for group in groups)

    def beginnings(self, path: str) -> list[str]:
        ends = [match.start() for match in compiled("[/?]|$").finditer(path)]
        within_query = (end for end in self.query_lengths if "?" in path[:end])
        return [path[:end] for end in (*ends, *within_query)]


def required_pieces(pattern: re.Pattern[str]) -> list[str]:
    """Return pieces of text, in lower case, that any match of a pattern must hold."""
    if pattern.flags & re.VERBOSE or re.search(r"\\[xuUN\d]|\(\?[#\w]*[#x]", pattern.pattern):
        return []
    literals, depth = "", 0
    for token in re.findall(r"(?s)\\.|\[\^?\]?(?:\\.|[^\]])*\]|\{[\d,]*\}|.", pattern.pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            return []
        if token[0] in "*?{":  # What came before may be absent.
            literals = literals[:-1]
        is_literal = not depth and re.fullmatch(r"(?a)[-\w/:=&%@~,#]|\\[^\w\x80-\U0010ffff]", token)
        literals += token[-1].lower() if is_literal else "\n"
    pieces = (literals[n : n + PIECE] for n in range(len(literals) - PIECE + 1))
    return [piece for piece in pieces if "\n" not in piece]


class Patterns:
    """The user's regular expressions. In a long list, each is filed under the rarest piece of
    text that it requires, so that a URL is tried against the few that could match it.
    """

    def __init__(self, patterns: Sequence[re.Pattern[str]]) -> None:
        self.by_piece: dict[str, list[re.Pattern[str]]] = defaultdict(list)
        pieces = {p: required_pieces(p) if len(patterns) > 16 else [] for p in patterns}
        counts = Counter(itertools.chain(*pieces.values()))
        for pattern in pieces:
            self.by_piece[min(pieces[pattern], key=counts.__getitem__, default="")].append(pattern)

    def __bool__(self) -> bool:
        return bool(self.by_piece)

    def matches(self, text: str) -> Iterator[re.Match[str]]:
        keys = {""}
        if len(self.by_piece) > 1 or "" not in self.by_piece:
            lower = text.lower()
            keys.update([lower[n : n + PIECE] for n in range(len(lower) - PIECE + 1)])
        candidates = (p for key in self.by_piece.keys() & keys for p in self.by_piece[key])
        return filter(None, (pattern.search(text) for pattern in candidates))


class Scope:
    """The user's policies, as questions about one URL."""

    def __init__(self, setup: Setup) -> None:
        options = self.options = setup.options
        self.tree = setup.tree
        self.access = setup.access
        self.display = Display(setup.tree, ())
        self.start_pages = {re.split("[?#]", url)[0] for url in setup.start_urls}
        self.start_directories: dict[str, str] = {}  # By site.
        self.sites = set(map(site_of, setup.start_urls))
        self.ignored = Prefixes(options.ignore, "--ignore")
        self.within = Prefixes(filter(None, [options.within]), "--within")
        self.excluded = Patterns(options.exclude)
        self.included = Patterns(options.include)
        self.vouched = Patterns(options.safe)
        self.deepest = FAR if options.depth is None else options.depth
        self.is_internal = functools.lru_cache(maxsize=1024)(self.has_site_of)

    def adopt_site(self, start_url: str) -> None:
        self.sites.add(site_of(start_url))
        directory = directory_of(start_url)
        known = self.start_directories.setdefault(site_of(start_url), directory)
        self.start_directories[site_of(start_url)] = min(known, directory)
        self.is_internal.cache_clear()

    def has_site_of(self, url: str) -> bool:
        if not is_web(url):
            return is_local(url)
        return site_of(url) in self.sites or self.access.has_accepted_host(url)

    def policy(self, url: str) -> str:
        return self.options.internal if self.is_internal(url) else self.options.external

    def is_excluded(self, link: str) -> bool:
        ignored = self.ignored and self.is_under(self.ignored, unmarked(link))
        return bool(ignored) or self.matches(self.excluded, link)

    def is_under(self, prefixes: Prefixes, link: str) -> bool:
        """A file goes by its path, and by the address that it will be published at."""
        if prefixes.covers(link):
            return True
        if not is_file(link):
            return False
        if published := self.tree.published_url(link):
            return prefixes.covers(published)
        path = self.tree.path_on_site(link)
        return path is not None and prefixes.covers_path("/" + path)

    def matches(self, patterns: Patterns, link: str) -> bool:
        """A relative path matches with and without `./`, however its target was typed."""
        if not patterns:
            return False
        shown = self.display.link(link)
        if not is_local(link) or shown.startswith(("/", "../")):
            return any(patterns.matches(shown))
        path = shown.removeprefix("./")
        dotted = (match for match in patterns.matches("./" + path) if match.end() > 2)
        return any(patterns.matches(path)) or any(dotted)

    def skip_reason(self, url: str, is_link: bool = True) -> str | None:
        """--include narrows links, but not the robots.txt and sitemaps that we look for."""
        if not (is_web(url) or is_file(url) or mark_of(url)):
            return "scheme"
        if is_link and self.included and not self.matches(self.included, url):
            return "excluded"
        if self.policy(url) == "ignore" and mark_of(url) != Mark.MALFORMED:
            return "excluded" if self.is_excluded(url) else "ignored"
        return self.forbids(url)

    def forbids(self, url: str) -> str | None:
        """Return why a URL is not requested even if a start URL leads there."""
        if self.is_excluded(url):
            return "excluded"
        has_login = is_web(url) and self.access.sends_credentials(url)
        acts = looks_like_action(url, self.start_pages) if has_login else locks_page(url)
        return "action" if acts and not self.matches(self.vouched, url) else None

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
        if self.is_internal(url):
            return self.options.robots and is_web(url)
        return (listed or self.options.external == "follow") and is_web(url)


def is_trap(url: str) -> bool:
    """A relative link that nests in itself makes paths without end."""
    if url.count("/") < 5:
        return False
    segments = [segment for segment in path_of(url).partition("?")[0].split("/") if segment]
    return len(segments) - len(set(segments)) > 3 and max(Counter(segments).values()) > 4


# == Families ======================================================================================

# Filters, calendars and session ids make URLs without end. Those that differ only in their query or
# in a date are a family. A page is news to its family if it has a new title or a new link out of
# the family. Once enough pages have been no news, a member is requested only if most pages with
# the same keys were news, as a wiki's articles are among its histories and diffs.

ID_KEY = r"(?i)(?:^|[_-])(?:id|uuid|guid|p)$"
RANDOM_VALUE = r"(?=\D*\d)[\w-]{16,}"


def family_of(url: str) -> str:
    path = DATE.sub("DATE", compiled(r";[^/?#]*|[?#].*").sub("", path_of(url)))
    if "%3D" in url.partition("?")[2]:  # Each row of a list carries the list's query along.
        path = compiled(r"/\d+(?=/|$)").sub("/N", path)
    return site_of(url) + path


def keys_of(url: str) -> frozenset[str]:
    return frozenset(key for key, _ in parameters_of(url))


def names_item(keys: frozenset[str]) -> bool:
    return len(keys) <= 2 and any(map(compiled(ID_KEY).search, keys))


def link_gist(link: str, page_url: str, echoes: Collection[tuple[str, str]]) -> str:
    """Return a link without what it repeats of its page's address, or has afresh on each page."""
    if not is_family_member(link):
        return link
    kept = [
        (key, value)
        for key, value in parameters_of(link)
        if (key, value) not in echoes
        and not compiled("[/?=]").search(value)
        and (compiled(ID_KEY).search(key) or not compiled(RANDOM_VALUE).fullmatch(value))
    ]
    gist = compiled(r";[^/]*").sub("", link.partition("?")[0]) + repr(kept)
    return DATE.sub("", gist) if DATE.search(path_of(page_url)) else gist


class Family:
    def __init__(self, name: str, most_repeats: int) -> None:
        self.name = name
        self.most_repeats = most_repeats
        self.repeats = 0  # Pages that were no news.
        # For each set of keys: news less repeats.
        self.balance: Counter[frozenset[str]] = Counter()
        self.ids: set[object] = set()
        self.titles: set[str] = set()
        self.words: set[str] = set()
        self.links: set[str] = set()
        self.under_way: set[str] = set()
        self.offered: set[str] = set()
        self.waiting: deque[str] = deque()
        self.declined: list[str] = []

    def note_page(self, url: str, title: str, links: Collection[str]) -> set[str]:
        """Count a page as news or not. Return its links that may only lead to more of the same:
        those to the family, and those that respell earlier ones.
        """
        keys, echoes = keys_of(url), set(parameters_of(url))
        kin = {link for link in links if family_of(link) == self.name}
        onward = [link for link in links if link not in kin or self.is_item(link, keys)]
        gists = {link: link_gist(link.partition("#")[0], url, echoes) for link in onward}
        known = {link for link in onward if gists[link] in self.links}
        self.links.update(gists.values())
        is_news = self.note_title(title, url) or len(known) < len(onward)
        self.repeats += not is_news
        self.balance[keys] += 1 if is_news else -1
        return kin | {link for link in known if is_web(link) and is_family_member(link)}

    def is_item(self, link: str, listing_keys: frozenset[str]) -> bool:
        """Say whether a member is to its page what /?p=7 is to /?paged=2."""
        keys = keys_of(link.partition("#")[0])
        return keys != listing_keys and names_item(keys) and self.balance[keys] >= 0

    def note_title(self, title: str, url: str) -> bool:
        """A number tells items apart, but not months or result pages. Many filters make titles
        that only recombine old words.
        """
        keys = keys_of(url)
        ids = tuple(pair for pair in parameters_of(url) if compiled(ID_KEY).search(pair[0]))
        is_new_item = names_item(keys) and ids not in self.ids
        words = compiled(r"\w+" if is_new_item else r"\b[^\W\d]+\b").findall(title.lower())
        is_new = " ".join(words) not in self.titles
        has_new_word = not self.words.issuperset(words)
        self.ids.add(ids)
        self.titles.add(" ".join(words))
        self.words.update(words)
        return has_new_word or (is_new and len(keys) <= 2)

    def wants(self, url: str) -> bool:
        return self.repeats < self.most_repeats or self.balance[keys_of(url)] > 0

    def offer(self, url: str) -> None:
        if url not in self.offered:
            self.offered.add(url)
            self.waiting.append(url)

    def admit(self) -> Iterator[str]:
        """Yield the waiting members to request now: few enough that the rest can be spared."""
        while self.waiting and len(self.under_way) < max(8, self.most_repeats - self.repeats):
            url = self.waiting.popleft()
            if self.wants(url):
                self.under_way.add(url)
                yield url
            else:
                self.declined.append(url)


# == Answers =======================================================================================


class Pending(Exception):
    """An answer has been asked for and is not in yet. Whoever needs it starts again when it is."""

    def __init__(self, key: str) -> None:
        self.key = key


class Answers:
    """The answer to each job so far, from this run or from the store."""

    def __init__(self, setup: Setup, store: Store | None) -> None:
        self.options = setup.options
        self.store = store
        self.scheduler = Scheduler(setup.access)
        self.responses: dict[str, Response] = {}
        self.pending: set[str] = set()
        self.doubted: set[str] = set()
        self.room = self.options.max_urls
        self.overflowed = False

    def get(self, job: Job, internal: bool) -> Response:
        """Return the answer to a job, or ask for it and raise Pending."""
        known = self.responses.get(job.key)
        if known and known.answers(job):
            return known
        if job.key in self.pending:
            raise Pending(job.key)
        is_counted = not (known or job.is_test)
        if is_counted and self.room <= 0:
            self.overflowed = True
            raise Pending(job.key)
        may_be_cached = not internal and job.key not in self.doubted
        recalled = self.store.recall(job, may_be_cached) if self.store else job
        # What a resumed run replays is free, so that the same limit lets it go further.
        if is_counted and (isinstance(recalled, Job) or not self.options.resume):
            self.room -= 1
        if isinstance(recalled, Response):
            self.responses[job.key] = recalled
            if not recalled.cached:  # The host was answering when this run began.
                self.scheduler.host(job.url).note_control(job, recalled)
            return recalled
        self.pending.add(job.key)
        self.scheduler.add(recalled, internal)
        raise Pending(job.key)

    def doubt(self, keys: Iterable[str]) -> None:
        """Have these cached answers asked for anew."""
        for key in set(keys) - self.doubted:
            self.doubted.add(key)
            del self.responses[key]

    def arrivals(self) -> Iterator[tuple[str, Response]]:
        """File the new answers, and yield them with their keys."""
        for job, answer in drained(self.scheduler.finished):
            response = self.store.remember(job, answer) if self.store else answer
            self.pending.remove(job.key)
            self.responses[job.key] = response
            yield job.key, response


# == Navigation ====================================================================================

# A link is followed hop by hop through the answers that are known, until its end or until one is
# Pending. Each hop passes the same gate, and may first need its site's robots.txt and the probe
# for a name that cannot exist. Those are followed in just the same way.

# What is known of a marked link without asking.
MARKED_ANSWERS = {
    Mark.MALFORMED: Response(error="bad-url"),
    Mark.UNROOTED: Response(error="ignored"),
    Mark.OUTSIDE: Response(404, detail="outside the repository or the site"),
    Mark.TEMPLATE: Response(error="template"),
    Mark.UNBUILT: Response(error="unbuilt"),
}


class Role:
    """Why a URL is visited. Roles only add up and depths only shrink, so the order in which
    answers come cannot change the outcome.
    """

    START = "a target names it"
    LISTED = "a sitemap lists it"
    SITEMAP = "it is expected to be a sitemap"
    SHEET = "a page loads it as a stylesheet"
    ASSET = "a page loads it as a script, a style or an image"
    ANCHORED = "a link to it has a fragment"
    FROM_INSIDE = "an internal page links to it"


@functools.cache
def with_role(roles: frozenset[str], role: str) -> frozenset[str]:
    """A million visits share a dozen sets."""
    return roles | {role}


class Chain(NamedTuple):
    """Where a link leads."""

    end: str
    response: Response  # At the end.
    redirects: Sequence[Redirect] = ()
    cached: Sequence[str] = ()  # The keys of the hops that only an earlier run has asked.
    fragment: str | None = None  # A Location's own, which replaces the link's.


class Verdict(NamedTuple):
    verdict: str
    reason: str | None


class Visit:
    """A URL that is linked to, and what the crawl has made of it so far."""

    __slots__ = "chain", "depth", "is_queued", "roles", "url", "verdict"

    def __init__(self, url: str) -> None:
        self.url = url
        self.depth = FAR
        self.roles: frozenset[str] = frozenset()
        self.is_queued = False  # It is going to be looked at again in any case.
        self.chain: Chain | None = None
        self.verdict: Verdict | None = None


# Given the URL of a hop, returns the job to ask for it, or the reason for not asking.
Planner = Callable[[str], Union[Job, str]]


class Navigator:
    def __init__(self, setup: Setup, scope: Scope, answers: Answers) -> None:
        self.options = setup.options
        self.cookies = setup.access.cookies
        # A start page may renew the user's cookies. Sending the old ones again can look like theft.
        self.renewed: list[Cookie] = []
        self.mirror = setup.mirror
        self.scope = scope
        self.answers = answers
        self.robots: dict[str, Robots] = {}  # By origin.
        self.robots_failure: str | None = None
        self.probes: dict[str, Chain | None] = {}  # By site.
        self.failed_probes: list[str] = []
        self.probe_name = f"linkcheck-probe-{os.urandom(6).hex()}"

    def follow(self, url: str, plan: Planner, is_start: bool = False, once: bool = False) -> Chain:
        """Return where a URL leads. With `once`, a redirect is the end."""
        redirects: list[Redirect] = []
        keys: list[str] = []
        cached: list[str] = []
        cookies: list[Cookie] = []
        fragment = None
        while True:
            job = plan(url)
            if isinstance(job, str) or mark_of(url):
                answer = Response(error=job) if isinstance(job, str) else MARKED_ANSWERS[url[0]]
                break
            job = self.with_cookies(job, cookies)
            if job.key in keys or len(redirects) > self.options.max_redirects:
                detail = "" if job.key in keys else "more hops than --max-redirects"
                answer = Response(error="redirect-loop", detail=detail)
                break
            answer = self.answers.get(job, is_start or self.scope.is_internal(url))
            keys.append(job.key)
            if answer.cached:
                cached.append(job.key)
            is_redirect = answer.status in REDIRECTS  # Else the disk serves another file for it.
            cookies += cookies_set(answer.cookies, url) if answer.cookies else ()
            if not answer.location or (is_redirect and once):
                break
            url, mark, own_fragment = answer.location.partition("#")
            fragment = own_fragment if mark else fragment
            if is_redirect and answer.status:
                redirects.append(Redirect(answer.status, url))
        if is_start and cookies and self.cookies.header_for(url):
            self.renew(cookies)
        return Chain(url, answer, redirects or (), cached or (), fragment)

    def renew(self, cookies: list[Cookie]) -> None:
        """A deleted cookie is only no longer renewed, since the user's own may be the login."""
        latest = {(c.domain, c.path, c.name): c for c in (*self.renewed, *cookies)}
        self.renewed = [cookie for cookie in latest.values() if cookie.value]

    def with_cookies(self, job: Job, of_chain: list[Cookie]) -> Job:
        given = self.cookies.header_for(job.url) if is_web(job.url) else ""
        # Only where the user's cookies go are actions held back. A start is always asked alike.
        renewed = self.renewed if given and not job.is_start else []
        if not (renewed or of_chain):
            return job._replace(cookie=given) if given else job
        cookie = self.cookies.header_for(job.url, [*renewed, *of_chain])
        # With a new cookie, the same URL is a new question and no loop.
        is_new = of_chain and (renewed or cookie != given)
        return job._replace(key=f"{job.key}\n{cookie}" if is_new else job.key, cookie=cookie)

    # Links

    def follow_link(self, visit: Visit) -> Chain:
        plan = functools.partial(self.plan_hop, visit)
        return self.follow(visit.url, plan, Role.START in visit.roles, self.options.no_redirects)

    def follow_sitemap(self, url: str) -> Chain:
        def plan(hop: str) -> Job | str:
            return self.bars(hop) or Job(hop, hop, READ_SITEMAP)

        return self.follow(url, plan)

    def bars(self, url: str) -> str | None:
        """Return why a URL that we look for ourselves is not to be requested."""
        reason = self.scope.skip_reason(url, is_link=False)
        if not reason and self.scope.obeys_robots(url):
            return None if self.robots_of(origin_of(url)).allows(url) else "robots"
        return reason

    def plan_hop(self, visit: Visit, url: str) -> Job | str:
        scope, is_start = self.scope, Role.START in visit.roles
        if is_start and (is_web(url) or is_file(url)):  # It may lead to a site that has moved.
            reason = None if url == visit.url else scope.forbids(url)
        else:
            reason = scope.skip_reason(url, is_link=Role.SITEMAP not in visit.roles)
        if reason:
            return reason
        if not is_web(url):
            return Job(url, url, self.read_level(visit, url))
        internal, may_read = scope.is_internal(url), self.robots_allow(visit, url)
        if not may_read and (internal or Role.FROM_INSIDE not in visit.roles):
            return "robots"
        read = self.read_level(visit, url) if may_read else READ_NOTHING
        probe = self.catch_all(url) if internal and not is_start else None
        survey = is_start or probe is not None
        read = max(read, READ_PAGE) if survey else read
        save = bool(self.mirror) and (is_start or (internal and scope.is_within(url)))
        method = "HEAD" if self.options.method == "head" and not (read or save) else "GET"
        page = probe.response.page if probe and not probe.redirects else None
        stand_in = page.fingerprints if page else ()
        return Job(url, url, read, survey, method, save, stand_in, is_start=is_start)

    def read_level(self, visit: Visit, url: str) -> int:
        roles = visit.roles
        if Role.START in roles or Role.SITEMAP in roles:
            return READ_SITEMAP
        wanted = (
            self.scope.follows(url, visit.depth)
            or (Role.ANCHORED in roles and self.scope.checks_anchors(url))
            or Role.SHEET in roles
            or Role.LISTED in roles
        )
        return READ_PAGE if wanted and not is_trap(url) else READ_NOTHING

    # robots.txt

    def robots_allow(self, visit: Visit, url: str) -> bool:
        """A start URL is always allowed, but waits to learn the Crawl-delay."""
        if not self.scope.obeys_robots(url, Role.LISTED in visit.roles):
            return True
        return self.robots_of(origin_of(url)).allows(url) or Role.START in visit.roles

    def follow_robots(self, origin: str) -> Chain:
        def plan(url: str) -> Job | str:
            reason = url != origin + "/robots.txt" and self.scope.skip_reason(url, is_link=False)
            return reason or Job(f"robots {url}", url, READ_TEXT)

        return self.follow(origin + "/robots.txt", plan)

    def robots_of(self, origin: str) -> Robots:
        """By RFC 9309, a robots.txt that cannot be had for a failure forbids everything."""
        if origin not in self.robots:
            response = self.follow_robots(origin).response
            text = response.page.text if response.page else ""
            if is_trouble(response) and response.error != "redirect-loop":
                text = "User-agent: *\nDisallow: /"
                if self.scope.is_internal(origin + "/"):
                    answer = response.status or response.error
                    self.robots_failure = (
                        f"{origin}/robots.txt gave {answer}, which forbids the whole site"
                    )
            agent = dict(self.options.header).get("User-Agent", self.options.user_agent)
            self.robots[origin] = Robots(text, agent)
            self.answers.scheduler.slow_down(origin + "/", self.robots[origin].delay)
        return self.robots[origin]

    # Tests of the site

    def follow_test(self, url: str, name: str) -> Chain:
        """Ask for a page afresh, outside the crawl. Tests with different names share no answer."""

        def plan(hop: str) -> Job | str:
            reason = None if hop in self.answers.responses else self.bars(hop)
            return reason or Job(f"{name} {hop}", hop, READ_PAGE, survey=True, is_test=True)

        return self.follow(url, plan)

    def catch_all(self, url: str) -> Chain | None:
        """Return the page that an internal site gives for any name, if it has one."""
        site = site_of(url)
        if site not in self.probes:
            directory = self.scope.start_directories.get(site) or origin_of(url) + "/"
            probe = directory + self.probe_name
            chain = self.follow_test(probe, "probe")
            is_page = chain.response.page and not ends_at_sign_in(probe, chain)
            self.probes[site] = chain if is_page else None
            self.failed_probes += [site] * is_trouble(chain.response)
        return self.probes[site]


def is_trouble(response: Response) -> bool:
    """Say whether a request failed without telling whether the URL exists."""
    if response.error:
        return REASONS[response.error].verdict != "skipped"
    return (response.status or 0) >= 500 or response.status == 429


def ends_at_sign_in(link: str, chain: Chain) -> bool:
    """A chain that passes a sign-in address and comes back to where it was has signed in."""
    if not chain.redirects or signs_in(link):
        return False
    urls = [link, *(hop.url for hop in chain.redirects)]
    paths = list(map(segments_of, urls))
    for n, url in enumerate(urls):
        if signs_in(url) or any(map(says_sign_in, set(paths[n]).difference(paths[0]))):
            came_back = paths[-1] in paths[:n] and not signs_in(chain.end)
            return not came_back or bool(chain.response.error)
    return False


# == Verdicts ======================================================================================

OK = Verdict("ok", None)


class Result(NamedTuple):
    """The verdict on one link, with the fields of the JSON report. Later steps make new ones."""

    link: str  # As the crawl spells it.
    url: str  # As it is shown.
    verdict: str
    reason: str | None
    status: int | None
    detail: str | None
    redirects: Sequence[Redirect]
    moved_to: str | None  # The address to use instead, after a permanent redirect.
    internal: bool
    start: bool
    depth: int
    fails: bool
    locate: Callable[[str], list[Source]]
    own_sources: list[Source] | None = None  # Where only some of the occurrences are at fault.
    hint: str | None = None
    fix: str | None = None  # The link that a patch would put in its place.
    new: bool | None = None
    since: str | None = None

    def __repr__(self) -> str:
        return f"<Result {self.verdict} {self.label} {self.url}>"

    def __hash__(self) -> int:
        return hash(self.link)

    @property
    def sources(self) -> list[Source]:
        return self.locate(self.link) if self.own_sources is None else self.own_sources

    @property
    def is_problem(self) -> bool:
        return self.verdict in ("broken", "unverified")

    @property
    def needs_attention(self) -> bool:
        """A permanent redirect is no problem, but can fail a run."""
        return self.fails or self.is_problem

    @property
    def label(self) -> str:
        """The status, or the reason where a status is missing or would look better than it is."""
        status = self.status or 0
        is_telling = self.reason is None or (status >= 400 and self.reason in TOLD_BY_STATUS)
        return str(status if is_telling else self.reason)

    def judged(self, verdict: str, reason: str, fail_on: str) -> Result:
        """Return this result with another verdict."""
        failing = fails(verdict, self.status, False, fail_on)
        return self._replace(verdict=verdict, reason=reason, fails=failing, moved_to=None)


TOLD_BY_STATUS = "status", "refused", "rate-limit"


@functools.cache
def verdict_for(reason: str) -> Verdict:
    return Verdict(REASONS[reason].verdict, reason)


def judge(link: str, chain: Chain, scope: Scope) -> Verdict:
    """Judge a link by its last answer."""
    response = chain.response
    status, error = response.status or 0, response.error
    is_fault = error not in (None, "redirect-loop") and is_trouble(response)
    if chain.redirects and status < 404 and not is_fault and ends_at_sign_in(link, chain):
        return verdict_for("login")
    is_rejected = status >= 400 or error == "refused"
    if is_rejected and scope.access.options_for(origin_of(chain.end)).accepts(status):
        return OK
    if error:
        return verdict_for(error)
    if status < 400:
        return OK
    if status == 429 or (status == 503 and response.retry_after):
        return verdict_for("rate-limit")
    if status == 401 and signs_in(chain.end):
        return verdict_for("login")
    if status in (401, 403, 999) and not scope.is_internal(chain.end):
        return verdict_for("refused")
    return verdict_for("status")


def judge_against_probe(visit: Visit, chain: Chain, probe: Chain, probe_name: str) -> Verdict:
    """Judge a page on a site that gives a page for any name."""
    page, stand_in = chain.response.page, probe.response.page
    if not (page and stand_in) or set(page.fingerprints).isdisjoint(stand_in.fingerprints):
        return OK
    is_redirected = probe_name not in probe.end.partition("?")[0]
    if is_redirected and page_name(visit.url) == page_name(chain.end):  # It is that page's address.
        return OK
    address = probe.end.partition("?")[0] if is_redirected else ""
    is_error = Trait.ERROR in stand_in.traits or compiled(SAYS_ERROR).search(path_of(address))
    is_home = Role.START in visit.roles or not page_name(visit.url)
    if is_error or (not is_home and (Role.ASSET in visit.roles or is_asset(visit.url))):
        return Verdict("broken", "soft-404")
    return OK if is_home else verdict_for("soft-404")


def page_name(url: str) -> str:
    """Return a path without the parts in which the addresses of one page differ."""
    return compiled(r"(?:/index)?\.(?:html?|php)$|/$").sub("", path_of(url).partition("?")[0])


def moved_to(chain: Chain) -> str | None:
    """Return where the permanent redirects at the head of a chain lead."""
    if not chain.redirects:
        return chain.response.location if chain.response.status in (301, 308) else None
    permanent = list(itertools.takewhile(lambda hop: hop.status in (301, 308), chain.redirects))
    fragment = f"#{chain.fragment}" if chain.fragment and permanent == chain.redirects else ""
    return permanent[-1].url + fragment if permanent else None


def fails(verdict: str, status: int | None, has_moved: bool, level: str) -> bool:
    if verdict == "broken":
        threshold = "broken" if status else "network"
    elif verdict == "unverified":
        threshold = "unverified"
    elif has_moved:
        threshold = "redirect"
    else:
        return False
    return FAIL_LEVELS.index(level) >= FAIL_LEVELS.index(threshold)


def needs_target(fragment: str) -> bool:
    name = fragment.partition(":~:")[0]
    return name[:1] not in "/!" and name.lower() != "top"


def letters_and_breaks(name: str, separators: str) -> tuple[str, set[int]]:
    """Return a name's letters and digits, and after how many of them each separator stands."""
    words = compiled(separators).split(unicodedata.normalize("NFKD", name.lower()))
    bare = ["".join(filter(str.isalnum, word)) for word in words]
    letters = "".join(bare)
    return letters, set(itertools.accumulate(map(len, bare))) - {0, len(letters)}


@functools.lru_cache(maxsize=256)
def slug_index(anchors: frozenset[str]) -> dict[str, list[set[int]]]:
    index = defaultdict(list)
    for letters, breaks in (letters_and_breaks(anchor, "[- ]") for anchor in anchors):
        index[letters].append(breaks)
    return index


def has_slug(anchors: frozenset[str], name: str) -> bool:
    """Every generator keeps a heading's letters and separates its words. Punctuation varies."""
    letters, breaks = letters_and_breaks(name, r"[-_.:/ ]")
    return any(needed <= breaks for needed in slug_index(anchors).get(letters, ()))


def lacks_anchor(page: Page, fragment: str) -> bool:
    if page.kind not in ("html", *MARKDOWN_KINDS) and not page.kind.endswith(" source"):
        return False
    name = fragment.partition(":~:")[0]
    spellings = {name, unquote(name)}
    if not needs_target(fragment) or not page.anchors.isdisjoint(spellings):
        return False
    if page.kind == "html":  # In a listing of source code, a script marks a range of lines.
        is_range = compiled(r"L?\d+-L?\d+").fullmatch(name)
        return not (is_range and page.anchors.issuperset(name.split("-")))
    if re.fullmatch(r"readme|L\d+(C\d+)?(-L\d+(C\d+)?)?", name):  # GitHub adds these.
        return False
    if page.kind in ("markdown", "mdx"):
        spellings |= {s.lower() for s in spellings} | {unquote(name).removeprefix("user-content-")}
        return page.anchors.isdisjoint(spellings)  # GitHub ignores case here.
    is_automatic = re.match(r"_top$|(?:user-content-)?(?:fn|footnote)(?:ref)?[-:\d]", name)
    return not (is_automatic or has_slug(page.anchors, unquote(name)))


def result_of(
    visit: Visit,
    link: str,
    verdict: Verdict,
    scope: Scope,
    display: Display,
    locate: Callable[[str], list[Source]],
) -> Result:
    """Make the result for a visit's URL, or for a link to one of its anchors."""
    chain = visit.chain
    assert chain
    status = chain.response.status
    new_address = moved_to(chain) if verdict is OK else None
    return Result(
        link,
        display.link(link),
        verdict.verdict,
        verdict.reason,
        status,
        chain.response.detail or None,
        chain.redirects and [Redirect(code, display.link(url)) for code, url in chain.redirects],
        new_address and display.link(new_address),
        scope.is_internal(visit.url),
        Role.START in visit.roles and link == visit.url,
        visit.depth,
        fails(verdict.verdict, status, bool(new_address), scope.options.fail_on),
        locate,
    )


# == Crawl =========================================================================================

# One thread owns all the state of a run, and workers only answer jobs. The Crawler takes each URL
# from a link to a Chain and a verdict, and takes the links of the pages that it may follow. The
# Driver gives it its answers, and leads it through the phases of a run.


class Watcher:
    """Is told how a crawl goes, and can stop it."""

    interrupted = False
    wants_sound_links = False

    def found(self, result: Result) -> None:
        """Hear of a link as soon as it is judged. Only the report has its places."""

    def tick(self, done: int, queued: int) -> None:
        pass


class Anchors:
    """The links with a fragment. One is missing if it is used and its page does not define it."""

    def __init__(self, crawler: Crawler) -> None:
        self.crawler = crawler
        self.scope = crawler.scope
        self.waiting: dict[str, list[str]] = {}  # The links that wait for each URL's page.
        self.pages: dict[str, Page] = {}  # By the URL that leads there.
        self.missing: dict[str, tuple[Verdict, Page]] = {}
        self.forwarded: set[tuple[str, str]] = set()  # Links, and stubs that they have passed.

    def use(self, link: str, visit: Visit) -> None:
        """Look for a link's fragment on a visit's page, now or when that is known."""
        fragment = link.partition("#")[2]
        if page := self.pages.get(visit.url):
            if link not in self.missing and lacks_anchor(page, fragment):
                self.miss(link, visit, page)
        elif needs_target(fragment):
            self.waiting.setdefault(visit.url, []).append(link)
            if Role.ANCHORED not in visit.roles:
                visit.roles = with_role(visit.roles, Role.ANCHORED)
                if visit.depth < FAR:
                    self.crawler.enqueue(visit)

    def define(self, visit: Visit, chain: Chain, page: Page) -> None:
        if chain.fragment is None and self.scope.checks_anchors(chain.end):
            self.pages[visit.url] = page
            for link in self.waiting.pop(visit.url, ()):
                if link.partition("#")[2] not in page.anchors:
                    self.use(link, visit)

    def miss(self, link: str, visit: Visit, page: Page) -> None:
        if visit.chain and visit.chain.cached:
            self.crawler.answers.doubt(visit.chain.cached)
            del self.pages[visit.url]
            self.use(link, visit)
            self.crawler.enqueue(visit)
        elif page.refresh and (link, visit.url) not in self.forwarded:
            self.forwarded.add((link, visit.url))
            if "#" not in page.refresh:  # Else the stub has a fragment of its own.
                self.crawler.add(page.refresh, visit.depth + 1, Role.FROM_INSIDE)
                self.use(link, self.crawler.visits[page.refresh])
        else:
            reason = "unbuilt" if Trait.DYNAMIC in page.traits else "anchor"
            verdict = verdict_for("excluded" if self.scope.is_excluded(link) else reason)
            self.missing[link] = verdict, page
            self.crawler.announce(self.crawler.visits[link.partition("#")[0]], link, verdict)


class Variants:
    """The links that may lead on without end: those within a family, and those with a query on a
    page marked nofollow. They are held, with no visit, until another page links there or their
    family admits them. Those that are left at the end are skipped.
    """

    def __init__(self, crawler: Crawler) -> None:
        self.crawler = crawler
        self.scope = crawler.scope
        self.held: dict[str, dict[str, int]] = {}  # For each URL, its links and their depths.
        self.families: dict[str, Family] = {}
        self.nofollow_sites: set[str] = set()  # Their start pages are marked, as on staging.

    def hold_back(self, url: str, page: Page, depth: int, is_first_sight: bool) -> list[str]:
        """Return the links of a page that are to be checked in any case."""
        links = page.links
        if not (is_web(url) and page.kind == "html"):
            return links
        if Trait.NOFOLLOW in page.traits and site_of(url) not in self.nofollow_sites:
            barred = {link for link in links if "?" in link and self.scope.is_internal(link)}
            self.hold(barred, depth)
            links = [link for link in links if link not in barred]
        if not is_family_member(url):
            return links
        if is_first_sight:
            variants = self.family(url).note_page(url, page.title, set(links))
        else:  # It was reached by a shorter route, which only makes its links less deep.
            variants = set(links)
        self.hold(variants, depth)
        for link in links:
            if link in variants and (target := link.partition("#")[0]) in self.held:
                family = self.family(target)
                family.offer(target)
                self.admit(family)
        return [link for link in links if link not in variants]

    def family(self, url: str) -> Family:
        name = family_of(url)
        if name not in self.families:
            self.families[name] = Family(name, self.scope.options.max_variants)
        return self.families[name]

    def hold(self, links: Iterable[str], depth: int) -> None:
        for link in links:
            url = link.partition("#")[0]
            if url in self.crawler.visits:
                self.crawler.add_links([link], depth, self.scope.is_internal(url))
            else:
                depths = self.held.setdefault(url, {})
                depths[link] = min(depth, depths.get(link, FAR))

    def release(self, url: str) -> None:
        for link, depth in self.held.pop(url, {}).items():
            self.crawler.add_links([link], depth, self.scope.is_internal(url))

    def admit(self, family: Family) -> None:
        for url in family.admit():
            visit = self.crawler.visits.get(url)
            self.release(url)
            # No request starts for it now, so it takes no turn.
            if visit or self.crawler.visits[url] in self.crawler.too_deep:
                family.under_way.discard(url)

    def readmit(self) -> None:
        """Look again at the members that were declined. Pages like them may have proved news."""
        for family in self.families.values():
            family.waiting += family.declined
            family.declined = []
            self.admit(family)

    def skip_held(self) -> None:
        declined = {url for family in self.families.values() for url in family.declined}
        offered = {url for family in self.families.values() for url in family.offered}
        for url, depths in self.held.items():
            self.crawler.link_depths[True].update(depths)
            if url in self.crawler.visits:
                continue
            visit = self.crawler.visits[url] = Visit(url)
            visit.depth = min(depths.values())
            if url in declined or url not in offered:  # Else the run stopped before its turn.
                why_held = "variant" if url in declined else "nofollow"
                reason = self.scope.skip_reason(url) or why_held
                visit.chain, visit.verdict = Chain(url, Response(error=reason)), verdict_for(reason)

    def note_judged(self, url: str) -> None:
        """Let the next member of its family have its turn."""
        if self.held:
            self.release(url)
        if self.families and (family := self.families.get(family_of(url))):
            family.under_way.discard(url)
            self.admit(family)


class Crawler:
    def __init__(
        self,
        setup: Setup,
        answers: Answers,
        display: Display,
        watcher: Watcher,
        log: logging.Logger,
    ) -> None:
        self.options = setup.options
        self.answers = answers
        self.display = display
        self.watcher = watcher
        self.log = log
        self.scope = Scope(setup)
        self.navigator = Navigator(setup, self.scope, answers)
        self.anchors = Anchors(self)
        self.variants = Variants(self)
        self.visits: dict[str, Visit] = {}
        self.todo: deque[Visit] = deque()
        self.waiting: dict[str, list[Visit]] = {}  # For the answer with each key.
        self.too_deep: dict[Visit, None] = {}  # They wait until no shorter route can turn up.
        self.pages: dict[str, Page] = {}  # Those whose links were taken.
        self.page_depths: dict[str, int] = {}
        # The least depth of each link, fragment and all, by whether an internal page has it.
        self.link_depths: dict[bool, dict[str, int]] = {True: {}, False: {}}

    # From a link to a visit

    def add(self, link: str, depth: int, role: str | None) -> None:
        url, _, fragment = link.partition("#")
        visit = self.visits.get(url) or self.visits.setdefault(url, Visit(url))
        if fragment:
            page = self.anchors.pages.get(url)
            if not (page and fragment in page.anchors):
                self.anchors.use(link, visit)
        if depth < visit.depth or (role and role not in visit.roles):
            visit.depth = min(depth, visit.depth)
            visit.roles = with_role(visit.roles, role) if role else visit.roles
            self.enqueue(visit)

    def enqueue(self, visit: Visit) -> None:
        if visit.depth > self.scope.deepest and Role.SHEET not in visit.roles:
            self.too_deep[visit] = None
        elif not visit.is_queued:
            visit.is_queued = True
            self.todo.append(visit)

    def expand(self, url: str, page: Page, depth: int) -> None:
        """Take the links of a page."""
        is_first_sight = url not in self.pages
        if is_first_sight and self.log.isEnabledFor(logging.INFO):
            self.log.info("read %s (depth %d)", self.display.link(url), depth)
        self.pages[url] = page
        self.page_depths[url] = depth
        if page.kind in (*SITEMAP_KINDS, "text"):
            for link in page.links:
                self.link_depths[True][link] = 0
                self.add(link, 0, Role.FROM_INSIDE)
                self.add(link, 0, Role.LISTED if page.kind == "urlset" else Role.SITEMAP)
            return
        internal = self.scope.is_internal(url)
        certain = self.variants.hold_back(url, page, depth + 1, is_first_sight)
        self.add_links(certain, depth + 1, internal)
        for links, role in (page.sheets, Role.SHEET), (page.assets, Role.ASSET):
            for link in links:
                if link.partition("#")[0] in self.visits:
                    self.add(link, depth + 1, role)

    def add_links(self, links: Iterable[str], depth: int, internal: bool) -> None:
        depths, role = self.link_depths[internal], Role.FROM_INSIDE if internal else None
        for link in links:
            if depth < depths.get(link, FAR):
                depths[link] = depth
                self.add(link, depth, role)

    # From a visit to a verdict

    def advance(self, step: Callable[[Visit], None]) -> None:
        """Take only so many visits at a time that the workers stay fed and Ctrl-C is heard."""
        for visit in itertools.islice(drained(self.todo), 256):
            try:
                step(visit)
            except Pending as pending:
                self.waiting.setdefault(pending.key, []).append(visit)

    def take_arrivals(self) -> None:
        for key, response in self.answers.arrivals():
            self.todo += self.waiting.get(key, ())
            # Reading this body later may fail, and then those who did not need it must hear too.
            if response.covers == READ_TEXT:
                self.waiting.pop(key, None)

    def open_start(self, visit: Visit) -> None:
        """Make internal the site that a start URL leads to. Its page waits for the other starts."""
        chain = self.navigator.follow_link(visit)
        verdict = judge(visit.url, chain, self.scope)
        if verdict.verdict != "skipped" and verdict.reason != "login" and is_web(chain.end):
            self.scope.adopt_site(chain.end)
        if page := chain.response.page:
            # Its links to itself must not lose the cookies that led to it.
            self.answers.responses.setdefault(chain.end, chain.response)
            if Trait.NOFOLLOW in page.traits:
                self.variants.nofollow_sites.add(site_of(chain.end))
        if verdict is not OK:
            self.record(visit, chain, verdict)

    def visit(self, visit: Visit) -> None:
        """Judge a visit, and go on from its page."""
        chain = self.navigator.follow_link(visit)
        verdict = self.verdict_of(visit, chain)
        if chain.cached and self.must_be_fresh(chain, verdict):
            self.answers.doubt(chain.cached)
            self.todo.append(visit)
            return
        visit.is_queued = False
        self.record(visit, chain, verdict)
        if verdict is OK and (page := chain.response.page):
            self.anchors.define(visit, chain, page)
            if visit.depth < self.page_depths.get(chain.end, FAR) and self.expands(visit, chain):
                self.expand(chain.end, page, visit.depth)
        self.variants.note_judged(visit.url)

    def verdict_of(self, visit: Visit, chain: Chain) -> Verdict:
        verdict, end = judge(visit.url, chain, self.scope), chain.end
        if verdict is not OK or not chain.response.is_page:
            return verdict
        if is_trap(end) and Role.START not in visit.roles and self.expands(visit, chain):
            return verdict_for("trap")
        if is_web(end) and self.scope.is_internal(end) and (probe := self.navigator.catch_all(end)):
            return judge_against_probe(visit, chain, probe, self.navigator.probe_name)
        return OK

    def must_be_fresh(self, chain: Chain, verdict: Verdict) -> bool:
        """No problem and no patch may rest on what only an earlier run was told."""
        if verdict is not OK:
            return verdict.verdict != "skipped"
        minds_moves = self.options.fail_on == "redirect" or format_of(self.options) == "patch"
        return minds_moves and bool(moved_to(chain))

    def record(self, visit: Visit, chain: Chain, verdict: Verdict) -> None:
        is_news = verdict != visit.verdict
        visit.chain, visit.verdict = chain, verdict
        if is_news and (verdict.verdict == "broken" or self.watcher.wants_sound_links):
            self.announce(visit, visit.url, verdict)

    def announce(self, visit: Visit, link: str, verdict: Verdict) -> None:
        self.watcher.found(result_of(visit, link, verdict, self.scope, self.display, lambda _: []))

    def expands(self, visit: Visit, chain: Chain) -> bool:
        """Say whether the links at the end of a chain are to be checked."""
        kind, roles = chain.response.page and chain.response.page.kind, visit.roles
        if kind in SITEMAP_KINDS or Role.START in roles:
            return Role.START in roles or Role.SITEMAP in roles
        is_wanted = (
            self.scope.follows(chain.end, visit.depth)
            or (Role.LISTED in roles and self.scope.is_within(chain.end))
            or (Role.SHEET in roles and kind == "css")
        )
        return is_wanted and self.navigator.robots_allow(visit, chain.end)


# == Phases ========================================================================================

TICK = 0.1
UNREACHABLE = "dns", "connect", "timeout", "host-down"


def outside_answers(crawler: Crawler) -> list[tuple[str, Response]]:
    """Return each external URL that was asked for, with its answer."""
    keyed = crawler.answers.responses.items()
    urls = ((key.partition("\n")[0].rpartition(" ")[2], response) for key, response in keyed)
    return [pair for pair in urls if not crawler.scope.is_internal(pair[0])]


def seems_offline(outside: list[tuple[str, Response]]) -> bool:
    """Say whether three or more hosts were tried, and not one was reached."""
    asked = [(url, response) for url, response in outside if not response.cached]
    hosts = {endpoint_of(url)[0] for url, _ in asked}
    return len(hosts) >= 3 and all(response.error in UNREACHABLE for _, response in asked)


def signed_in_page(crawler: Crawler) -> str | None:
    """Return the nearest internal page that offers a way to sign out."""
    for visit in sorted(crawler.visits.values(), key=lambda visit: visit.depth):
        chain = visit.chain
        if chain and has_trait(chain, Trait.SIGN_OUT) and crawler.scope.is_internal(chain.end):
            return chain.end
    return None


def has_trait(chain: Chain, trait: str) -> bool:
    return bool(chain.response.page and trait in chain.response.page.traits)


class Stopped(Exception):
    """A signal or --max-time has ended the crawl."""


class Driver:
    """Runs the phases of a crawl, each until nothing waits."""

    def __init__(self, setup: Setup, crawler: Crawler, workers: WorkerPool) -> None:
        self.setup = setup
        self.options = setup.options
        self.crawler = crawler
        self.workers = workers
        self.answers = crawler.answers
        self.navigator = crawler.navigator
        self.began = self.last_tick = time.monotonic()
        self.stopped: str | None = None
        self.missing_sitemaps: list[str] = []
        self.is_offline = False
        self.last_look: Chain | None = None  # At a page that offered a way to sign out.

    def run(self) -> None:
        try:
            self.open_starts()
            if self.options.sitemap:
                self.find_sitemaps()
            self.crawl()
            self.confirm_network()
            self.confirm_login()
        except Stopped as stop:
            self.stopped = str(stop)
        if self.answers.overflowed and not self.stopped:
            self.stopped = f"stopped at {self.options.max_urls:,} URLs, the --max-urls"
        self.crawler.variants.skip_held()

    def open_starts(self) -> None:
        """The start URLs decide what is internal, so all are opened before any link is taken."""
        crawler, tree = self.crawler, self.setup.tree
        files = self.setup.start_files
        chosen = {
            f for f in files if crawler.scope.is_within(f) and not crawler.scope.is_excluded(f)
        }
        chosen.update(tree.targets.keys() & files)
        if files and not (chosen or self.setup.start_urls):
            raise UsageError("nothing to check: every file is excluded")
        for link in self.setup.start_urls:
            crawler.add(link, 0, Role.START)
        self.work(crawler.open_start)
        crawler.todo += crawler.visits.values()
        for link in files:
            crawler.add(link, 0, Role.START if link in chosen else Role.FROM_INSIDE)

    def find_sitemaps(self) -> None:
        """A site names its sitemaps in robots.txt, or else may have one at the usual address."""
        crawler = self.crawler
        guesses = [top + "sitemap.xml" for top in self.setup.tree.directories]
        origins = sorted(set(map(origin_of, crawler.scope.start_directories.values())))
        for origin, chain in self.look_up(origins, self.navigator.follow_robots):
            if chain.response.page and chain.response.page.links:
                crawler.expand(chain.end, chain.response.page, 0)
            else:
                guesses.append(origin + "/sitemap.xml")
        for url, chain in self.look_up(guesses, self.navigator.follow_sitemap):
            page = chain.response.page
            if is_trouble(chain.response) or (page and page.kind in SITEMAP_KINDS):
                crawler.add(url, 0, Role.SITEMAP)
            else:
                self.missing_sitemaps.append(crawler.display.link(url))

    def crawl(self) -> None:
        crawler = self.crawler
        while True:
            self.work(crawler.visit)
            crawler.variants.readmit()
            if not crawler.todo:
                crawler.todo += crawler.too_deep
                crawler.too_deep.clear()
            if not crawler.todo:
                return

    def confirm_network(self) -> None:
        """Answers from the cache do not show that we are online, so some are asked for anew."""
        outside = outside_answers(self.crawler)
        if seems_offline(outside):
            cached = {site_of(url): url for url, response in outside if response.cached}
            follow = functools.partial(self.navigator.follow_test, name="network")
            self.look_up(list(cached.values())[:3], follow)
            self.is_offline = seems_offline(outside_answers(self.crawler))

    def confirm_login(self) -> None:
        """A login may end in mid-run without a word, so a page that showed it is asked again."""
        if self.options.has_session and (url := signed_in_page(self.crawler)):
            follow = functools.partial(self.navigator.follow_test, name="login")
            self.last_look = dict(self.look_up([url], follow)).get(url)

    def look_up(self, urls: list[str], follow: Callable[[str], Chain]) -> list[tuple[str, Chain]]:
        """Follow some URLs that are no links to their ends. Visits that wait go on meanwhile."""
        chains: dict[str, Chain] = {}
        while True:
            for url in urls:
                with contextlib.suppress(Pending):
                    chains[url] = follow(url)
            if not self.answers.pending:
                return list(chains.items())
            self.work(self.crawler.visit)

    def work(self, step: Callable[[Visit], None]) -> None:
        """Advance visits and make requests until nothing waits."""
        crawler, scheduler = self.crawler, self.answers.scheduler
        while True:
            crawler.advance(step)
            for batch in scheduler.due_batches():
                self.workers.submit(batch)
            if not (crawler.todo or self.answers.pending):
                return
            is_busy = crawler.todo or scheduler.finished
            timeout = 0 if is_busy else min(TICK, scheduler.seconds_to_next_timer())
            for batch, progress in self.workers.collect(timeout):
                self.log_requests(batch, progress)
                scheduler.take(batch, progress)
            crawler.take_arrivals()
            self.tick()

    def log_requests(self, batch: Batch, progress: Progress) -> None:
        for key, response in progress.answers if self.options.verbose > 1 else ():
            if response:
                job, answer = batch.jobs[key], response.status or response.error
                self.crawler.log.debug(
                    "%s %s: %s", job.method, self.crawler.display.link(job.url), answer
                )

    def tick(self) -> None:
        now, watcher = time.monotonic(), self.crawler.watcher
        if watcher.interrupted:
            raise Stopped("interrupted")
        if 0 < self.options.max_time < now - self.began:
            raise Stopped(f"stopped after {self.options.max_time:g} seconds, the --max-time")
        if now - self.last_tick > TICK:
            self.last_tick = now
            self.workers.unblock_overdue()
            if self.answers.store:
                self.answers.store.commit_now_and_then()
            watcher.tick(len(self.answers.responses), len(self.answers.pending))


# == Findings ======================================================================================


class Places:
    """Finds the occurrences of links. Each call of `prepare` is one pass over all the pages."""

    def __init__(self, crawler: Crawler) -> None:
        self.pages = crawler.pages
        self.display = crawler.display
        self.link_depths = crawler.link_depths.values()
        self.every_link = crawler.visits
        self.found: dict[str, list[Source]] = {}

    def of(self, link: str) -> list[Source]:
        if link not in self.found:
            self.prepare([link, *self.every_link])
        return self.found[link]

    def prepare(self, links: Iterable[str]) -> None:
        """A URL has the occurrences with any fragment, and an anchor only its own."""
        wanted: dict[str, list[Source]] = {link: [] for link in links if link not in self.found}
        owners: dict[str, list[list[Source]]] = {}
        for link in itertools.chain(*self.link_depths) if wanted else ():
            url = link.partition("#")[0]
            if url in wanted or link in wanted:
                owners[link] = [wanted[key] for key in {link, url} if key in wanted]
        for url, page in self.pages.items() if owners else ():
            used = page.links
            hits = list(itertools.compress(range(len(used)), map(owners.get, used)))
            for n, source in zip(hits, self.on_page(url, hits)):
                for sources in owners[used[n]]:
                    sources.append(source)
        self.found.update((link, sorted(sources)) for link, sources in wanted.items())

    def on_page(self, url: str, occurrences: Sequence[int]) -> Iterator[Source]:
        sources = sources_on(self.pages[url], self.display.page(url), occurrences)
        return map(self.display.source, sources)


class Findings:
    """What a crawl found, read off its state once it has ended."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        crawler = self.crawler = driver.crawler
        self.options = crawler.options
        self.scope = crawler.scope
        self.display = crawler.display
        self.visits = crawler.visits
        self.pages = crawler.pages
        self.tree = driver.setup.tree
        self.places = Places(crawler)
        self.results = sorted(self.judge_all(), key=lambda result: result.url)

    def judge_all(self) -> Iterator[Result]:
        context = self.scope, self.display, self.places.of
        for url, visit in self.visits.items():
            # A directory that both Markdown and HTML link to has one result: the stricter.
            if not visit.verdict or (is_listing(url) and url.removesuffix(LISTING) in self.visits):
                continue
            verdict = verdict_for("offline") if self.was_cut_off(visit) else visit.verdict
            yield result_of(visit, url, verdict, *context)
        for link, (verdict, _) in self.crawler.anchors.missing.items():
            depth = min(depths.get(link, FAR) for depths in self.crawler.link_depths.values())
            result = result_of(self.visits[link.partition("#")[0]], link, verdict, *context)
            yield result._replace(depth=0 if depth == FAR else depth)

    def was_cut_off(self, visit: Visit) -> bool:
        if not (self.driver.is_offline and visit.chain):
            return False
        end, response, *_ = visit.chain
        return response.error in UNREACHABLE and not self.scope.is_internal(end)

    def ends(self, *roles: str) -> list[Chain]:
        """Return the chains of the sound links, or of those with one of these roles."""
        visits = (v for v in self.visits.values() if not roles or not v.roles.isdisjoint(roles))
        return [visit.chain for visit in visits if visit.chain and visit.verdict is OK]

    def orphans(self) -> list[str]:
        """Return the pages that a sitemap lists and no other page links to."""
        if self.driver.stopped:  # Their links may be on the pages that were not reached.
            return []
        ends = {url: visit.chain.end for url, visit in self.visits.items() if visit.chain}
        linked: set[str | None] = {chain.end for chain in self.ends(Role.START)}
        for url, page in self.pages.items():
            if page.kind not in SITEMAP_KINDS:
                linked |= {ends.get(link.partition("#")[0]) for link in page.links} - {url}
        listed = (v.url for v in self.visits.values() if Role.LISTED in v.roles and v.verdict is OK)
        return sorted(self.display.link(url) for url in listed if ends[url] not in linked)

    def notes(self) -> Iterator[str]:
        """Say what was not read, and which option changes that."""
        pages = {chain.end for chain in self.ends() if chain.response.is_page}
        if unfollowed := sum(map(self.scope.is_internal, pages - self.pages.keys())):
            limits = {"--depth": self.options.depth is not None, "--within": self.options.within}
            remedy = ", ".join(name for name, given in limits.items() if given) or "-r"
            yield f"{counted(unfollowed, 'page')} not followed ({remedy})"
        seeds = (chain.end for chain in self.ends(Role.START, Role.SITEMAP))
        if unread := sorted(self.display.link(url) for url in seeds if url not in self.pages):
            yield f"no page or XML sitemap to read at {first_of(unread)}"
        if prose := sum(page.kind == "prose" for page in self.pages.values()):
            yield f"{counted(prose, 'document')} read for web addresses only, not for local links"
        is_checked = self.options.has_session and not self.options.no_login_check
        if is_checked and not (self.driver.last_look or self.driver.stopped):
            yield "no page showed that the login holds"
        if failed := self.crawler.navigator.failed_probes:
            yield f"soft 404s could not be looked for on {first_of(failed)}"
        families = sorted(
            self.crawler.variants.families.values(), key=lambda family: -len(family.declined)
        )
        if endless := [family.name for family in families if family.declined]:
            yield f"--max-variants ended {first_of(endless, 3)}"
        yield from (f"no sitemap at {url}" for url in sorted(self.driver.missing_sitemaps))

    @functools.cached_property
    def pages_read(self) -> set[str]:
        return set(map(self.display.page, self.pages))

    @functools.cached_property
    def actions(self) -> set[str]:
        return {result.url for result in self.results if result.reason == "action"}

    @functools.cached_property
    def has_blind_spots(self) -> bool:
        """Whether a page that was not read may only lie behind a failed or skipped link."""
        return bool(self.driver.missing_sitemaps) or any(map(hides_pages, self.results))


def hides_pages(result: Result) -> bool:
    if result.status in (404, 410) or not result.internal or result.reason == "soft-404":
        return result.start
    # An action is held back on every run alike, so only its own page is out of sight.
    is_held_back = result.reason in ("variant", "nofollow", "robots")
    is_unread = result.is_problem and result.reason not in ("anchor", "bad-url", "unbuilt")
    return is_held_back or is_unread


def with_padding_condemned(results: list[Result], findings: Findings) -> list[Result]:
    """--strict: blame the occurrences that have white space around them."""
    padded: dict[str, list[Source]] = defaultdict(list)
    for url, page in findings.pages.items():
        links = page.links if page.padded else []
        for n, source in zip(page.padded, findings.places.on_page(url, page.padded)):
            padded[links[n].partition("#")[0]].append(source)

    def condemned(result: Result) -> Result:
        if result.link not in padded or result.verdict not in ("ok", "unverified"):
            return result
        # The fault is the link's, even where it leads to a start page.
        result = result._replace(start=False, own_sources=sorted(padded[result.link]))
        return result.judged("broken", "whitespace", findings.options.fail_on)

    return list(map(condemned, results))


# == Completeness ==================================================================================


class Shortfall(NamedTuple):
    """Why a run did not do its job in full."""

    cause: str  # stopped, login, start, host, robots or offline
    message: str


def shortfall_of(findings: Findings, was_signed_in: bool) -> Shortfall | None:
    """The exit status, the baseline, the history and the mirror all go by this one answer."""
    causes = {
        "login": lost_login(findings, was_signed_in),
        "stopped": early_stop(findings),
        "offline": no_network(findings),
        "start": failed_start(findings),
        "host": abandoned_host(findings),
        "robots": findings.crawler.navigator.robots_failure,
    }
    return next((Shortfall(cause, message) for cause, message in causes.items() if message), None)


def lost_login(findings: Findings, was_signed_in: bool) -> str | None:
    if not findings.options.has_session or findings.options.no_login_check:
        return None
    chains = [visit.chain for visit in findings.visits.values() if visit.chain]
    inside = [chain for chain in chains if findings.scope.is_internal(chain.end)]
    last_look = findings.driver.last_look
    if last_look and is_trouble(last_look.response):
        answer = last_look.response.status or last_look.response.error
        return f"the login could not be confirmed at the end: {last_look.end} gave {answer}"
    if last_look and not has_trait(last_look, Trait.SIGN_OUT):
        sign = "it ended during the run"
    elif not chains or any(has_trait(chain, Trait.SIGN_OUT) for chain in inside):
        return None
    elif any(r.internal and (r.reason == "login" or r.status == 401) for r in findings.results):
        sign = "links ask for a login, and no page offers to sign out"
    elif any(has_trait(chain, Trait.SIGN_IN) for chain in inside):
        sign = "the pages offer to sign in, and none to sign out"
    elif was_signed_in and not all(is_trouble(chain.response) for chain in inside):
        sign = "the last complete run saw a way to sign out, and this one did not"
    else:
        return None
    renew = "check the account" if findings.options.login else "get new cookies"
    way_out = "if the cookies are no login, give --no-login-check"
    return f"the login does not hold ({sign}): {renew}; {way_out}"


def early_stop(findings: Findings) -> str | None:
    if not findings.driver.stopped:
        return None
    unchecked = sum(not visit.verdict for visit in findings.visits.values())
    message = f"{findings.driver.stopped}; {counted(unchecked, 'link')} left unchecked"
    areas = Counter(area_of(url) for url in findings.visits if is_web(url))
    if findings.driver.stopped == "interrupted" or not areas:
        return message
    largest = ", ".join(f"{area} ({count:,})" for area, count in areas.most_common(3))
    return f"{message}; most URLs are under {largest}, which --exclude can leave out"


def area_of(url: str) -> str:
    """Return the family of a URL that has one, and else its first folder."""
    if is_family_member(url):
        return family_of(url)
    return site_of(url) + compiled(r"(?<=.)/.*|(?<=^/)[^/]*$").sub("", path_of(url))


def no_network(findings: Findings) -> str | None:
    cut_off = [result for result in findings.results if result.reason == "offline"]
    if not cut_off:
        return None
    cause = "no outside host could be reached" if findings.driver.is_offline else cut_off[0].detail
    advice = "--external ignore checks without the internet"
    return f"{cause}, so {counted(len(cut_off), 'link')} went unchecked; {advice}"


def failed_start(findings: Findings) -> str | None:
    for result in findings.results:
        if result.start and result.verdict in ("unverified", "skipped"):
            return f"the start URL {result.url} is {result.verdict} ({result.reason})"
    if findings.options.internal != "follow":
        return None
    starts = (v for v in findings.visits.values() if Role.START in v.roles and is_web(v.url))
    faults = {visit.chain.end: start_fault(visit.chain, visit) for visit in starts if visit.chain}
    sites_read = {site_of(url) for url, fault in faults.items() if not fault}
    for url, fault in faults.items():
        if site_of(url) not in sites_read:
            return f"nothing was crawled: {findings.display.link(url)} {fault}"
    return None


def start_fault(chain: Chain, visit: Visit) -> str | None:
    """Return why a start URL gave a crawl nothing to go on with."""
    response, page = chain.response, chain.response.page
    if not page or visit.verdict is not OK:
        answer = "soft-404" if page else response.error or response.status
        return None if response.saved and not page else f"gave no page ({answer})"
    if Trait.DRAWN in page.traits:
        return "has only scripts and no link to follow, and JavaScript is not run"
    return "is an empty page" if Trait.BLANK in page.traits and not page.links else None


def abandoned_host(findings: Findings) -> str | None:
    for visit in findings.visits.values():
        if not (visit.chain and visit.verdict):
            continue
        end, reason = visit.chain.end, visit.verdict.reason or ""
        is_given_up = visit.chain.response.abandoned or reason == "host-down"
        if reason and is_given_up and findings.scope.is_internal(end):
            return f"gave up on {site_of(end)} ({reason}: {REASONS[reason].remedy})"
    return None


# == Baselines =====================================================================================

BASELINE_HEADER = "# Known link problems, as PAGE LINK. Delete a line to have it fail again."
BASELINE_LINE = r"(\S*[/.]\S*)\s+([^\s#]\S*)(?:\s+((?i:unverified|redirect)))?(\s+#.*)?"
Entry = tuple[str, str]


class Listed(NamedTuple):
    """What a baseline says beside an entry."""

    doubt: str = ""  # It was only unverified or a redirect, which does not excuse its death.
    above: tuple[str, ...] = ()
    beside: str = ""


class Baseline:
    """A list of known problems. A comment belongs to the entry beside or below it."""

    def __init__(self, path: str, display: Display, must_exist: bool = True) -> None:
        self.path = path
        self.entries: dict[Entry, Listed] = {}
        self.header: list[str] = []
        self.comments: list[str] = []  # Those that no entry has followed yet.
        if must_exist or os.path.isfile(path):
            text = display.redact(read_text(path, "baseline"))
            for number, line in enumerate(text.split("\n"), 1):
                self.take_line(line.strip(), number)

    def take_line(self, line: str, number: int) -> None:
        if line.startswith("#") and line != BASELINE_HEADER:
            self.comments.append(line)
        elif not line or line == BASELINE_HEADER:
            if not self.entries:  # Comments that stand apart at the top are about the whole file.
                self.header += self.comments
                self.comments = []
        elif match := re.fullmatch(BASELINE_LINE, line):
            page, link, doubt, beside = match.groups("")
            before = self.entries.get((page, link), Listed())
            above = (*before.above, *self.comments)
            self.entries[page, link] = Listed(doubt.lower(), above, before.beside + beside)
            self.comments = []
        else:
            raise UsageError(f"{self.path}:{number}: expected a page and a link, as in a baseline")

    def excuse(self, result: Result, keys: BaselineKeys) -> Result:
        """Return a result without its known occurrences."""
        entries = keys.entries_of(result)
        if not entries:
            return result
        listed = map(self.entries.get, entries)
        is_dead = result.verdict == "broken"
        left = [
            s for s, known in zip(result.sources, listed) if not known or (known.doubt and is_dead)
        ]
        result = result._replace(own_sources=left)
        return result if left else result.judged("skipped", "baseline", "never")

    def obsolete(self, results: list[Result], keys: BaselineKeys) -> set[Entry]:
        """Return the entries whose problem this run would have seen, and did not."""
        current = {entry for result in results for entry in keys.entries_of(result)}
        return {entry for entry in self.entries.keys() - current if keys.was_in_sight(entry[0])}

    def advice(self, results: list[Result], keys: BaselineKeys) -> list[str]:
        count = len(self.obsolete(results, keys))
        phrases = "baseline entry no longer applies", "baseline entries no longer apply"
        return [f"{counted(count, *phrases)} (--write-baseline)"] if count else []

    def write(self, results: list[Result], keys: BaselineKeys) -> tuple[list[Result], str]:
        """List the problems. Return the results, in which they fail no more, and a note."""
        obsolete = self.obsolete(results, keys)
        entries = {entry: listed for entry, listed in self.entries.items() if entry not in obsolete}
        for result in results:
            doubt = {"ok": "redirect", "unverified": "unverified"}.get(result.verdict, "")
            for entry in keys.entries_of(result):
                entries[entry] = entries.get(entry, Listed())._replace(doubt=doubt)
        lines = [BASELINE_HEADER, *self.header, ""]
        for entry, (doubt, above, beside) in sorted(entries.items()):
            lines += [*above, " ".join([*entry, doubt]).rstrip() + beside]
        write_whole(self.path, "\n".join([*lines, *self.comments, ""]).encode())
        passing = [r._replace(fails=False) if keys.entries_of(r) else r for r in results]
        return passing, f"wrote {counted(len(entries), 'entry', 'entries')} to {self.path}"


class BaselineKeys:
    """Spells pages and links the same, wherever the site is served and however it was typed."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        first = next(iter(findings.visits.values()), Visit(""))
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
        key = self.web_key(page) if is_web(page) else self.file_key(one_word(page))
        return key if "/" in key or "." in key else f"./{key}"

    def entries_of(self, result: Result) -> list[Entry]:
        """Return an entry for each source of a result that a baseline can excuse."""
        if not result.needs_attention or result.start:
            return []
        is_path = is_local(result.link) and is_file(unmarked(result.link))
        link = self.file_key(result.url) if is_path else self.web_key(result.url)
        link = result.url if mark_of(result.link) == Mark.MALFORMED else link
        return [(self.page_key(source.page), link) for source in result.sources]

    @functools.cached_property
    def pages_read(self) -> set[str]:
        return set(map(self.page_key, self.findings.pages_read))

    @functools.cached_property
    def actions(self) -> set[str]:
        return set(map(self.page_key, self.findings.actions))

    def was_in_sight(self, page: str) -> bool:
        """Say whether this run has read a page, or would have if it were still there."""
        findings, options = self.findings, self.findings.options
        if page in self.pages_read:
            return True
        if not (is_web(page) or page.startswith("/")):
            return bool(findings.tree.targets) and not os.path.exists(unquote(page))
        is_limited = options.internal != "follow" or options.depth is not None or options.within
        is_filtered = options.exclude or options.include or options.ignore
        may_be_hidden = findings.has_blind_spots or page in self.actions
        return bool(self.home) and not (is_limited or is_filtered or may_be_hidden)


# == Hints =========================================================================================

# A patch acts on hints, so a doubtful one is worse than none. There is none where two would fit.

SHORTEST_TYPO = 5  # Among shorter words, one letter makes another word.
SHORTEST_WRONG_LETTER = 8  # As `expert` is no typo for `export`.
MOST_RIVALS = 300  # Among more names that are this alike, a guess is slow and poor.
# A redirect that adds such a key leads to a search, a consent page or one visitor's session.
PASSING_KEY = r"(?i)^[qs]$|sid$|sess|token|continue|return|next|redirect|search"
GENERIC_NAME = r"(?i)/(?:(?:_?index|readme|default|owners|licen[sc]e|changelog)\b[^/]*)?$"

# The files of tests, of tools and of other people, and a placeholder that is no folder at all.
SPECIAL_FOLDER = (
    r"(?i)tests?|testdata|fixtures|_?vendor|node_modules|\.(?!github).*|.*%(?:24|25|7B).*"
)


def only(candidates: Iterable[str]) -> str | None:
    distinct = set(candidates)
    return distinct.pop() if len(distinct) == 1 else None


def grouped_by(key: Callable[[str], str], names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def spelling(name: str) -> str:
    """Return a name without what people get wrong most: case, separators and a page's ending."""
    bare = compiled(r"\.(?:html?|md)$|/$").sub("", unquote(name).lower())
    return compiled("[-_ ]+").sub("-", bare)


def is_typo(name: str, other: str) -> bool:
    """Say whether two names differ by one slip within a long word, after its first letter."""
    words, others = (compiled(r"([^\W\d_]+)").split(spelling(each)) for each in (name, other))
    differing = [pair for pair in zip(words, others) if pair[0] != pair[1]]
    if len(words) != len(others) or len(differing) != 1:
        return False
    ((word, right),) = differing
    same = sum(itertools.takewhile(bool, map(str.__eq__, word, right)))
    a, b = word[same:], right[same:]
    is_swap = a[:2] == b[1::-1] and a[2:] == b[2:]
    is_wrong_letter = a[1:] == b[1:] and len(word) >= SHORTEST_WRONG_LETTER
    is_one_slip = a[1:] == b or a == b[1:] or is_swap or is_wrong_letter
    return is_one_slip and same > 0 and word.isalpha() and len(word) >= SHORTEST_TYPO


def kinship(name: str) -> str:
    """Return what a typo leaves alone. Page 12 is no typo for page 13."""
    spelled = spelling(name)
    return spelled[:1] + compiled(r"\D+").sub("", spelled)


class Speller:
    """Finds the one name that differs from a given one in its spelling, or by a typo."""

    def __init__(self, names: Collection[str]) -> None:
        self.by_spelling = grouped_by(spelling, names)
        self.by_kinship = grouped_by(kinship, names)

    def suggest(self, name: str) -> str | None:
        if respellings := self.by_spelling.get(spelling(name)):
            return only(other for other in respellings if other.rstrip("/") != name.rstrip("/"))
        rivals = self.by_kinship.get(kinship(name), [])
        return only(r for r in rivals if is_typo(name, r)) if len(rivals) <= MOST_RIVALS else None


def missing_scheme(address: str) -> str | None:
    first = address.partition("/")[0]
    if file_kind(first) or is_asset(first):
        return None
    if compiled(r"www(?:\.[-\w]+)+\.[a-z]{2,}(?:[/?]|$)").match(address):
        return "https://"
    is_mailbox = compiled(r"[-\w.+]+@[a-z][-\w]*(?:\.[-\w]+)*\.[a-z]{2,}(?:\?|$)").match(address)
    return "mailto:" if is_mailbox else None


def may_have_moved(path: str, namesake: str) -> bool:
    """Say whether the only file of that name is the one that a path from the root means."""
    old, new = (set(parent_of(each).split("/")) for each in (path, namesake))
    pairs = itertools.product(old - new, new - old)
    # It is of another version, language or package.
    is_parallel = any(a[:3] == b[:3] or len(a) == len(b) == 2 for a, b in pairs)
    is_special = any(map(compiled(SPECIAL_FOLDER).fullmatch, old | new))
    # Then the link is right, and the site's root is another folder.
    is_published_so = namesake.endswith(path) and (len(old) > 1 or new & {"static", "public"})
    return not (is_parallel or is_special or is_published_so or compiled(GENERIC_NAME).search(path))


class Hinter:
    """Names what a dead link probably meant, from what is known to be alive."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.tree = findings.tree
        self.display = findings.display
        self.speller = functools.cache(Speller)
        self.dead = {result.link for result in findings.results if result.verdict == "broken"}

    def with_hint(self, result: Result) -> Result:
        link = result.link
        if result.verdict != "broken":
            return result._replace(fix=self.new_address(link)) if result.moved_to else result
        if result.reason == "anchor":
            url, _, fragment = link.partition("#")
            page = self.findings.crawler.anchors.missing[link][1]
            anchor = self.speller(page.anchors).suggest(fragment)
            hint = anchor and "#" + one_word(anchor)
            return result._replace(hint=hint, fix=hint and url + hint)
        if mark_of(link) == Mark.OUTSIDE and is_web(unmarked(link)):  # It forgot the site's prefix.
            file = respelled(f"{self.tree.published_root()}{path_of(unmarked(link))[1:]}")
            return result._replace(hint=self.tree.published_url(file), fix=file)
        is_missing = result.status in (404, 410) or result.reason == "soft-404"
        if not (is_missing and result.internal) or result.redirects or "?" in link or mark_of(link):
            return result
        if is_file(link) and (advice := self.advice(link)):
            return result._replace(hint=advice)
        fix = self.address_in(link) or self.near_miss(link)
        return result._replace(hint=fix and self.display.link(fix), fix=fix)

    def new_address(self, link: str) -> str | None:
        """Return where a link has moved, unless that only stands in for a page that is gone."""
        chain = self.findings.visits[link].chain
        if not (chain and chain.redirects):
            return None
        old, new = page_name(link), page_name(chain.end)
        is_home = compiled(r"(?i)(?:/[a-z]{2}(?:[-_][a-z]{2})?)?(?:/home)?").fullmatch(new)
        is_gone = (old and is_home and old != new) or old.startswith(new + "/")
        added = keys_of(chain.end) - keys_of(link)
        is_gone = is_gone or any(map(compiled(PASSING_KEY).search, added))
        is_lost = is_gone or signs_in(chain.end) or compiled(SAYS_ERROR).fullmatch(name_of(new))
        return None if is_lost else moved_to(chain)

    @functools.cached_property
    def alive(self) -> set[str]:
        ends = {chain.end for chain in self.findings.ends() if "?" not in chain.end}
        for link in filter(is_file, self.dead):
            self.tree.serves(link)  # Asking has its directories listed.
        files = (
            directory + name + "/" * is_directory
            for directory, names in self.tree.listings.items()
            for name, is_directory in names.items()
        )
        return {*filter(self.findings.scope.is_internal, ends), *files} - self.dead

    @functools.cached_property
    def siblings(self) -> dict[str, frozenset[str]]:
        folders = grouped_by(parent_of, self.alive).items()
        return {folder: frozenset(map(name_of, links)) for folder, links in folders}

    @functools.cached_property
    def namesakes(self) -> dict[str, list[str]]:
        return grouped_by(lambda link: site_of(link) + name_of(link), self.alive)

    def near_miss(self, link: str) -> str | None:
        """Look for the same name spelled otherwise, then for a typo or a file that has moved."""
        folder, name = parent_of(link), name_of(link)
        sibling = self.speller(self.siblings.get(folder, frozenset())).suggest(name)
        namesakes = self.namesakes.get(site_of(link) + name, [])[:MOST_RIVALS]
        found = only(other for other in namesakes if other.lower() == link.lower())
        if sibling and (spelling(sibling) == spelling(name) or not namesakes):
            found = folder + sibling
        elif not (found or sibling) and len(namesakes) == 1:
            root = self.tree.site_root(link) or origin_of(link)
            paths = (each.removeprefix(root.rstrip("/")) for each in (link, *namesakes))
            found = namesakes[0] if may_have_moved(*paths) else None
        if not (found and is_file(found)):
            return found
        is_on_site = found.startswith(self.tree.target_above(link) or "")
        return found if is_on_site and self.tree.serves(found) else None

    def address_in(self, link: str) -> str | None:
        """Find a web or e-mail address that was taken for a path."""
        names = path_of(link).split("/")
        endings = (unquote("/".join(names[n:])) for n in range(1, len(names)))
        return next((scheme + end for end in endings if (scheme := missing_scheme(end))), None)

    def advice(self, link: str) -> str | None:
        """Name the option that would make a link to a file work as it stands."""
        pretty = link.removesuffix("/") + ".html"
        if pretty in self.alive and not self.tree.pretty_urls:
            return f"{self.display.link(pretty)}, with --pretty-urls"
        root = self.tree.site_root(link)
        if not root or link not in self.lost_from_root or not link.startswith(root):
            return None
        path = link[len(root) :]
        below = only(
            other
            for other in self.namesakes.get(name_of(link), [])[:100]
            if other.endswith("/" + path)
        )
        if self.tree.serves(found := below or parent_of(root) + path):
            better_root = self.display.link(found[: -len(path)])
            return f"{self.display.link(found)}, with --root {better_root}"
        prefix = self.lost_prefix
        if (
            prefix
            and path.startswith(prefix)
            and self.tree.serves(found := root + path[len(prefix) :])
        ):
            return f"{self.display.link(found)}, with --site-url https://HOST/{prefix}"
        return None

    @functools.cached_property
    def lost_from_root(self) -> set[str]:
        """The links that were written from the root, if not one of them is alive."""
        pages = self.findings.pages.values()
        links = {link.partition("#")[0] for page in pages for link in page.rooted}
        return links if self.alive.isdisjoint(link for link in links if link[-1] != "/") else set()

    @functools.cached_property
    def lost_prefix(self) -> str | None:
        """The sub-path that the site was built for, if one explains most of those links."""
        prefixes: Counter[str] = Counter()
        for link in self.lost_from_root:
            root, path = self.tree.root_of(link) or "", self.tree.path_on_site(link) or ""
            ends = [slash.end() for slash in re.finditer("/", path)][:3]
            prefixes.update(path[:end] for end in ends if self.tree.serves(root + path[end:]))
        return next(
            (p for p, n in prefixes.most_common(1) if 2 * n > len(self.lost_from_root)), None
        )


# == Report ========================================================================================

VERDICTS = "ok", "broken", "unverified", "skipped"


class Changes(NamedTuple):
    """What a state file adds to a report."""

    fixed: list[str]
    trend: list[PastRun]


class Report:
    """The outcome of a run. Every format is a function of this, and it alone says pass or fail."""

    def __init__(
        self,
        findings: Findings,
        results: list[Result],
        shortfall: Shortfall | None,
        notes: list[str],
        changes: Changes | None,
    ) -> None:
        self.findings = findings
        self.options = findings.options
        self.results = results
        self.problems = [result for result in results if result.needs_attention]
        self.shortfall = shortfall and findings.display.redact(shortfall.message)
        self.notes = notes
        self.fixed = changes.fixed if changes else None
        self.trend = changes.trend if changes else []
        self.orphans = findings.orphans() if self.options.sitemap else None
        start_urls = map(findings.display.link, findings.driver.setup.start_urls)
        self.targets = [*start_urls, *findings.tree.targets.values()]
        self.ended = time.time()
        self.seconds = time.monotonic() - findings.driver.began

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
        return summary_of(self.results)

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
        """Find the places of just these results, where asking one would find those of all."""
        self.findings.places.prepare(result.link for result in results)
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
            old = len(self.problems) - new
            lines.append(f"{new} new, {old} as before, {len(self.fixed)} fixed.")
        return lines

    def omissions(self) -> Iterator[str]:
        """Say what was left out, and which option changes that."""
        left_out = (r for r in self.results if r.verdict in ("unverified", "skipped"))
        counts = Counter((r.verdict, r.reason, remedy_for(r)) for r in left_out)
        for (verdict, reason, remedy), count in sorted(counts.items(), reverse=True):
            yield f"{count} {verdict} ({reason}: {remedy})"
        if timeouts := sum(result.reason == "timeout" for result in self.problems):
            yield f"{timeouts} timed out after {self.options.timeout:g} s (--timeout)"
        if self.orphans:
            yield f"{counted(len(self.orphans), 'page')} in the sitemap that nothing links to"
        if self.orphans and self.findings.has_blind_spots:
            yield "the orphans may be linked from pages that were not read"
        yield from self.notes


def summary_of(results: list[Result]) -> dict[str, int]:
    counts = Counter(result.verdict for result in results)
    return {"total": len(results), **{verdict: counts[verdict] for verdict in VERDICTS}}


def remedy_for(result: Result) -> str:
    if result.reason == "ignored" and mark_of(result.link) == Mark.UNROOTED:
        return "--root"
    if result.reason == "ignored" and result.internal and not result.redirects:
        return "--internal"
    return REASONS[result.reason or ""].remedy


# == History =======================================================================================

# With the patterns, these options decide which links a run meets.
REACH_OPTIONS = (
    "internal", "external", "depth", "accepted_hosts", "within", "ignore", "types",
    "anchors", "strict", "sitemap", "robots", "no_redirects", "root", "site_url",
)  # fmt: skip


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


class History:
    """Compares a run's results with the problems that earlier runs have reported."""

    def __init__(self, store: Store, findings: Findings, is_complete: bool) -> None:
        self.store = store
        self.findings = findings
        self.is_complete = is_complete
        options = findings.options
        settings = [getattr(options, name) for name in REACH_OPTIONS]
        patterns = [list(map(as_text, given)) for given in (options.exclude, options.include)]
        self.reach = digest(repr((settings, patterns)))
        self.now = time.time()
        self.past = {problem.link: problem for problem in store.past_problems()}
        self.open: dict[str, Problem] = {}  # What the next run must know, once this one is told.

    def dated(self, result: Result) -> Result:
        """Return a result marked as new or old."""
        if not result.needs_attention:
            return result
        before = self.past.get(result.link)
        if before and before.verdict != "broken" and result.verdict == "broken":
            before = None  # It was only in doubt, so its death is news.
        since = before.since if before else timestamp(self.now)
        verdict = before.verdict if before else result.verdict
        pages = "\n".join({source.page for source in result.sources})
        self.open[result.link] = Problem(
            result.url, result.link, verdict, since, self.now, self.reach, pages
        )
        return result._replace(new=not before, since=since)

    def changes(self, results: list[Result]) -> Changes:
        """Compare the dated results. A problem that was out of sight is not forgotten."""
        # A page that has only just gone may be back tomorrow, with all that lay behind it.
        just_gone = any(
            r.internal and r.new and r.reason in ("status", "soft-404") for r in results
        )
        saw_all = not (just_gone or self.findings.has_blind_spots)
        fixed = []
        for link in self.past.keys() - self.open.keys():
            problem = self.past[link]
            if self.is_complete and (
                self.works_again(problem) or self.was_removed(problem, saw_all)
            ):
                fixed.append(self.findings.display.redact(problem.url))
            else:
                self.open[link] = problem
        if self.is_complete:
            summary = summary_of(results)
            run = PastRun(self.now, summary["total"], summary["broken"], summary["unverified"])
            # A run that read nothing has not seen the login go.
            is_blind = not self.findings.pages and self.store.was_signed_in()
            self.store.finish_run(run, signed_in=is_blind or bool(self.findings.driver.last_look))
        return Changes(sorted(fixed), self.store.past_runs()[-RUNS_KEPT:])

    def works_again(self, problem: Problem) -> bool:
        url, _, fragment = problem.link.partition("#")
        visit = self.findings.visits.get(url)
        if not (visit and visit.chain and visit.verdict is OK):
            return False
        if fragment:
            page = self.findings.crawler.anchors.pages.get(url)
            return bool(page and not lacks_anchor(page, fragment))
        return not (problem.verdict == "ok" and moved_to(visit.chain))

    def was_removed(self, problem: Problem, saw_all: bool) -> bool:
        every_link: list[Collection[str]] = [self.findings.visits]
        every_link += self.findings.crawler.link_depths.values()
        if problem.reach != self.reach or any(problem.link in links for links in every_link):
            return False
        unread = set(problem.pages.split("\n")) - self.findings.pages_read
        return not unread or (saw_all and unread.isdisjoint(self.findings.actions))

    def save(self) -> None:
        self.store.save_problems(self.open.values())


# == Formats =======================================================================================

FEW_PLACES = 5


def status_line(result: Result) -> str:
    """Return a result's line in the `lines` format."""
    return f"{'redirect' if result.fails and result.moved_to else result.label}: {result.url}"


def is_dead_url(result: Result) -> bool:
    """Say whether a result has a line on stdout by default."""
    if result.reason in ("anchor", "soft-404"):
        return result.verdict == "broken"
    return result.is_problem and result.label.isdigit()


def remarks(result: Result) -> list[str]:
    """Return what a person should know beside a result's label and URL."""
    said = [result.detail] if result.detail else []
    if result.verdict == "unverified":
        said.append(
            "unverified" if result.label == result.reason else f"unverified: {result.reason}"
        )
    if result.redirects and not result.moved_to:
        said.append(f"redirects to {result.redirects[-1].url}")
    if result.hint:
        said.append(f"did you mean {result.hint}?")
    if result.since:
        said.append("new" if result.new else f"since {result.since[:10]}")
    return said


def headline(result: Result) -> str:
    moved = f" -> {result.moved_to}" if result.moved_to else ""
    said = "; ".join(remarks(result))
    return f"{result.label} {result.url}{moved}" + (f" ({said})" if said else "")


def place(source: Source) -> str:
    return f"{source.page}:{source.line}:{source.column}"


def more_places(result: Result, shown: int = FEW_PLACES) -> str:
    rest = len(result.sources) - shown
    return f"and {counted(rest, 'more place')}" if rest > 0 else ""


def places_to_fix(report: Report) -> Iterator[str]:
    """Yield lines in the form that editors know from compilers."""
    if report.options.report_type == "summary":
        return
    for result in report.problems:
        if result.reason == "offline":  # One message covers them all.
            continue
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
    return "redirected" if result.moved_to else result.verdict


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


def news_of(report: Report) -> list[Result]:
    return [result for result in report.problems if result.new]


def listed_places(report: Report) -> dict[Result, list[Source]]:
    """Map each listed result to its places, which only problems and permanent redirects show."""
    placed = report.with_sources([r for r in report.listed() if r.is_problem or r.moved_to])
    return {**{result: [] for result in report.listed()}, **{r: r.sources for r in placed}}


def as_lines(report: Report) -> Iterator[str]:
    """A file has no stderr beside it, so it also gets the dead links that have no status."""
    lists_all = report.options.report_type == "all"
    for result in report.listed():
        is_wanted = lists_all or result.fails or result.verdict == "broken" or is_dead_url(result)
        if is_wanted and result.verdict != "skipped":
            yield status_line(result)


def plain_lines(result: Result, most_places: int) -> Iterator[str]:
    yield f"  {headline(result)}"
    for source in result.sources[:most_places] if most_places else ():
        yield f"      {place(source)}" + (f'  "{source.text}"' if source.text else "")
        if source.html:
            yield f"          {source.html}"
    if most_places and (more := more_places(result, most_places)):
        yield f"      {more}"


def as_plain(report: Report) -> Iterator[str]:
    places = listed_places(report)
    for name, results in groups(places).items():
        yield f"{name.title()} ({len(results)})"
        for result in results:
            yield from plain_lines(result, len(places[result]))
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
    blanks = [""] * (len(columns) + len(Source._fields) - 2)
    writer.writerows([cell(url), "fixed", *blanks] for url in url_lists(report).get("Fixed", ()))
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
        places = (f"{place(s)} {s.html or s.text}".rstrip() for s in sources)
        text = "\n".join([headline(result), *places])  # GitLab shows nothing else.
        kind = "internal" if result.internal else "external"
        yield junit_case(kind, result.url, element, headline(result), text)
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


def annotations_for(result: Result, tree: Tree) -> Iterator[str]:
    """Only a place in a file can be pinned to the code, and the log shows only the message."""
    level = "error" if result.fails else "warning" if result.is_problem else "notice"
    annotate = functools.partial(workflow_command, level, title=f"{group_of(result).title()} link")
    message = headline(result)
    if not result.sources:
        yield annotate(message)
    for source in result.sources:
        text = f"{message} {source.html or ''}".rstrip()
        if is_web(source.page):
            yield annotate(f"{place(source)}: {text}")
        else:
            source = source._replace(page=tree.path_from_top(source.page))
            yield annotate(
                f"{place(source)}: {text}", file=source.page, line=source.line, col=source.column
            )


def as_github(report: Report) -> Iterator[str]:
    for result in listed_places(report):
        if result.is_problem or result.moved_to:
            yield from annotations_for(result, report.findings.tree)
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


# == Patch =========================================================================================


class Patcher:
    """Writes the fixes of a report into copies of its files."""

    def __init__(self, report: Report) -> None:
        self.tree = report.findings.tree
        self.pages = report.findings.pages
        self.fixes = {result.link: result.fix for result in report.results if result.fix}
        self.files = FileServer(self.tree, PageReader(report.options))

    def files_to_fix(self) -> Iterator[str]:
        for url, page in sorted(self.pages.items()):
            links = page.links if is_file(url) and page.kind in EXTRACTORS else []
            if any(link in self.fixes or link.partition("#")[0] in self.fixes for link in links):
                yield url

    def fixed(self, file: str, data: bytes) -> bytes:
        kind, linker = self.files.reading_of(file)
        mark, codec = byte_order_mark(data), charset_of(data[:CHUNK], "", kind or "")
        body, encoding = data[len(mark) :], codec or "utf-8"
        text = text_of(data, codec)
        links = EXTRACTORS[kind or ""]([text], False)

        def link_of(value: str) -> str:
            return linker.join([value], file, links.base, encoding)[0]

        is_source = isinstance(linker, SourceLinker)
        new_values = (self.new_value(value, link_of, is_source) for value in links.values)
        if not encoding.startswith("utf"):
            new_values = (new and escape(new, UNSAFE) for new in new_values)
        with contextlib.suppress(UnicodeError):
            original = body.decode(encoding, "surrogateescape")
            # Only a text that goes back to its very bytes can be changed in one place alone.
            is_faithful = original.encode(encoding, "surrogateescape") == body
            if is_faithful and len(original) - original.count("\r\n") == len(text):
                patched = edited(original, edits_for(text, links, new_values))
                return mark + patched.encode(encoding, "surrogateescape")
        return data

    def new_value(self, value: str, link_of: Callable[[str], str], is_source: bool) -> str | None:
        link = link_of(value)
        url = link.partition("#")[0]
        address, mark, fragment = trim(value).partition("#")
        if link != url and link in self.fixes:
            fragment = self.fixes[link].partition("#")[2]
        if url in self.fixes:
            target, own_mark, own_fragment = self.fixes[url].partition("#")
            mark, fragment = (mark, fragment) if fragment else (own_mark, own_fragment)
            if target in self.pages and lacks_anchor(self.pages[target], fragment):
                return None  # Then it is hardly the page that was meant.
            if is_file(url) and (scheme := missing_scheme(address)):
                address = scheme + address
            else:
                address = self.address_like(address, target, link_of, is_source) or address
        new = address + mark + fragment
        return None if new == trim(value) else new

    def address_like(
        self, old: str, target: str, link_of: Callable[[str], str], is_source: bool
    ) -> str | None:
        """Spell a target in an old address's style, if the page would then really lead there."""
        if not is_file(target):
            return target.partition(":")[2] if old.startswith("//") and target[4] == "s" else target
        path, mark, query = old.partition("?")
        candidates = [parent_of(path) + name_of(target)]
        # Among a generator's sources we accept more than it does, except from page to page.
        if not is_source or (file_kind(target) in MARKDOWN_KINDS and not path.startswith("/")):
            candidates += sorted(self.paths_like(path, target), key=len)
        new = next((c for c in candidates if c and link_of(c).removesuffix(LISTING) == target), "")
        return new and (new if old.isascii() else readable(new)) + mark + query

    def paths_like(self, path: str, target: str) -> Iterator[str]:
        """Yield paths that start as this one does and end as the target does."""
        steps = target.split("/")
        tails = ["/".join(steps[n:]) for n in reversed(range(1, len(steps)))]
        if compiled(ABSOLUTE).match(path) or path.startswith("/"):
            ends = [slash.end() for slash in re.finditer("/", path)]
            heads = [*(path[:end] for end in ends), path_of(self.tree.site_url or "")]
            heads = [head for head in heads if head.startswith(origin_of(path) + "/")]
        else:
            heads = ["./" * path.startswith("./"), *("../" * n for n in range(1, len(steps)))]
        return (head + tail for head in heads for tail in tails)


def git_name(prefix: str, path: str) -> str:
    """Spell a file's name as git does in a diff."""
    plain = as_typed(prefix + path)
    quoted = re.sub(rb'[\0-\x1f"\\\x7f-\xff]', lambda match: b"\\%03o" % match[0][0], plain)
    return plain.decode() if quoted == plain else f'"{quoted.decode()}"'


def diff_lines(data: bytes) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="surrogateescape"))


def as_patch(report: Report) -> Iterator[str]:
    """Yield a unified diff, each line with its own ending."""
    import difflib

    patcher = Patcher(report)
    by_real_path = {os.path.realpath(file_path(file)): file for file in patcher.files_to_fix()}
    for path, file in by_real_path.items():
        with failing_as(f"cannot read {path}"), open(path, "rb") as opened:
            old = opened.read()
        new = patcher.fixed(file, old)
        if new == old:
            continue
        before, after = (git_name(side, patcher.tree.path_from_top(path)) for side in ("a/", "b/"))
        tab = "\t" * (" " in before)
        yield f"diff --git {before} {after}\n"
        for line in difflib.unified_diff(
            diff_lines(old), diff_lines(new), before + tab, after + tab
        ):
            yield line if line.endswith("\n") else line + "\n\\ No newline at end of file\n"


# == Review page ===================================================================================

# The page holds every row as plain HTML, so it can be read with scripts off. Its script only
# chooses rows and regroups them by page, and keeps that choice in the address after the #.

ASK_OWNER = "If it lasts, replace or remove the link, or tell whoever runs that site."
LOOK = "Open it in a browser to see whether it works."
GONE = "There is nothing at this address. Correct the link, or remove it."
# What each reason, or each status, means to someone who is no programmer, and what to do.
EXPLANATIONS = {
    "404": GONE,
    "410": GONE,
    "401": "This asks for a password. Remove the link unless your readers have one.",
    "403": "Visitors are not allowed to see this. Have it opened to them, or remove the link.",
    "status": f"The server could not show this address. {ASK_OWNER}",
    "anchor": "The page is there, but not the section after #. Point the link at one that is.",
    "soft-404": f"The site shows what it shows for addresses that do not exist. {LOOK}",
    "dns": "No site has this name. Check its spelling; the site may have closed.",
    "connect": f"The site could not be reached. {ASK_OWNER}",
    "tls": f"Browsers warn that this site is not secure. {ASK_OWNER}",
    "timeout": f"The site did not answer in time. {ASK_OWNER}",
    "protocol": f"The answer was garbled or cut off. {ASK_OWNER}",
    "bad-url": "This is no valid address. Look for a typing error in the link.",
    "redirect-loop": f"This address sends visitors round in a circle. {ASK_OWNER}",
    "whitespace": "There are spaces around the address. Delete them.",
    "rate-limit": f"The site asked the checker to slow down. {LOOK}",
    "refused": f"The site turns programs away. {LOOK}",
    "login": "This leads to a sign-in page. Sign in, and see whether it works.",
    "too-large": "The page is there, but is too large for its own links to be checked.",
    "encoding": "The page is there, but is packed in a way that the checker cannot read.",
    "trap": "This address repeats itself. Look for a link that lacks its first /.",
    "host-down": "The whole site was not answering. Run the check again later.",
    "offline": "The checker had no way to the internet. Run it again where it has.",
    "unbuilt": "Only the site generator knows where this leads. Check the built site.",
    "ignored": "Links of this kind were left out on purpose.",
    "excluded": "This address was left out on purpose.",
    "scheme": "This is no web address, but one for mail, a phone or the like.",
    "robots": "The site asks programs to keep out of this address.",
    "action": "Opening this while signed in might change something, so it was left alone.",
    "variant": "This is one of very many views of the same page.",
    "nofollow": "The page that links here asks programs not to follow its links.",
    "template": "The site generator makes this address. Check the built site.",
    "baseline": "This problem is already on the list of known ones.",
}
MOST_SOUND_ROWS = 5000  # Of working or skipped links, unless all are asked for.

REVIEW_STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1c2128; --dim: #59636e;
  --line: #d8dee4; --link: #0b5cad; --broken: #c4262e; --unverified: #946200; --ok: #1a7f37 }
@media (prefers-color-scheme: dark) { :root { --page: #0f1318; --card: #181d24; --ink: #e6eaf0;
  --dim: #9aa4b0; --line: #303842; --link: #79b8ff; --broken: #ff7b72; --unverified: #e3b341;
  --ok: #56d364 } }
* { box-sizing: border-box }
[hidden] { display: none !important }
body { margin: 0 auto; max-width: 72rem; padding: 1rem; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: .5rem 0 0; font-size: 1.7rem }
h2 { margin: 1.5rem 0 .5rem; font-size: 1.2rem }
h3 { margin: 0 0 .5rem; font-size: 1rem }
p { margin: .2rem 0 }
ul { margin: .2rem 0; padding-left: 1.2rem }
a { color: var(--link) }
small, code, summary, .dim { color: var(--dim) }
code { display: block }
.broken, .new { --tone: var(--broken) }
.unverified { --tone: var(--unverified) }
.ok, .fixed { --tone: var(--ok) }
.redirected { --tone: var(--link) }
.skipped, .orphan { --tone: var(--dim) }
nav, .panels { display: grid; gap: .75rem; margin: 1rem 0 }
nav { grid-template-columns: repeat(auto-fit, minmax(6.5rem, 1fr)) }
.panels { grid-template-columns: repeat(auto-fit, minmax(16rem, 1fr)) }
nav a, .panel, article { background: var(--card); border: 1px solid var(--line); border-radius: 6px;
  padding: .6rem .8rem; color: inherit; text-decoration: none }
nav b { display: block; font-size: 1.6rem; color: var(--tone) }
.bar { display: flex; flex-wrap: wrap; font-size: .9rem; color: inherit; text-decoration: none }
.bar span { flex: 1 1 80% }
.bar:hover span { text-decoration: underline }
.panel i { display: block; height: 5px; min-width: 3px; margin-bottom: .4rem; border-radius: 3px;
  background: var(--tone) }
.bar u { flex-basis: 100% }
.trend { display: flex; align-items: end; gap: 2px; height: 6rem }
.trend i { flex: 1; max-width: 1.5rem; min-height: 2px; margin: 0 }
form { display: flex; flex-wrap: wrap; gap: .5rem; align-items: center; padding-top: .5rem }
input, select, button { font: inherit; padding: .4rem .6rem }
select, input[type=search] { flex: 1 1 9rem; width: 9rem }
article { margin: .4rem 0; border-left: 4px solid var(--tone, var(--dim));
  content-visibility: auto; contain-intrinsic-size: auto 7rem }
article b { color: var(--tone); margin-right: .3rem }
article > div + div { margin-top: .6rem }
mark { padding: 0 .4rem; margin-right: .4rem; border-radius: 4px; font-weight: 600;
  background: var(--tone); color: var(--card) }
summary { cursor: pointer }
@media print { form, button { display: none } article { content-visibility: visible } }
"""
REVIEW_SCRIPT = """
const STEP = 100, form = document.querySelector("form"), fields = [...form.elements];
const all = (node, selector) => [...node.querySelectorAll(selector)];
const make = (tag, ...children) => {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
};
const lists = all(document, "section").map(section => ({
  section,
  rows: all(section, "article").map(node => ({ node, places: all(node, "li[data-page]") })),
  more: section.appendChild(make("button")),
}));
const [byPage, ...byLink] = lists;
const pageOf = place => place.firstChild.textContent;
const textOf = row => row.text ??=
  all(row.node, "b, a, span, q").map(node => node.textContent).join(" ").toLowerCase();
let view;

function matches(row) {
  const facts = row.node.dataset;
  return ["host", "reason", "new"].every(name => !view[name] || facts[name] === view[name])
    && (!view.page || row.places.some(place => pageOf(place) === view.page))
    && view.q.toLowerCase().split(" ").every(word => !word || textOf(row).includes(word));
}
function withPlaces(tag, row, places) {
  const copies = nodes => nodes.map(node => node.cloneNode(true));
  const node = make(tag, ...copies(all(row.node, ":scope > p")), make("ul", ...copies(places)));
  node.className = row.node.className;
  return node;
}
function linkItem(row) {
  const here = place => pageOf(place) === view.page;
  return () => view.page ? withPlaces("article", row, row.places.filter(here)) : row.node;
}
function pageItems(rows) {
  const pages = new Map();
  for (const row of rows) for (const place of row.places) {
    const page = pageOf(place);
    if (view.page && page !== view.page) continue;
    if (!pages.has(page)) pages.set(page, { title: place.firstChild, links: new Map() });
    const { links } = pages.get(page);
    (links.get(row) ?? links.set(row, []).get(row)).push(place);
  }
  const worst = [...pages.values()].sort((a, b) => b.links.size - a.links.size);
  return worst.map(({ title, links }) => () => {
    const heading = make("h3", title.cloneNode(true), " ", make("small", links.size + " to fix"));
    const node = make("article", heading, ...[...links].map(pair => withPlaces("div", ...pair)));
    all(node, "li > :first-child").forEach(page => page.remove());
    return node;
  });
}
function draw(list, limit) {
  const { section, items, more } = list, rows = section.querySelector(".rows");
  rows.replaceChildren();
  for (const item of items.slice(0, limit)) rows.append(item());
  list.limit = limit;
  more.hidden = items.length <= limit;
  more.textContent = `Show more (${items.length - limit} left)`;
}
function show() {
  const hash = location.hash.slice(1);
  const given = new URLSearchParams(hash.includes("=") ? hash : { show: hash });
  view = {};
  for (const field of fields) {
    const value = given.get(field.name) ?? "";
    if (field.type === "checkbox") field.checked = value === "1";
    else if (field.value !== value) field.value = value;
    view[field.name] = field.type === "checkbox" ? value : field.value;
  }
  const narrowed = ["q", "page", "host", "reason", "new"].some(name => view[name]);
  const chosen = ({ section: { id } }) => view.show ? id === view.show
    : view.by ? ["broken", "unverified", "redirected"].includes(id) : !(narrowed && id === "new");
  for (const list of byLink) list.kept = chosen(list) ? list.rows.filter(matches) : [];
  for (const list of byLink) list.items = view.by ? [] : list.kept.map(linkItem);
  byPage.items = view.by ? pageItems(byLink.flatMap(list => list.kept)) : [];
  for (const list of lists) {
    const count = list.section.querySelector("h2 small"), total = count.dataset.total;
    const isUnlisted = !list.rows.length && list !== byPage && chosen(list) && !narrowed;
    list.section.hidden = !list.items.length && !isUnlisted;
    count.textContent = !total ? list.items.length
      : narrowed ? `${list.items.length} of ${total}` : total;
    draw(list, STEP);
  }
  document.getElementById("nothing").hidden = lists.some(list => !list.section.hidden);
}
function offer(name, values) {
  for (const value of [...new Set(values)].filter(Boolean).sort()) {
    form.elements[name].append(new Option(value, value));
  }
}
const rows = byLink.flatMap(list => list.rows);
offer("page", rows.flatMap(row => row.places.map(pageOf)));
offer("host", rows.map(row => row.node.dataset.host));
offer("reason", rows.map(row => row.node.dataset.reason));
for (const list of lists) list.more.onclick = () => {
  const first = list.limit;
  draw(list, first * 4);
  const next = list.section.querySelector(".rows").children[first];
  next.tabIndex = -1;
  next.focus();
};
for (const link of all(document, "a[data-view]")) {
  link.href = "#" + link.dataset.view;
  link.onclick = () => form.scrollIntoView();
}
form.oninput = ({ target }) => {
  const hash = "#" + new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  history[target.name === "q" && view.q ? "replaceState" : "pushState"](null, "", hash);
  show();
};
form.onsubmit = event => event.preventDefault();
onhashchange = onafterprint = show;
onbeforeprint = () => {
  lists.forEach(list => draw(list, Infinity));
  all(document, "details").forEach(details => details.open = true);
};
form.hidden = false;
show();
"""
REVIEW_FORM = """<form hidden autocomplete="off">
<select name="by" aria-label="View"><option value="">By link<option value="page">By page</select>
<select name="show" aria-label="List"><option value="">All lists%s</select>
<select name="page" aria-label="Page"><option value="">Any page</select>
<select name="host" aria-label="Host"><option value="">Any host</select>
<select name="reason" aria-label="Reason"><option value="">Any reason</select>
<input name="q" type="search" placeholder="Search" aria-label="Search">
<label%s><input name="new" type="checkbox" value="1"> New only</label></form>
<p id="nothing" hidden>Nothing matches. <a href="#">Show everything</a></p>
<section id="pages" hidden><h2>Pages <small></small></h2><div class="rows"></div></section>"""
LIST_TITLES = {
    "new": "New since the last run",
    "fixed": "Fixed since the last run",
    "broken": "Broken",
    "unverified": "Unverified",
    "redirected": "Working, but moved",
    "orphan": "Pages that nothing links to",
    "skipped": "Skipped",
    "ok": "Working",
}


def hyperlink(url: str) -> str:
    text = html.escape(readable(url))
    return f'<a href="{html.escape(url)}">{text}</a>' if is_web(url) else f"<span>{text}</span>"


def host_shown(result: Result) -> str:
    return readable(f"/{site_of(result.url)}/").strip("/")


def review_head(report: Report) -> str:
    script_hash = base64.b64encode(hashlib.sha256(REVIEW_SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'"
    title, subject = outcome(report), html.escape(readable(first_of(report.targets)))
    date = time.strftime("%d %B %Y, %H:%M %Z", time.localtime(report.ended))
    statistics = html.escape(" ".join(report.statistics()))
    warning = (
        f"<p><b>Incomplete: {html.escape(report.shortfall)}.</b></p>" if report.shortfall else ""
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{title}: {subject}</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="referrer" content="no-referrer">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<style>{REVIEW_STYLE}</style>
<h1>{title}</h1><p>{subject}, checked on {html.escape(date)}</p>{warning}
<details><summary>Statistics</summary><p class="dim">{statistics}</p></details>"""


def view_link(name: str, **filters: str) -> str:
    """Return the attributes of a link to a list. Without scripts it leads to the whole section."""
    return f'href="#{name}" data-view="{html.escape(urlencode({"show": name, **filters}))}"'


def bar_chart(title: str, field: str, counts: Counter[tuple[str, str]]) -> str:
    """Chart the largest counts. Each is keyed by a value of the field, and by its list."""
    top = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:8]
    is_one_site = len({origin_of(value) for value, _ in counts}) == 1
    bars = "".join(
        f'<a class="bar {name}" {view_link(name, **{field: value})}>'
        f"<span>{html.escape(path_of(value) if is_one_site else value)}</span><b>{count}</b>"
        f'<u><i style="width:{count / top[0][1]:.0%}"></i></u></a>'
        for (value, name), count in top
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


def dashboard(report: Report, counts: dict[str, int]) -> str:
    tiles = (f'<a class="{n}" {view_link(n)}><b>{count}</b>{n}</a>' for n, count in counts.items())
    is_summary = report.options.report_type == "summary"
    problems = [] if is_summary else [result for result in report.problems if result.is_problem]
    broken = [result for result in problems if result.verdict == "broken"]
    pages = (readable(page) for result in broken for page in {s.page for s in result.sources})
    hosts = filter(None, map(host_shown, broken))
    panels = [
        bar_chart("Reasons", "reason", Counter((r.label, r.verdict) for r in problems)),
        bar_chart("Pages with most broken links", "page", Counter((p, "broken") for p in pages)),
        bar_chart("Sites with most broken links", "host", Counter((h, "broken") for h in hosts)),
        trend_chart(report.trend),
    ]
    return f'<nav>{"".join(tiles)}</nav><div class="panels">{"".join(panels)}</div>'


def advice_for(result: Result) -> str:
    """Return, as HTML, what a result means and what to do about it."""
    if result.moved_to and result.redirects and not result.fix:
        where = hyperlink(result.redirects[-1].url)
        return f"This now leads to {where}, so the page itself may be gone. {LOOK}"
    if result.moved_to:
        return f"This has moved for good. Use {hyperlink(result.moved_to)} instead."
    told = (
        result.label
        if result.reason == "status" and result.label in EXPLANATIONS
        else result.reason
    )
    said = [html.escape(EXPLANATIONS.get(told or "", ""))]
    if result.hint:
        said.append(f"Did you mean {hyperlink(result.hint)}?")
    if result.redirects:
        said.append(f"It leads on to {hyperlink(result.redirects[-1].url)}.")
    asides = result.detail, result.since and not result.new and f"since {result.since[:10]}"
    said += [f"<small>({html.escape(aside)})</small>" for aside in asides if aside]
    return " ".join(said).strip()


def review_place(source: Source, is_complete: bool) -> str:
    """Only where a row has all of its places can it be found by page."""
    text = source.text and f" <q>{html.escape(source.text)}</q>"
    written = f"<code>{html.escape(source.html)}</code>" if source.html else ""
    where = f"<small>line {source.line}</small>"
    return f"<li{' data-page' * is_complete}>{hyperlink(source.page)}{text} {where}{written}</li>"


def review_row(result: Result, list_name: str) -> str:
    sources = [] if list_name == "ok" else result.sources
    is_complete = list_name != "skipped"
    facts = {"reason": result.label, "host": host_shown(result), "new": "1" * bool(result.new)}
    data = "".join(f' data-{name}="{html.escape(fact)}"' for name, fact in facts.items() if fact)
    mark = "<mark>New</mark>" if result.new else ""
    parts = [f"<p>{mark}<b>{result.label}</b> {hyperlink(result.url)}</p>"]
    if advice := advice_for(result):
        parts += [f'<p class="dim">{advice}</p>']
    places = [review_place(s, is_complete) for s in (sources if is_complete else sources[:1])]
    parts += ["<ul>", *places[:FEW_PLACES], "</ul>"] if places else []
    if rest := "".join(places[FEW_PLACES:]):
        parts += [f"<details><summary>{more_places(result)}</summary><ul>{rest}</ul></details>"]
    return f'<article class="{group_of(result)}"{data}>{"".join(parts)}</article>'


def review_lists(report: Report, most_sound_rows: int) -> dict[str, tuple[int, list[str]]]:
    """Return the length and the rows of each list that is not empty."""
    results = sorted(report.results, key=lambda result: not result.new)
    members = {verdict: [r for r in results if r.verdict == verdict] for verdict in VERDICTS}
    members["redirected"] = [result for result in members["ok"] if result.moved_to]
    members["new"] = news_of(report) if len(report.trend) > 1 else []  # At first, all are new.
    is_summary = report.options.report_type == "summary"
    lists = {}
    for name, listed in members.items():
        is_left_out = is_summary or (name in ("ok", "skipped") and len(listed) > most_sound_rows)
        shown = [] if is_left_out else listed if name == "ok" else report.with_sources(listed)
        lists[name] = len(listed), [review_row(result, name) for result in shown]
    for name, urls in ("fixed", report.fixed or []), ("orphan", report.orphans or []):
        mark = "<mark>Fixed</mark>" * (name == "fixed")
        rows = [f"<article><p>{mark}{hyperlink(url)}</p></article>" for url in urls]
        lists[name] = len(urls), [] if is_summary else rows
    return {name: lists[name] for name in LIST_TITLES if lists[name][0]}


def as_html(report: Report, most_sound_rows: int | None = None) -> Iterator[str]:
    if most_sound_rows is None:
        most_sound_rows = FAR if report.options.report_type == "all" else MOST_SOUND_ROWS
    lists = review_lists(report, most_sound_rows)
    yield review_head(report)
    yield dashboard(report, {name: count for name, (count, _) in lists.items()})
    choices = "".join(f'<option value="{name}">{LIST_TITLES[name]}' for name in lists)
    yield REVIEW_FORM % (choices, " hidden" * (report.fixed is None))
    for name, (count, rows) in lists.items():
        heading = f'<h2>{LIST_TITLES[name]} <small data-total="{count}">{count}</small></h2>'
        yield f'<section id="{name}" class="{name}">{heading}'
        yield "" if rows else '<p class="dim">These are listed by a run with -E all -o FILE.</p>'
        yield from ['<div class="rows">', *rows, "</div></section>"]
    yield f"<script>{REVIEW_SCRIPT}</script></html>"


# == E-mail ========================================================================================

MOST_IN_MAIL = 25  # Links in each list of the message, and places for each link in its page.
SMTP_TIMEOUT = 60
IMPLICIT_TLS_PORT = 465


def mail_lines(report: Report) -> Iterator[str]:
    """Lead with the news, and leave the long lists to the attached page."""
    older = [result for result in report.problems if not result.new and result.reason != "offline"]
    is_summary = report.options.report_type == "summary"
    lists: dict[str, Sequence[Result | str]] = {
        "New": news_of(report),
        "Fixed": report.fixed or [],
        "Problems" if report.fixed is None else "As before": older,
        "Orphan pages": report.orphans or [],
    }
    if report.shortfall:
        yield from [f"Incomplete: {report.shortfall}.", ""]
    for title, members in lists.items():
        if is_summary or not members:
            continue
        yield f"{title} ({len(members)})"
        for member in members[:MOST_IN_MAIL]:
            yield from [f"  {member}"] if isinstance(member, str) else plain_lines(member, 3)
        if len(members) > MOST_IN_MAIL:
            yield f"  and {len(members) - MOST_IN_MAIL} more, in the attached page"
        yield ""
    yield from report.statistics()


def abridged(report: Report) -> Report:
    """Return a report small enough to mail: one place on each page, and only so many pages."""

    def shortened(result: Result) -> Result:
        firsts = {source.page: source for source in reversed(result.sources)}
        kept = sorted(firsts.values())[:MOST_IN_MAIL]
        said = [result.detail] if result.detail else []
        if len(kept) < len(result.sources):
            said.append(f"{len(kept)} of {len(result.sources)} places shown")
        return result._replace(own_sources=kept, detail="; ".join(said))

    brief = copy.copy(report)
    report.with_sources([result for result in report.results if result.moved_to])
    brief.results = [shortened(r) if r.is_problem or r.moved_to else r for r in report.results]
    brief.problems = [result for result in brief.results if result.needs_attention]
    return brief


def subject_of(report: Report) -> str:
    counts = {"new": len(news_of(report)), "fixed": len(report.fixed or ())}
    news = ", ".join(f"{count} {word}" for word, count in counts.items() if count)
    return f"{news and news + '. '}{outcome(report)}: {first_of(report.targets)}"


def compose(report: Report) -> EmailMessage:
    from email.message import EmailMessage
    from email.utils import formatdate, make_msgid

    options, message = report.options, EmailMessage()
    message["From"] = options.from_ or f"linkcheck@{socket.gethostname()}"
    message["To"] = ", ".join(options.address)
    message["Subject"] = options.subject or subject_of(report)
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = make_msgid(domain=socket.gethostname())
    message["Auto-Submitted"] = "auto-generated"
    text = "\n".join(mail_lines(report))
    message.set_content(text, cte="quoted-printable")
    markup = f'<pre style="white-space:pre-wrap;font:14px sans-serif">{html.escape(text)}</pre>'
    message.add_alternative(markup, subtype="html", cte="quoted-printable")
    page = "\n".join(as_html(abridged(report), most_sound_rows=0))
    message.add_attachment(page, subtype="html", filename="links.html", cte="quoted-printable")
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

# A new format needs a row here, its name in FORMAT_NAMES, and perhaps FORMAT_OF_EXTENSION.
FORMATS: dict[str, Callable[[Report], Iterator[str]]] = {
    "lines": as_lines,
    "plain": as_plain,
    "json": as_json,
    "csv": as_csv,
    "junit": as_junit,
    "github": as_github,
    "markdown": as_markdown,
    "html": as_html,
    "patch": as_patch,
}


def encoded(lines: Iterable[str], options: Options) -> bytes:
    text = "".join([f"{line}\n" for line in lines]).replace("\n", NEWLINES[options.newline])
    return text.encode(errors="replace")


def render(report: Report) -> bytes:
    name = format_of(report.options)
    if name == "patch":  # Its lines end as those of its files do, and hold their very bytes.
        return "".join(FORMATS[name](report)).encode(errors="surrogateescape")
    return encoded(FORMATS[name](report), report.options)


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
    if format_of(options) == "patch" and not targets.paths:
        raise UsageError("a patch needs files or a directory as a target")


def helpers_for(setup: Setup, is_command: bool) -> int:
    """Helper processes pay for themselves on a crawl, or on more than a few files."""
    options = setup.options
    if options.processes is not None:
        return options.processes
    is_crawl = setup.start_urls and (
        options.sitemap or "follow" in (options.internal, options.external)
    )
    is_large = is_crawl or max(len(setup.start_files), len(setup.start_urls)) >= 48
    count = min(usable_cores(), MOST_HELPERS, affordable(options.threads) // 4)
    return count if is_command and is_large and count > 1 else 0


class Run(contextlib.ExitStack):
    """One run. All that can be wrong with its options and outputs is found before any request."""

    def __init__(self, typed: Iterable[str], options: Options, is_command: bool = False) -> None:
        super().__init__()
        self.options = options
        self.is_command = is_command
        targets = Targets(typed)
        mirror = Mirror(options.mirror, options) if options.mirror else None
        tree = Tree(targets.paths, options)
        wants_markup = options.show_source or options.address or options.state
        only_places = is_command and format_of(options) == "lines" and not (wants_markup or mirror)
        access = Access(options, targets)
        files, self.templates = start_files(tree)
        self.setup = Setup(options, access, tree, targets.links, files, mirror, not only_places)
        self.display = Display(tree, targets.secrets)
        if unknown := set(options.types).difference(LINK_TAGS):
            raise UsageError(f"--types: {min(unknown)!r} is not one of {', '.join(LINK_TAGS)}")
        if options.ca_file or options.client_cert or options.tls:
            tls_context(options.ca_file, options.client_cert, insecure=True)
        check_outputs(options, targets)
        self.baseline = Baseline(options.baseline, self.display) if options.baseline else None
        self.new_baseline = None
        if options.write_baseline:
            self.new_baseline = Baseline(options.write_baseline, self.display, must_exist=False)
        self.log = Log(options)
        self.history: History | None = None

    def open_store(self) -> Store | None:
        mirror, path = self.setup.mirror, self.options.state
        if mirror:
            mirror.create()
            path = path or mirror.state
        if not path:
            return None
        names = "\n".join(sorted({*self.setup.start_urls, *self.setup.tree.targets}))
        store = Store(path, self.setup, digest(names))
        self.callback(store.close)
        if mirror:
            mirror.sweep()
        return store

    def check(self, watcher: Watcher) -> Report:
        if self.options.log:
            self.enter_context(self.log.writing_to(self.options.log, self.options.log_rotate))
        store = self.open_store()
        findings = self.crawl(store, watcher)
        shortfall = shortfall_of(findings, bool(store and store.was_signed_in()))
        if store and shortfall and shortfall.cause in ("login", "start"):
            store.forget_answers()  # They are not the site's, so a resumed run must ask again.
        if self.setup.mirror:
            finish_mirror(self.setup.mirror, findings, shortfall)
        report = self.report(findings, shortfall, store, with_hints=not watcher.interrupted)
        if store:
            store.commit()
        if self.options.log:
            for result in report.problems:
                self.log.warning("%s %s", result.label, result.url)
            self.log.info("%s", " ".join(closing_lines(report)), extra={"summary": True})
        return report

    def crawl(self, store: Store | None, watcher: Watcher) -> Findings:
        setup = self.setup
        crawler = Crawler(setup, Answers(setup, store), self.display, watcher, self.log)
        workers = WorkerPool(setup, helpers_for(setup, self.is_command), self.is_command)
        with contextlib.closing(workers):
            driver = Driver(setup, crawler, workers)
            if setup.access.login_url:
                SignIn(setup, setup.access.login_url).run()
            driver.run()
        return Findings(driver)

    def report(
        self, findings: Findings, shortfall: Shortfall | None, store: Store | None, with_hints: bool
    ) -> Report:
        """Pass the results through --strict, the baselines, the hints and the history."""
        results, notes = findings.results, list(findings.notes())
        if self.templates:
            notes.append(f"{counted(self.templates, 'template file')} skipped")
        findings.places.prepare(result.link for result in results if result.needs_attention)
        if self.options.strict:
            results = with_padding_condemned(results, findings)
        if self.new_baseline and shortfall:
            notes.append("the baseline was not written")
        elif self.new_baseline:
            results, note = self.new_baseline.write(results, BaselineKeys(findings))
            notes.append(note)
        if self.baseline:
            keys = BaselineKeys(findings)
            notes += [] if shortfall else self.baseline.advice(results, keys)
            results = [self.baseline.excuse(result, keys) for result in results]
        if with_hints:
            results = list(map(Hinter(findings).with_hint, results))
        if not store:
            return Report(findings, results, shortfall, notes, None)
        self.history = History(store, findings, is_complete=not shortfall)
        results = list(map(self.history.dated, results))
        return Report(findings, results, shortfall, notes, self.history.changes(results))

    def deliver(self, report: Report) -> list[str]:
        """Write and mail the report if it is due, and say where it went."""
        options, went = self.options, []
        if report.is_due and options.output:
            write_whole(options.output, render(report))
            went.append(f"written to {options.output}")
        if report.is_due and options.address:
            send_mail(report)
            went.append(f"mailed to {', '.join(options.address)}")
        if self.log.trouble:
            raise UsageError(self.log.trouble)
        return went

    def mark_as_told(self) -> None:
        """Until this is called, the run's news is still news for the next."""
        if self.history:
            self.history.save()


def finish_mirror(mirror: Mirror, findings: Findings, shortfall: Shortfall | None) -> None:
    driver = findings.driver
    if shortfall and shortfall.cause == "login":
        mirror.discard_staged()
        return
    if driver.last_look or not driver.stopped:
        mirror.commit_staged()
    if mirror.converts and not findings.crawler.watcher.interrupted:
        chains = ((url, visit.chain) for url, visit in findings.visits.items() if is_web(url))
        ends = {url: c.end + f"#{c.fragment}" * bool(c.fragment) for url, c in chains if c}
        on_web = {url: end for url, end in ends.items() if is_web(end)}
        Converter(mirror, on_web, web_linker(driver.setup)).run(is_complete=not shortfall)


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
        run.mark_as_told()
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
SAME_SIGNAL = 0.25  # `timeout` signals the process and then its group, within this many seconds.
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
        self.run = run
        self.options = run.options
        self.terminal = terminal
        self.is_sent_elsewhere = bool(self.options.output or self.options.address)
        self.prints_lines = format_of(self.options) == "lines" and not self.is_sent_elsewhere
        self.wants_sound_links = self.options.report_type == "all"
        self.said: set[str] = set()
        self.broken = 0
        self.signal = 0
        self.signalled_at = 0.0
        self.is_mailing = False
        self.began = self.last_progress = time.monotonic()
        if self.options.verbose:
            run.log.addHandler(LogLines(terminal))

    def listen_for_signals(self) -> None:
        for number in signal.SIGINT, signal.SIGTERM:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self.interrupt)

    def interrupt(self, number: int, _: object) -> None:
        """The first signal asks for what is known. A later one does not wait for it."""
        if time.monotonic() < self.signalled_at + SAME_SIGNAL:
            return
        is_first = not self.interrupted
        self.interrupted = True
        self.signal = number
        self.signalled_at = time.monotonic()
        if self.is_mailing or not is_first:
            raise KeyboardInterrupt
        if sys.platform != "win32":
            signal.signal(signal.SIGALRM, self.leave_if_stuck)
            signal.setitimer(signal.ITIMER_REAL, 0.7, 0.7)

    def leave_if_stuck(self, *_: object) -> None:
        if self.terminal.writing:  # Into a pipe that nobody reads.
            os._exit(128 + self.signal)

    def found(self, result: Result) -> None:
        """Show at once what no later step can change: a baseline, --strict, or being offline."""
        self.broken += result.verdict == "broken"
        if result.verdict == "ok":
            is_final = not (self.options.strict or result.fails)
        else:
            is_final = result.verdict == "broken" and not self.run.baseline
            is_final = is_final and result.reason not in UNREACHABLE
        if is_final and self.options.when == "always":
            self.show(result)

    def show(self, result: Result) -> None:
        report_type = self.options.report_type
        has_line = result.verdict != "skipped" if report_type == "all" else is_dead_url(result)
        line = status_line(result)
        if self.prints_lines and has_line and report_type != "summary" and self.is_news(line):
            label, _, rest = line.partition(":")
            label = painted(label, result.verdict) if self.terminal.colours_stdout else label
            self.terminal.data(encoded([f"{label}:{rest}"], self.options))
        is_error = (result.verdict == "broken" or result.fails) and not is_dead_url(result)
        if is_error and not self.is_sent_elsewhere:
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
            self.last_progress = now
            rate = done / (now - self.began)
            line = f"{done} done, {queued} queued, {self.broken} broken, {rate:.0f}/s"
            (self.terminal.progress if live else self.terminal.say)(line)

    def conclude(self, report: Report) -> int:
        """Deliver the report, printing it if it cannot go where it should, and give the status."""
        went, trouble = self.deliver(report)
        if report.is_due:
            self.present(report, went)
        for message in filter(None, (report.shortfall, trouble)):
            self.terminal.error(message)
        if not trouble:
            self.run.mark_as_told()
        if self.signal:
            return 128 + self.signal
        return 2 if trouble else report.exit_status

    def deliver(self, report: Report) -> tuple[list[str], str | None]:
        """Return where the report went, or why it did not."""
        try:
            if self.interrupted and self.options.address:
                raise KeyboardInterrupt
            self.is_mailing = bool(self.options.address)  # A mail server may keep us for minutes.
            return self.run.deliver(report), None
        except (UsageError, KeyboardInterrupt) as error:
            return [], str(error) or "interrupted before the report was delivered"

    def present(self, report: Report, went: list[str]) -> None:
        name = format_of(self.options)
        for result in report.listed() or report.problems:
            self.show(result)
        is_printed = not self.prints_lines and (self.options.console or not went)
        if is_printed:
            self.terminal.data(render(report))
        if not self.options.quiet and not (is_printed and name == "plain"):
            places = places_to_fix(report) if self.prints_lines else ()
            destinations = [f"Report {' and '.join(went)}."] if went else []
            self.terminal.say(*places, *report.statistics(), *destinations)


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
    with contextlib.suppress(RuntimeError, ValueError):
        threading.stack_size(1 << 20)  # There may be hundreds, and none goes deep.
    for name in "stdin", "stdout", "stderr":
        if getattr(sys, name) is None:  # The caller has closed it.
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r+"))
    if sys.argv[1:] == [HELPER_FLAG]:
        serve_as_helper(sys.stdin.buffer, sys.stdout.buffer)
    # A normal exit would wait for blocked workers, and free those objects one by one.
    os._exit(main(sys.argv[1:]))


if __name__ == "__main__":
    command()
