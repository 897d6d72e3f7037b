#!/usr/bin/env python3
"""Find the dead links of a web site, a directory of HTML, or Markdown files.

    linkcheck.py https://example.com -r         report = linkcheck.crawl("https://example.com")

Facts are collected first and judged afterwards:

    targets -> Crawler (one thread, owns all state) -> Job -> worker: fetch and extract
                  ^                                                |
                  +------------------- Response <------------------+
    Crawl (plain data) -> Results -> hints -> baseline -> history -> Report -> format -> delivery

To add a reason for a verdict, start at REASONS; a kind of file, at EXTRACTORS; a format, at
FORMAT_NAMES. The comment at each names the other places.

Each section has one job, and uses only those above it.

Foundations:
    Text                 decoding, and small helpers for strings
    Records              verdicts and their reasons; Job, Response and Page
    Options              every option, declared once; config files
    URLs                 resolving addresses as browsers do
    Actions              which addresses may change something when they are opened
    Targets              what the user asked to check

From a document to its links:
    HTML and CSS         the streaming extractor
    Markdown             CommonMark as GitHub shows it
    Other documents      MDX, generators' extensions, notebooks and plain text
    Sitemaps and robots  sitemap.xml and robots.txt
    Surveys              what a page's text shows: an error, an empty shell, a login
    Pages                from a body to a Page with absolute links

The disk:
    Files                listing files, asking git, and showing paths as they were typed
    Routes               which source file an address on a generated site means
    Serving files        answering Jobs from the disk, as a static host or GitHub would
    Writing              replacing files whole, and changing addresses within them
    Mirror               saving a site, and converting its links

The network:
    Access               cookies, passwords, proxies and certificates, and who gets them
    Connections          kept-alive connections with deadlines, under urllib
    Fetching             from a Job to a Response
    Workers              thread pools, and helper processes
    Politeness           how hard each host is asked; retries, rate limiters and outages

The crawl:
    Store                the state file
    Scope                the user's policies
    Navigation           getting answers, and following redirects through them
    Verdicts             judging one link, and finding soft 404s
    Families             ending filters and calendars that have no end
    Logins               signing in, and proving that it held
    Crawl                the loop that drives all of the above

After the crawl:
    Results              one for each link and missing anchor, with its places
    Completeness         whether the run did its whole job
    Earlier runs         baselines, and what is new or fixed
    Reports              the Report, and its formats for terminals and programs
    Hints and patches    what a dead link probably meant, and the diff that mends it
    Review page          the HTML report
    E-mail               the mailed report
    Runs                 one run from options to delivery; the Python API
    Command              arguments, the terminal, signals and exit statuses

A script is compiled at every start, so modules that only some runs need are imported late.
"""

from __future__ import annotations

import sys

# Half the time that imports take goes to what the library's own modules import and we never use.
# The setting is the whole process's, so a program that imports this file is left alone.
if __name__ == "__main__" and sys.version_info >= (3, 15):
    sys.set_lazy_imports("all")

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
import operator
import os
import posixpath
import queue
import random
import re
import signal
import socket
import struct
import threading
import time
import traceback
import unicodedata
import urllib.request
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from email.utils import mktime_tz, parsedate_tz
from html.entities import html5 as named_references
from html.parser import HTMLParser
from typing import IO, TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, Union, cast
from urllib.parse import quote, unquote, unquote_plus, unquote_to_bytes, urlencode

if TYPE_CHECKING:
    import ssl
    from email.message import EmailMessage

__all__ = ["Report", "Result", "Source", "UsageError", "check", "crawl", "crawl_with_options"]
__version__ = "3.0.0"

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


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


def memoised(method: Method) -> Method:
    """Cache a method's results in its own instance, so that they do not outlive the run."""
    cached = functools.cached_property(lambda self: functools.cache(method.__get__(self)))
    return cast(Method, cached)


def common_start(items: Iterable[object], others: Iterable[object]) -> int:
    """Return how many items at their starts two sequences have in common."""
    return sum(itertools.takewhile(bool, map(operator.eq, items, others)))


def grouped(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


# == Records =======================================================================================

# Every link gets one of four verdicts: ok, broken, unverified (it may be dead or alive) or skipped
# (it was not requested). A reason says why a link is not ok.

VERDICTS = "ok", "broken", "unverified", "skipped"


class Reason(NamedTuple):
    verdict: str
    title: str  # This and the advice are for a site's editor, who is no programmer.
    advice: str
    remedy: str = ""  # Options that the statistics suggest for it. If empty, they show the advice.


Broken = functools.partial(Reason, "broken")
Unverified = functools.partial(Reason, "unverified")
Skipped = functools.partial(Reason, "skipped")
LOOK = "Open it in a browser to see whether it works."
ASK = "If it lasts, replace or remove the link, or tell whoever runs that site."

# A new reason needs a row here, and a rule that gives it. That is a Flag if the linking page alone
# tells, in `Scope.skip_reason` if the URL does, an Unreadable if fetching fails, in `judge` if one
# answer is enough, and in `anchor_reason` for a fragment. If it takes the whole crawl, it goes in
# `Judge.reconsider`, and `Visitor.is_settled` must keep such links from being printed early.
REASONS = {
    "status": Broken("Server error", f"It could not show this address. {ASK}"),
    "anchor": Broken("Missing section", "The page lacks the part after #. Link to one it has."),
    "dns": Broken("Unknown site", "Check the spelling of its name; the site may have closed."),
    "connect": Broken("No connection", f"The site could not be reached. {ASK}"),
    "tls": Broken("Not secure", f"Browsers warn against this site. {ASK}"),
    "timeout": Broken("Too slow", f"The site did not answer in time. {ASK}"),
    "protocol": Broken("Garbled answer", ASK),
    "bad-url": Broken("Invalid address", "Look for a typing error in the link."),
    "redirect-loop": Broken("Endless redirect", f"It sends visitors round in a circle. {ASK}"),
    "mixed-content": Broken("Blocked as insecure", "Change its http:// to https://."),
    "whitespace": Broken("Stray spaces", "Delete those around the address."),
    "soft-404": Unverified("Perhaps gone", "The site answers so for any unknown address."),
    "rate-limit": Unverified("Asked to slow down", LOOK, "--delay"),
    "refused": Unverified("Programs refused", LOOK, "--accept"),
    "login": Unverified("Needs signing in", "Sign in, and try it.", "--login, --cookies"),
    "issuer": Unverified("Incomplete certificate", f"Most browsers cope. {LOOK}", "--ca-file"),
    "script": Unverified("Needs a script", "Its JavaScript is not run, so try it in a browser."),
    "variant": Unverified("Endless views", "They showed nothing new any more.", "--max-variants"),
    "too-large": Unverified("Too large", "Its own links were not checked.", "--max-page-size"),
    "encoding": Unverified("Unreadable", "The server packs it in a way that was not asked for."),
    "trap": Unverified("Repeating address", "Look for a link that lacks its first /.", "--exclude"),
    "host-down": Unverified("Site down", "Run the check again later.", "--timeout, --resume"),
    "offline": Unverified("No internet", "Run the check again online.", "--external ignore"),
    "unbuilt": Unverified("Needs the build", "Only the built site can tell, so check that too."),
    "host-rule": Unverified("Needs the host", "Only the published site can tell."),
    "git-ignored": Unverified("Not in git", "Other checkouts lack the file, so add it to git."),
    "example": Unverified("Example address", "It may stand for the reader's own computer or site."),
    "ignored": Skipped("Left out", "Links of this kind were not to be checked.", "--external"),
    "excluded": Skipped("Excluded", "It was left out by name.", "--exclude, --include, --ignore"),
    "excused": Skipped("Excused", "Its page says not to check it."),
    "unchanged": Skipped("Unchanged", "Only new lines were checked.", "--since"),
    "scheme": Skipped("No web address", "Not http or https."),
    "robots": Skipped("Closed to programs", "The site keeps them out.", "--robots, --external"),
    "action": Skipped("Held back", "With a login, opening it might change something.", "--safe"),
    "nofollow": Skipped("Not followed", "It has a query, and its page is marked so."),
    "template": Skipped("Template", "A generator fills it in."),
    "baseline": Skipped("Known problem", "It is already on the list.", "--baseline"),
}

# How much of a body is wanted. Each level includes those before it.
READ_NOTHING, READ_PAGE, READ_SITEMAP, READ_TEXT = range(4)

# A link as an extractor finds it: offset, tag, value, the tag as written, and the markup within.
Found = tuple[int, str, str, str, str]


class Mark(enum.Enum):
    """What a link's tag may say about it."""

    IGNORE = "it is not to be checked"
    CONTROL = "it is only there for a script to act on"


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
        self.marks: dict[str, Mark] = {}  # By the tag as written.
        self.may_have_ignore_comment = True  # False spares a search of the whole text.
        self.base: str | None = None
        self.title: str | None = None
        self.refresh: str | None = None
        # By a link's offset, the bounds of its address where Markdown's syntax stands around it.
        self.addresses: dict[int, tuple[int, int]] = {}
        # Where the next stretch of text begins.
        self.line = 1
        self.column = 1

    def add(self, found: Iterable[Found], text: str, end: int = 0) -> None:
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

    def marked(self, mark: Mark) -> set[int]:
        tags = {written for written, its_mark in self.marks.items() if its_mark is mark}
        return {n for n, written in enumerate(self.written) if written in tags} if tags else set()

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
    SOURCE = "source"  # A site generator turns it into the real page.
    DYNAMIC = "dynamic"  # The generator adds content that we cannot see, such as an include.
    SCRIPT = "script"
    BLANK = "blank"  # It has no text.
    DRAWN = "drawn"  # It is an empty shell, whose content a script draws.
    ERROR = "error"  # It says that it is an error page.
    UPGRADES = "upgrades"  # It tells browsers to load its http addresses by https.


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

    A site has millions of occurrences of links, so they are packed, and unpacked only for a report.
    """

    kind: str  # A key of EXTRACTORS, or text, urlset or sitemapindex.
    packed_links: str
    packed_places: bytes  # Every line, then every column.
    packed_markup: bytes  # Every tag, then every tag as written, then every text; or none.
    anchors: frozenset[str] = frozenset()
    flagged: Sequence[Flagged] = ()
    sheets: Sequence[str] = ()  # Links that load a stylesheet.
    controls: Sequence[str] = ()  # Links that are only there for a script to act on.
    padded: Sequence[int] = ()  # Occurrences with white space around their value.
    rooted: Sequence[str] = ()  # In a file, the links that were written from the root.
    refresh: str | None = None  # Where it sends its readers on to.
    title: str = ""
    traits: Sequence[str] = ()
    # The next three are there only if the page was surveyed, that is, if its text was read too.
    assets: Sequence[str] = ()  # Links that load a script, a style or an image.
    fingerprints: Sequence[str] = ()  # Pages that say the same have one in common.
    words: str | None = None  # A hash of each of its words, if the job wanted them.
    text: str = ""  # The whole body, at READ_TEXT,
    charset: str = ""  # and the codec that it was decoded with.

    @property
    def links(self) -> list[str]:
        """The absolute link of each occurrence. That of a flagged one is empty."""
        return self.packed_links.split("\n") if self.packed_links else []

    def resembles(self, other: Page | None) -> bool:
        return bool(other and set(self.fingerprints).intersection(other.fingerprints))


class Job(NamedTuple):
    """One request. A link that redirects takes a job for each hop."""

    url: str
    read: int = READ_NOTHING
    purpose: str = ""  # Empty for a link. Jobs with different purposes never share an answer.
    survey: bool = False  # Read the page's text too, even if it is served ready-made.
    wants_words: bool = False
    peek: bool = False  # Fetch no more than it takes to see that the URL exists.
    save: bool = False
    is_start: bool = False  # It is for a start URL, whose answer may renew the user's cookies.
    cookie: str = ""
    has_new_cookie: bool = False  # An earlier hop of the same link has set one.
    condition: tuple[str, str] | None = None  # The header that asks "only if changed".
    form: tuple[str, bytes] | None = None  # The type and the body of a POST.

    @property
    def key(self) -> str:
        """Jobs with the same key ask the same question."""
        key = f"{self.purpose} {self.url}" if self.purpose else self.url
        return f"{key} {self.cookie}" if self.has_new_cookie else key

    @property
    def is_test(self) -> bool:
        """Whether it only tests the site, so that its answer is neither counted nor stored."""
        return self.purpose not in ("", "robots")


class Timing(NamedTuple):
    latency: float = 0.0  # Seconds from a request to the head of its answer.
    is_reused: bool = False  # Its connection had served before.


class Response(NamedTuple):
    """The facts about one hop. Judging them comes later."""

    status: int | None = None
    location: str | None = None
    page: Page | None = None
    covers: int = READ_TEXT  # The highest level of reading for which this answer is enough.
    error: str | None = None  # A key of REASONS.
    detail: str = ""
    transient: bool = False  # The error may pass, as a time-out or a reset may.
    retry_after: float = 0.0
    timing: Timing = Timing()
    cookies: Sequence[str] = ()
    condition: tuple[str, str] | None = None
    saved: int | None = None  # The size of the mirrored file.
    ready_made: bool = False  # It is a file or comes from a cache, so it costs the server little.
    cached: bool = False  # An earlier run was told this, and this run has not asked.
    abandoned: bool = False  # Its host was given up before this had its chance.

    @property
    def is_page(self) -> bool:
        """Whether the body has links, be it read or not."""
        return bool(self.page) or self.covers == READ_NOTHING

    @property
    def retryable(self) -> bool:
        if self.error:
            return self.transient
        return self.status == 429 or 500 <= (self.status or 0) < 600

    def answers(self, job: Job) -> bool:
        """Say whether this tells all that the job wants to know."""
        page = self.page
        if page and page.kind == "html":
            lacks_survey = job.survey and not page.fingerprints
            if lacks_survey or (job.wants_words and page.words is None):
                return False
        is_unsaved = job.save and self.status == 200 and self.saved is None
        return self.covers >= job.read and not is_unsaved


class Flag(enum.Enum):
    """Why an occurrence of a link needs no request, as the reason and the status that it gets."""

    MALFORMED = "bad-url", None
    UNROOTED = "ignored", None  # It is from the root, and the root is unknown.
    GITHUB = "ignored", None, "a page of GitHub's, or another branch"
    OUTSIDE = "status", 404, "outside the repository or the site"
    FOLDER = None, 200  # GitHub lists a folder, even if it has no index page.
    TEMPLATE = "template", None
    UNBUILT = "unbuilt", None
    LOST = "status", 404, "no file has this address, though its neighbours are found"
    MIXED = "mixed-content", None, "browsers block it on an https page"
    EXCUSED = "excused", None
    UNCHANGED = "unchanged", None

    def __init__(self, reason: str | None, status: int | None, detail: str = "") -> None:
        self.response = Response(status, error=reason, detail=detail)

    @property
    def is_resolved(self) -> bool:
        """Whether the link is absolute. Any other is kept and shown as it was written."""
        return self in (Flag.OUTSIDE, Flag.FOLDER, Flag.MIXED, Flag.UNCHANGED)


class Flagged(NamedTuple):
    occurrence: int  # Its number on its page, from 0.
    flag: Flag
    link: str


class Redirect(NamedTuple):
    status: int
    url: str


class Unreadable(Exception):
    """A request or its body failed, for one of the reasons that a Result can give."""

    def __init__(self, reason: str, detail: str = "", transient: bool = False) -> None:
        self.response = Response(error=reason, detail=detail, transient=transient)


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


# These convert an option's text. Their errors never repeat it, as it may be or hold a secret.


def whole(least: int, most: int = 10**9) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise ValueError(f"expected a whole number from {least} to {most:,}")
        return int(text)

    return convert


def one_of(*words: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(f"expected one of {', '.join(words)}")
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
        raise ValueError(f"expected {example}")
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
        raise ValueError("the range runs backwards")
    return ends


def pause(text: str) -> tuple[float, float]:
    return span(text, duration)


def statuses_or_reason(text: str) -> Collection[int | str]:
    if text[:1].isdecimal():
        low, high = span(text, whole(100, 999))
        return range(low, high + 1)
    problems = (name for name, reason in REASONS.items() if reason.verdict != "skipped")
    return (one_of(*problems)(text),)


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too large or nested too deep")
        raise ValueError(f"no regular expression: {cause}") from None


def one_line(text: str) -> str:
    if re.search(r"[\0-\x08\n-\x1f\x7f\x85\u2028\u2029]", text):
        raise ValueError("line breaks and control characters are not allowed")
    return text


def header_field(text: str) -> tuple[str, str]:
    name, colon, value = one_line(text).partition(":")
    if not colon or not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name.strip(), re.ASCII):
        raise ValueError("expected 'Name: value'")
    return name.strip().title(), value.strip()


def mailbox(text: str) -> str:
    address = r"[-\w+=%'#$&*/^~]+(\.[-\w+=%'#$&*/^~]+)*(@[-\w]+(\.[-\w]+)*)?"
    if not re.fullmatch(rf"""([-\w .'+]*|"[^"\\]*" ?)<{address}>|{address}""", text):
        raise ValueError("no e-mail address")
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


# Each of these declares an option in one group of --help.
crawling: Any = functools.partial(Option, "what is crawled")
requests: Any = functools.partial(Option, "requests")
access: Any = functools.partial(Option, "access")
local: Any = functools.partial(Option, "files and directories")
reports: Any = functools.partial(Option, "reports")
mailing: Any = functools.partial(Option, "e-mail")
memory: Any = functools.partial(Option, "between runs")

POLICY = one_of("check", "ignore", "follow")
ANCHORS = one_of("none", "internal", "all")
REPORT_TYPE = one_of("errors", "summary", "all")
WHEN = one_of("always", "error", "change")
FAIL_LEVELS = "never", "network", "broken", "unverified", "redirect"
# A new format needs its name here, a function of a Report such as `as_csv`, a row in FORMATS, and
# a pattern for how it begins in OUR_OUTPUT. `format_of` says which file extension picks it.
FORMAT_NAMES = "lines", "plain", "json", "csv", "junit", "github", "markdown", "html", "patch"
FORMAT_ALIASES = {"txt": "plain", "xml": "junit", "md": "markdown", "htm": "html", "diff": "patch"}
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
    anchors: str = crawling("WHERE", "verify fragments: none, internal, all", ANCHORS, "internal")
    strict: bool = crawling("-C", "white space around a link makes it broken", switch)
    sitemap: bool = crawling("", "also start from the sitemaps, and list orphan pages", switch)
    robots: bool = crawling("", "obey robots.txt on internal hosts", switch)
    max_urls: int = crawling("N", "stop after requesting N URLs", whole(1), "1000000")
    max_variants: int = crawling(
        "N", "leave a family of URLs after N requests without news", whole(1), "100"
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
    retries: int = requests("N", "after time-outs, resets, 429 and 5xx", whole(0, 100), "2")
    delay: tuple[float, float] = requests(
        "TIME", "between requests to one host; MIN-MAX is random", pause, "0"
    )
    method: str = requests("METHOD", "get, or head if it will do", one_of("get", "head"), "get")
    no_redirects: bool = requests("", "report a redirect itself, as ok", switch)
    max_redirects: int = requests("N", "longest chain of redirects", whole(0, 100), "20")
    accept: tuple[Collection[int | str], ...] = requests(
        "A,B", "statuses and reasons that are ok, such as 403,500-599,timeout", statuses_or_reason
    )
    user_agent: str = requests("TEXT", "the User-Agent", one_line, f"linkcheck/{__version__}")

    username: str | None = access("-u NAME", "for --login, or else for Basic authentication")
    password: str | None = access("-p TEXT", "its password; also LINKCHECK_PASSWORD")
    header: tuple[tuple[str, str], ...] = access("-D TEXT...", "send 'Name: value'", header_field)
    cookies: str | None = access("FILE", "send the cookies of a Netscape cookies.txt")
    login: str | None = access("URL", "sign in through this page's form, with -u and -p")
    no_login_check: bool = access("", "the cookies are no login, so do not check it", switch)
    safe: tuple[re.Pattern[str], ...] = access(
        "REGEX...", "request matching links that would be held back", regex
    )
    ca_file: str | None = access("FILE", "trust these certificates beside the system's")
    client_cert: str | None = access("FILE", "PEM file with a client certificate and its key")
    insecure: bool = access("", "do not verify certificates", switch)

    root: str | None = local("DIR", "the directory that / means")
    site_url: str | None = local("URL", "where it is published; links to that are checked here")
    since: str | None = local("REF", "ask other sites only about lines added since this commit")
    pretty_urls: bool = local("", "about may mean about.html", switch)

    format: str | None = reports(
        "-f FORMAT", f"{', '.join(FORMAT_NAMES)} (default: lines)", one_of(*FORMAT_NAMES)
    )
    report_type: str = reports("-E TYPE", "errors, summary or all", REPORT_TYPE, "errors")
    print_all: bool = reports("", "list every link: --report-type all", switch)
    fail_on: str = reports("LEVEL", ", ".join(FAIL_LEVELS), one_of(*FAIL_LEVELS), "broken")
    output: str | None = reports("-o FILE", "write the report; the extension picks the format")
    console: bool = reports("-c", "print a written or mailed report too", switch)
    when: str = reports("-W WHEN", "report always, on error or on change", WHEN, "always")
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

    def accepts(self, status_or_reason: int | str) -> bool:
        return any(status_or_reason in accepted for accepted in self.accept)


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
            first_word = re.split(r"\s", str(key))[0]  # The rest may be a secret.
            raise UsageError(f"{where}unknown option {first_word!r}")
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

    class Parser(configparser.ConfigParser):
        # The library's own pattern takes quadratic time over a long run of spaces.
        OPTCRE = re.compile(r"(?P<option>[^=:]*)(?P<vi>[=:])(?P<value>.*)")

    parser = Parser(interpolation=None, default_section="")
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
    """Drop the quotes around each item and a comment after it. Free text may hold a `#`."""
    is_free_text = re.search("password|header|subject|agent", key)
    lines = []
    for line in value.split("\n"):
        if quoted := re.fullmatch(r"""(["'])(.*?)\1(?:[ \t]+[#;].*)?""", line):
            lines.append(quoted[2] if is_free_text else re.sub("[\"'], *[\"']", ",", quoted[2]))
        elif is_free_text:
            lines.append(line)
        else:
            lines.append(re.split(r"[ \t][#;]|^[#;](?!\S)", line)[0].rstrip())
    return "\n".join(lines)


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
    if options.login and not options.password:
        raise UsageError("--login needs a password, in LINKCHECK_PASSWORD or after --password")
    if options.when == "change" and not (options.state or options.mirror):
        raise UsageError("--when change needs --state")
    return options


def format_of(options: Options) -> str:
    ending = os.path.splitext(options.output or "")[1][1:].lower()
    named = ending if ending in ("json", "csv", "html", "patch") else FORMAT_ALIASES.get(ending)
    return options.format or named or ("plain" if options.address else "lines")


# == URLs ==========================================================================================

# A link is an absolute address in one ASCII string without white space: a web URL, the path of a
# file, or a URL of another scheme. A path starts with a slash and a URL never does, so no page on
# the web can link to a file.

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
NOT_IN_HOST = re.compile(r"[\0- #%/:<>?@\[\\\]^|\x7f]")

ASSET_ENDINGS = word_set("avif css eot gif ico jpeg jpg js mjs otf png svg ttf webp woff woff2")
# An address with one of these endings names a file. Any other may name a page, as `v1.x` does.
FILE_ENDINGS = ASSET_ENDINGS | word_set("""
    7z adoc bmp bz2 c cfg conf cpp csv doc docx drawio epub go gz h ini ipynb jar java json lock log
    markdown md mdx mov mp3 mp4 odt ogg parquet pdf ppt pptx py qmd rb rmd rs rst sh sql tar tgz tif
    tiff toml ts tsv txt wav webm xls xlsx xml xz yaml yml zip
""")


def is_web(link: str) -> bool:
    return link.startswith(WEB)


def is_file(link: str) -> bool:
    return link.startswith("/")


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
    """Return the link that an address means on the page `base`, or nothing if it is malformed.

    The address has been trimmed, and has no fragment.
    """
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
        return opaque(f"{scheme}:{rest}") if scheme else ""
    try:
        if len(address) > LONGEST_URL:
            raise ValueError("too long")
        if relative and rest[:2].replace("\\", "/") != "//":
            origin, rest = origin_of(base), from_root(rest, path_of(base))
        else:
            _, authority, rest = AUTHORITY.split(rest, maxsplit=1)
            origin = f"{scheme}://{parse_site(authority.rpartition('@')[2], scheme)}"
    except ValueError:
        return ""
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
    if not re.search(r"(?:^|\.)(?:\d+|0x[0-9a-f]*)\.?$", host):
        return host
    try:  # This reads the octal, hexadecimal and shortened forms of an address too.
        return socket.inet_ntoa(socket.inet_aton(re.sub(r"0x\b", "0", host.removesuffix("."))))
    except OSError:
        raise ValueError("bad address") from None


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


def segments_of(url: str) -> list[str]:
    path = path_of(url).partition("?")[0]
    return [unquote(segment.partition(";")[0]) for segment in path.split("/") if segment]


def parameters_of(url: str) -> list[tuple[str, str]]:
    pairs = (pair.partition("=") for pair in re.split("[&;]", url.partition("?")[2]) if pair)
    return [(unquote_plus(key), unquote_plus(value)) for key, _, value in pairs]


def parent_of(link: str) -> str:
    """Return the folder that holds a file or a folder."""
    return link[: link.rfind("/", 0, -1) + 1]


def name_of(link: str) -> str:
    return link[len(parent_of(link)) :]


def page_name(url: str) -> str:
    """Return a path without the parts in which the addresses of one page differ."""
    return compiled(r"(?:/index)?\.(?:html?|php)$|/$").sub("", path_of(url).partition("?")[0])


def is_loopback(host: str) -> bool:
    return bool(re.fullmatch(r"(.+\.)?localhost|127(\.\d+){3}|\[::1\]", host))


def is_home_page(url: str) -> bool:
    """Say whether a URL's path is that of a site's front page, in any language."""
    return bool(re.fullmatch(r"(?i)(?:/[a-z]{2}(?:[-_][a-z]{2})?)?(?:/home)?", page_name(url)))


def ending_of(link: str) -> str:
    """Return a file name's extension in lower case, without its dot."""
    _, dot, ending = link.partition("?")[0].rpartition("/")[2].rpartition(".")
    return ending.lower() if dot else ""


def is_asset(link: str) -> bool:
    return ending_of(link) in ASSET_ENDINGS


def is_opaque_file(link: str) -> bool:
    """Say whether a link's name is that of a file which no server shows as a page or a sheet."""
    ending = ending_of(link)
    return ending in FILE_ENDINGS and ending not in ("css", "md", "markdown", "xml")


def is_one_slip(word: str, right: str) -> bool:
    """Say whether one letter of a word is missing, extra, wrong or swapped with the next."""
    same = common_start(word, right)
    rest, right_rest = word[same:], right[same:]
    is_swap = rest[:2] == right_rest[1::-1] and rest[2:] == right_rest[2:]
    return is_swap or rest[1:] in (right_rest, right_rest[1:]) or rest == right_rest[1:]


def under(url: str, prefix: str) -> str | None:
    """Return what follows a prefix that ends with a slash, be the URL http or https."""
    address, mark, query = url.partition("://")[2].partition("?")
    prefix = prefix.partition("://")[2]
    if is_web(url) and (address + "/").startswith(prefix):
        return address[len(prefix) :] + mark + query
    return None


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
        raise UsageError(f"{option}: expected a host or host:port") from None


def parse_url(text: str, option: str) -> str:
    url = resolve(trim(text).partition("#")[0])
    if not is_web(url):
        raise UsageError(f"{option}: expected an http or https URL")
    return url


# == Actions =======================================================================================

# Applications delete, publish and sign out on a plain GET, and no list of harmful addresses can be
# complete. So a request that carries credentials is made only if it is known to be reading. Any
# other is called an action, and is held back.

# The keys of a query that select something to read.
READING_KEYS = word_set("""
    id p page_id title
    page paged offset limit per_page start
    sort order orderby dir
    q s query search
    lang language locale hl
    v ver version
""")
# A path with one of these words may change something. "admin" and "settings" are no verbs, but
# name areas where even opening a form often does.
VERBS = word_set("""
    accept activate add approve assign ban block bookmark cancel clear clone close confirm copy
    create customize deactivate decline del delete destroy disable dismiss drop duplicate edit
    enable erase execute flush follow impersonate join kill leave like lock mark merge modify move
    new pin publish purge rebuild regenerate reject remove rename reopen resend reset restart
    restore retry revert revoke rollback run send star stop subscribe suspend switch sync toggle
    trash truncate unban unblock undo unfollow uninstall unlock unpublish unsubscribe unwatch update
    upgrade vote watch wipe admin settings
""")
SIGN_OUT = (
    r"(?:\b(?:log|sign) |log|sign)(?:out|off)|\bend ?session"
    r"|abmelden|ausloggen|d[eé]connexion|se d[eé]connecter|cerrar sesi[oó]n|uitloggen"
)
SIGN_IN = r"(?:wp |service ?|(?:special )?user ?)?(?:log|sign) ?(?:in|on)|sso"
SCRIPT_ENDING = r"(?i)\.(?:php\d?|[sx]?html?|as[ph]x?|jspa?|cgi|pl|py|do|action)$"
# A number, or a long string with a digit in it, such as a hash or a token.
ID = r"\d+|(?=\D*\d)[-\w%+=.]{8,}"
RECORD_ID = r"(?i)\d+|(?=\D*\d)(?=.*[a-f])[-\da-f]{8,}"  # In a path, where python3.11 is no id.
DATED_PATH = r"/(?:19|20)\d\d/[01]\d/"  # Its numbers are no ids either.


def words_in(name: str) -> list[str]:
    """Split `deleteUser.php` into `delete` and `user`."""
    stem = compiled(SCRIPT_ENDING).sub("", name)
    return [word.lower() for word in compiled(r"[A-Z]+(?![a-z])|[^\W_][^\W_A-Z]*").findall(stem)]


def names_in(url: str) -> list[str]:
    """Return the segments of a URL's path, and of its query's values, where routes are kept too."""
    values = (value or key for key, value in parameters_of(url))
    return [*segments_of(url), *(name for value in values for name in value.split("/") if name)]


def says_sign_out(name: str) -> bool:
    """Say whether a label or a name in an address means signing out. A long one is a title."""
    words = words_in(name)
    return len(words) <= 3 and bool(compiled(rf"(?:{SIGN_OUT})\b").search(" ".join(words)))


def says_sign_in(name: str) -> bool:
    return bool(compiled(SIGN_IN).fullmatch(" ".join(words_in(name))))


def signs_in(url: str) -> bool:
    names = [*segments_of(url)[-1:], *(value for _, value in parameters_of(url))]
    return not is_asset(url) and any(map(says_sign_in, names))


def is_command(name: str, next_name: str, has_id: bool) -> bool:
    """Say whether one segment of a path is a command: a few words, led or ended by a verb.

    A page's title can have that form too, as `apple-watch` has. But an id in the segment before or
    after it (`has_id`) names something to act on, so there the name is never taken for a title.
    """
    words = words_in(name)
    if not words or (len(words) > 3 and not has_id):
        return False
    is_marked = name.startswith(("+", "@@"))  # Wikis mark commands so, to tell them from pages.
    is_title = not (next_name or has_id) and "-" in name and "." not in name
    if next_name.isdecimal() and any(name[:n] in VERBS for n in range(5, len(name) - 3)):
        return True  # Its words run together, as in /deleteuser/4.
    script = "" if ending_of(name) in FILE_ENDINGS else name.rpartition(".")[0]  # Less its ending.
    ends = {words[-1], *words_in(script)[-1:]}
    return is_marked or words[0] in VERBS or bool(ends & ({"admin"} if is_title else VERBS))


def path_acts(url: str, start_urls: Iterable[str] = ()) -> bool:
    """Say whether a URL signs out, or has a command below the path of any start URL."""
    names = names_in(url)
    is_id = compiled(RECORD_ID).fullmatch
    follows_id = any(map(str.isdecimal if is_asset(url) else is_id, names[-2:-1]))
    if is_asset(url) and not follows_id:
        names = segments_of(url)[:-1]  # An icon is often named for what its button does.
    if any(map(says_sign_out, names)):
        return True
    if "?" not in url and ending_of(url) in ("html", "htm", "md", "pdf") and not follows_id:
        names.pop()  # A manual's page is often named for the command that it only describes.
    starts = (segments_of(start) for start in start_urls if site_of(start) == site_of(url))
    vouched = max((common_start(names, start) for start in starts), default=0)
    is_dated = compiled(DATED_PATH).search(url)
    padded = ["", *names, ""][vouched:]
    return any(
        is_command(name, after, bool(is_id(before) or is_id(after)) and not is_dated)
        for before, name, after in zip(padded, padded[1:], padded[2:])
    )


def query_reads(url: str) -> bool:
    """Say whether a URL has no query, or one that only selects what to read."""
    keys = [key.lower() for key, _ in parameters_of(url)]
    is_bare_version = is_asset(url) and compiled(ID).fullmatch(url.partition("?")[2])
    return READING_KEYS.issuperset(keys) or bool(is_bare_version)


def shape_of(url: str) -> tuple[str, frozenset[tuple[str, str]]]:
    """Return what URLs of one kind share: the path, the keys, and values that are words."""
    pairs = ((key, "" if compiled(ID).fullmatch(v) else v) for key, v in parameters_of(url))
    return url.partition("?")[0], frozenset(pairs)


def safe_pattern(url: str) -> str:
    """Return a pattern for --safe that matches a URL, and those that differ in what they select."""

    def literal(text: str) -> str:
        return re.sub(r"[.^$*+?{}\[\]\\|()]", r"\\\g<0>", text)

    def parameter(pair: str) -> str:
        key, equals, value = pair.partition("=")
        selects = key.lower() in READING_KEYS and not path_acts(f"/?{pair}")
        if value.isdecimal():
            return rf"{literal(key)}=\d+"
        is_free = equals and (selects or compiled(ID).fullmatch(unquote(value)))
        return f"{literal(key)}=[^&]*" if is_free else literal(pair)

    path, mark, query = path_of(url).partition("?")
    path = re.sub(r"(?<=/)\d+(?![^/])", r"\\d+", literal(path))
    # The host may be anything, but no more of a path may come before this one.
    return f"//[^/]+{path}{literal(mark)}{'&'.join(map(parameter, query.split('&')))}$"


def locks_page(url: str) -> bool:
    """Opening a wiki's editor locks the page, even for a visitor without a login."""
    return "do=edit" in url and ("do", "edit") in parameters_of(url)


# == Targets =======================================================================================

FILE_KINDS = {
    **dict.fromkeys((".html", ".htm", ".shtml"), "html"),
    **dict.fromkeys((".md", ".markdown", ".qmd", ".rmd"), "markdown"),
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


def without_secret_parts(typed: str) -> str:
    """Return a target as an error message may show it: with no query and no password."""
    scheme = "".join(re.findall(r"^\w+://", typed))
    return scheme + re.sub(r"(?s)^[^/:]*:.*@|\?.*", "", typed.removeprefix(scheme))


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
            raise UsageError(f"{without_secret_parts(path)}: no such file or directory")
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
            raise UsageError(f"{without_secret_parts(typed)!r} is no valid http or https URL")
        if match := re.match(r"\w+:/*([^/\\?]+)@", address):
            name, _, password = match[1].partition(":")
            self.logins[origin_of(url)] = unquote(name), unquote(password)
        self.secrets.update(secret_parameters(url))
        self.links.append(f"{url}#{escape(fragment, UNSAFE_IN_FRAGMENT)}" if fragment else url)


def secret_parameters(url: str) -> list[tuple[str, str]]:
    endings = "token|key|secret|pass|password|pwd|auth|sig|signature|nonce|session|sid|jwt|bypass"
    return re.findall(rf"(?i)[?&;]([\w.%-]*(?:{endings}|credential|code))=([^&;]+)", url)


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
    is_file_name = ending_of(first) in FILE_ENDINGS and first == typed and first[:4] != "www."
    like_a_path = first.startswith(".") or "\\" in first or os.path.isdir(first) or file_kind(first)
    if is_file_name or like_a_path or not (has_port or "." in host):
        shown = without_secret_parts(typed)
        advice = f"; if it is a site, write https://{shown}" if shown[:1].isalnum() else ""
        raise UsageError(f"{shown}: no such file or directory{advice}")
    return ("https://" if "." in host else "http://") + typed


def listed_targets(text: str) -> list[str]:
    lines = (re.sub(r"^#.*|\s#(\s.*)?$", "", line.strip()).strip() for line in text.splitlines())
    return list(filter(None, lines))


# == HTML and CSS ==================================================================================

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


def css_links(css: str, sheets: list[str], offset: int = 0) -> Iterator[Found]:
    """Yield each link, and add to `sheets` those that are imported. The CSS starts at `offset`."""
    depth = 0  # Of parentheses within image-set(), where a plain string is a URL too.
    for match in re.finditer(CSS_TOKEN, css):
        kind = match.lastgroup
        if kind == "url" or (kind == "string" and (match["import"] or depth == 1)):
            value = css_value(match[kind])
            if value and not value.startswith("#"):
                yield offset + match.start(), "style", value, match[0], ""
                if match["import"]:
                    sheets.append(value)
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
    links = Links()
    links.add(css_links(css, links.sheets), css)
    return links


# A page is read in two tiers. One pattern steps over the markup that can hold no link, and takes
# the plain `<a href>` and the plain id, which between them are nearly all that matters. Wherever it
# stops, the Scanner finds the end of the tag as the HTML standard does, and html.parser reads its
# attributes. html.parser is given whole tags only, because it is slow, takes quadratic time over
# unfinished markup, and differs between versions in where comments and raw text end.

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
# A <link> with one of these only names something, or a server that takes no GET.
NO_LINK_RELATION = r"preconnect|dns-prefetch|pingback|profile|schema\..*"
UPGRADE_POLICY = "upgrade-insecure-requests"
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
ATTRIBUTES_BUT = rf"""(?:[ \t\n]+{POSSESSIVE}(?:
      class="[^"]*"
    | (?!id\b|style|href\b|name|xlink|background|%s)[a-z][-a-z0-9]*{POSSESSIVE}
      (?:="[^"]*"|='[^']*'|=[^{SPACE}"'>][^{SPACE}>]*|)
    | style="[^"(&@]*(?:(?<![lLtT])\([^"(&@]*){{0,4}}"  # Neither url( nor image-set( nor @import.
    )){{0,32}}{POSSESSIVE}"""
DULL_ATTRIBUTES = ATTRIBUTES_BUT % "data-(?:turbo-)?method"
# A link with an attribute that `mark_in` reads is left to the second tier.
UNMARKED = ATTRIBUTES_BUT % "role|onclick|data-(?:(?:turbo-)?method|remote|linkcheck)"
DULL_END = rf"{DULL_ATTRIBUTES}[ \t\n]*/?>"
CAPTURED_VALUE = rf"""=["']?(
      (?<=")[^"]*(?=") | (?<=')[^']*(?=') | (?<==)[^{SPACE}"'>][^{SPACE}>]*(?![^{SPACE}>])
    )["']?"""
NEXT_PLAIN_LINK = rf"""(?x) [^<]* (?: <(?:
            /(?!svg)[a-z][a-z0-9]*{POSSESSIVE}>
          | (?:span|div|code|li|p|td)(?:\ class="[^"]*"|)>  # The commonest, tried first for speed.
          | {DULL_NAME}{DULL_END}
          | !--(?![ ]*(?i:linkcheck))[^>]*{POSSESSIVE}>(?<=-->)
        ) [^<]*{POSSESSIVE} ){{0,500}}{POSSESSIVE}
    (?:   (<a{UNMARKED}[ \t\n]+href{CAPTURED_VALUE}{UNMARKED}[ \t\n]*/?>) (?=(%s))
        | <(?:(?:a|{DULL_NAME}){DULL_ATTRIBUTES}[ \t\n]+id|a\ name){CAPTURED_VALUE}
          (?:\ (?:id|name)="\4"|) {DULL_END}  # Many generators give the same name twice.
        | )"""


def unescape_attribute(value: str) -> str:
    """Decode character references by the rule for attributes, which leaves `&copy=1` alone."""
    if "&" not in value:
        return value
    references = r"&(?:#[xX]0*([0-9a-fA-F]+);?|#0*([0-9]+);?|([a-zA-Z0-9]+[;=]?))"
    return compiled(references).sub(character_of, value)


def character_of(reference: re.Match[str]) -> str:
    hexadecimal, decimal, name = reference.groups()
    if name:
        return named_references.get(name, reference[0])
    # Nine digits already exceed any code point, so the rest of a huge number need not be converted.
    number = int((hexadecimal or decimal)[:9], 16 if hexadecimal else 10)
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
        if relations:
            has_links = not all(map(compiled(NO_LINK_RELATION).fullmatch, relations))
        else:
            has_links = "itemprop" not in attributes
    else:
        # A script submits a link with such a method as a form. A GET might trigger that action too.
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
            # An empty or #fragment value counts as a link only in <a> and <area>.
            if tag in ("a", "area") or value.strip(SPACE)[:1] not in ("", "#"):
                yield tag, value
    if "(" in attributes.get("style", ""):
        yield from (("style", link[2]) for link in css_links(attributes["style"], sheets=[]))


def element_traits(tag: str, attributes: dict[str, str]) -> Iterator[str]:
    is_robots = tag == "meta" and attributes.get("name", "").lower() == "robots"
    is_password = tag == "input" and attributes.get("type", "").lower() == "password"
    if tag == "script":
        yield Trait.SCRIPT
    if is_robots and says_nofollow(attributes.get("content", "")):
        yield Trait.NOFOLLOW
    if is_password and not changes_password(attributes):
        yield Trait.SIGN_IN
    if tag == "meta" and UPGRADE_POLICY in attributes.get("content", "").lower():
        yield Trait.UPGRADES


def mark_in(attributes: dict[str, str]) -> Mark | None:
    if attributes.get("data-linkcheck", "").lower() == "ignore":
        return Mark.IGNORE
    has_other_role = not attributes.get("role", "link").lower().startswith(("link", "doc-"))
    has_handler = "onclick" in attributes or "data-remote" in attributes
    return Mark.CONTROL if has_other_role or has_handler else None


def changes_password(attributes: dict[str, str]) -> bool:
    is_telling = compiled(r"(?:old|new|confirm|repeat)(?:pass|pw|$)").match
    is_named_so = any(map(is_telling, words_in(attributes.get("name", ""))))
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


class LinkParser:
    """A streaming extractor of links and anchors."""

    least_backlog = 1 << 18  # Scanning has a cost per call, so small chunks wait for more.

    def __init__(self, xml: bool = False, texts: bool = True, nested: bool = False) -> None:
        self.scanner = Scanner(xml)
        self.next_plain_link = compiled(NEXT_PLAIN_LINK % (LINK_TEXT if texts else ""))
        self.nested = nested  # It reads a frame's srcdoc.
        self.links = Links()
        self.found: list[Found] = []
        self.backlog = [""]  # What the last scan left over, then the chunks that came since.
        self.backlog_size = 0
        self.open_templates = 0  # Their content is inert.

    def feed(self, data: str) -> None:
        self.backlog.append(data)
        self.backlog_size += len(data)
        # Waiting until the backlog doubles keeps an endless comment from being scanned endlessly.
        if self.backlog_size >= max(self.least_backlog, 2 * len(self.backlog[0])):
            self.flush(self.backlog_size - LINK_TEXT_REACH)

    def close(self) -> Links:
        self.flush(self.backlog_size)
        return self.links

    def parse_fragment(self, text: str) -> list[Found]:
        """Return the links of some HTML within another document, and note its anchors."""
        self.scan(text, len(text))
        return self.found

    def flush(self, limit: int) -> None:
        text = "".join(self.backlog)
        end = self.scan(text, limit)
        self.links.add(self.found, text, end)
        self.backlog = [text[end:]]
        self.backlog_size = len(text) - end

    def scan(self, text: str, limit: int) -> int:
        """Read at least the markup that ends by `limit`, and return where to go on from."""
        self.found = []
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
        if not markup.name and "linkcheck" in text[markup.start : markup.end].lower():
            self.links.may_have_ignore_comment = True
        if not markup.name[:1].isalpha():  # Only start tags matter.
            return
        element = element_of(text[markup.start : markup.end])
        if not self.open_templates:
            self.links.anchors += element.anchors
            self.links.traits.update(element.traits)
            if element.links or element.tag == "iframe":
                self.take_links(element, markup, text)
            if element.tag in ("base", "title", "style"):
                self.take_content(element, text[markup.end : markup.content_end], markup.end)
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
        if mark := mark_in(attributes):
            self.links.marks[written] = mark
        if tag == "link" and "stylesheet" in attributes.get("rel", "").lower():
            self.links.sheets += [value for _, value in links]
        elif tag == "meta" and is_refresh(attributes) and is_prompt(attributes.get("content", "")):
            self.links.refresh = links[0][1]

    def take_content(self, element: Element, content: str, offset: int) -> None:
        if element.tag == "base" and self.links.base is None:
            self.links.base = element.attributes.get("href")
        elif element.tag == "title" and self.links.title is None:
            self.links.title = content.partition("<")[0][:300]
        elif element.tag == "style":
            self.found += css_links(content, self.links.sheets, offset)


def html_links(chunks: Iterable[str], xml: bool = False, texts: bool = True) -> Links:
    parser = LinkParser(xml, texts)
    parser.links.may_have_ignore_comment = False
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
    tags = (markup[tag.start : tag.end] for tag in Scanner().markup_in(markup) if tag.name == "img")
    descriptions = (element_of(tag).attributes.get("alt") for tag in tags)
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
IMAGE = "\ufffc"  # Placeholder for an image in a heading, so the space beside it is kept.
# Stands for a space within {{ ... }} during parsing, as a real space would end a link's address.
SPACE_IN_PLACEHOLDER = "\ue000"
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
QUOTE = 0  # In `containers`, 0 is a block quote. A list item is stored as its content's indent.


def unescape_markdown(text: str) -> str:
    escapes = compiled(ESCAPED + r"|&#?\w{1,32};")
    return escapes.sub(lambda match: match[1] or unescape_attribute(match[0]), text)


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

    def __init__(self, text: str, is_source: bool = False, is_mdx: bool = False) -> None:
        self.is_source = is_source  # A site generator reads it, and not GitHub.
        self.is_mdx = is_mdx  # JSX may stand anywhere, and indenting makes no code.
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
            if is_plain and self.kind in ("", "text") and not (is_source or is_mdx):
                self.take_plain_line(line, marks, bool(word))
            else:
                self.take_line(line)
            self.offset += len(line) + 1
        self.close()

    def take_plain_line(self, line: str, marks: str, has_words: bool) -> None:
        """Take a line of text or a blank one quickly, by the cached effect of the same marks."""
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
        if self.is_mdx or self.open_components:
            # Indents mean nothing here, but a fence stays within the list item that opened it.
            is_listed_fence = self.kind == "fence" and QUOTE not in self.containers
            wide = " " * sum(self.containers if is_listed_fence else ()) + wide.lstrip(" ")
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
        if (self.is_source or self.is_mdx) and self.take_extension(line, rest):
            return
        if not (continues and self.kind == "text" and self.take_underline(rest)):
            self.take_leaf(line, rest)

    def take_extension(self, line: str, rest: str) -> bool:
        """Take a line that opens or closes something whose body is text, however it is indented."""
        is_indenting = compiled(INDENTING_BLOCK).match(rest) or rest.startswith(":   ")
        is_component = compiled(r" {0,3}</?[A-Z][a-z]").match(rest)
        holds_markdown = compiled(r" {0,3}<\w[^>]*\bmarkdown\b").match(rest)
        is_jsx = self.is_mdx and compiled(r"</?(?!pre|script|style)[a-z]+\d?\b").match(rest)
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
        """Keep a fence line as a block, with ~ for each backtick so that it opens no code span."""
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
        elif kind == "fence" and self.is_source:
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
        cells = cells_of(line) if may_link(line) or self.is_source else ()
        self.blocks += [Block("text", offset + cell.start(), cell[0]) for cell in cells]

    def close(self, paragraph_as: str = "text") -> bool:
        """End the open block, and say whether it held anything but definitions."""
        kind, text = self.kind, "\n".join(self.lines)
        self.kind = ""
        self.lines = []
        start = self.take_definitions(text) if kind == "text" and "]:" in text else 0
        kind = paragraph_as if kind == "text" else kind
        if start < len(text) and (kind != "text" or may_link(text) or self.is_source):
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
    trial = BlockFinder("")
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

    def add(self, value: str, start: int, end: int) -> None:
        written = self.text[start : min(end, start + 1000)]
        self.place("a", value, self.offset + start, written, "")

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
            self.add(match[1] or f"mailto:{match[2]}", *match.span())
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
        word_end = match_end(compiled(BARE_REST), self.text, end)
        address = trim_punctuation(self.text[start:word_end])
        scheme = "http://" if address.startswith("www") else ""
        self.add(scheme + address, start, start + len(address))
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
    emphasis = r"(?<!\w)(_+)(?=[^\s_])(.*?[^\s_])\1(?!\w)"
    while "_" in title and compiled(emphasis).search(title):
        title = compiled(emphasis).sub(r"\2", title)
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
            parser.open_templates = 0  # It never gets an inline </template>, so reset the count.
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
# MDX's comments and statements. Code is matched too, so that it is stepped over.
MDX_CODE = rf"""(?mx)
      ^[ ]*(`{{3,}}|~{{3,}})(?!mdx-code-block)[^`\n]*\n(?s:.*?)(?:^[ ]*\1|\Z)(?P<fence>)
    | (?:{CODE_SPAN})(?P<span>)
    | \{{/\*(?![ ]*\#)(?:(?!\*/|\{{/\*)[\s\S])*\*/\s*\}}
    | ^(?: import[ ](?:[{{*"']|[\w$]+(?:,\s*[{{*]|\s+from\s*["']))  # Prose has these words too.
         | export[ ](?:[{{*]|(?:async|class|const|default|function|let|var)\b) )
      (?s:(?!```).)*?(?=\n[ \t]*\n|\n```|\n</script|\Z)"""
MDX_IMPORT = r"""(?m)\A(?:(?!```|~~~).*\n){0,40}?import \S.* from ["']"""

# The literal text of reStructuredText and AsciiDoc, whose addresses are examples.
PROSE_CODE = (
    r"(?m)^\[(?:source|listing)[^\n]*\n(?s:(----+)\n.*?(?:^\1$|\Z))"
    r"|^( *)(?:(?P<bullet>[-*+] )|(?P<number>[\d#]\. ))?"
    r"(?:\.\. (?:code|sourcecode|literal).*|(?!\.\. )\S.*::|::) *\n(?= *\n| +:)"
    r"(?P<code>(?: *\n|\2(?:\t|(?(bullet)  )(?(number)   ) ).*\n?){0,9999})"
)

# {#id} in its many spellings, MyST's (id)=, the term of a definition list, and a tab's title.
DECLARED_ANCHORS = (
    r"""\{[^{}#\n]{0,99}(?:#|\bid=["']?)([^\s{}\\"']+)[^{}\n]{0,99}\}""",
    r"(?m)^\(([^()\s]+)\)=$",
    r"(?m)\[#([^\[\]\s]+)\] *$",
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


def markdown_links(text: str, is_source: bool = False, is_mdx: bool = False) -> Links:
    """Read Markdown or MDX, as GitHub does or else as a site generator does."""
    # Some generators read any file as MDX, and then its imports give that away.
    is_mdx = is_mdx or (is_source and bool(compiled(MDX_IMPORT).search(text)))
    if is_mdx:
        text = blanked(MDX_CODE, text)
    if is_source:
        text = blanked(TEMPLATE_CODE, text)
    has_placeholders = is_source or "]({" in text
    if has_placeholders:
        text = compiled(PLACEHOLDER).sub(lambda m: m[0].replace(" ", SPACE_IN_PLACEHOLDER), text)
    document = BlockFinder(text, is_source, is_mdx)
    links = links_in_blocks(document, text, other_links(document.blocks) if is_source else ())
    if has_placeholders:
        for column in links.values, links.written, links.texts:
            column[:] = [cell.replace(SPACE_IN_PLACEHOLDER, " ") for cell in column]
        links.marks = {tag.replace(SPACE_IN_PLACEHOLDER, " "): m for tag, m in links.marks.items()}
    if is_source or is_mdx:
        links.anchors += front_matter(text).get("title", ())
    if is_source:
        note_extensions(document.blocks, links)
    return links


def other_links(blocks: list[Block]) -> Iterator[Found]:
    """Yield the links of MyST and JSX, each at the offset of its address.

    No patch edits these addresses, because they are not escaped as URLs are.
    """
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
    fields = compiled(r"(?m)^(\w+) *[:=] *(\[[^][]*\]|.*(?:\n *- .*)*)").findall(head)
    items = compiled(r"(?m)^\[|\]$|,\s|^ *- |\n").split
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
            cell = "".join(source).replace("\r\n", " \n")  # The space keeps the offsets right.
            yield re.sub("[\0\ud800-\udfff]", "\ufffd", cell), offsets


def notebook_links(text: str) -> Links:
    """Each cell is read by itself, as it is shown, so an unclosed fence ends with its cell."""
    links = Links()
    found: list[Found] = []
    try:
        for cell, offsets in markdown_cells(text):
            inner = markdown_links(cell)
            starts = (offsets[offset] for offset in inner.offsets_in(cell))
            found += zip(starts, inner.tags, inner.values, inner.written, inner.texts)
            links.anchors += inner.anchors
            links.marks |= inner.marks
    except (ValueError, LookupError, TypeError, RecursionError):
        raise Unreadable("protocol", "not a Jupyter notebook of version 4") from None
    links.add(sorted(found), text)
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


# == Sitemaps and robots ===========================================================================

SITEMAP_KINDS = "urlset", "sitemapindex"
SITEMAP_START = rb"\s*(?:<\?[^>]*>\s*){0,9}<(?:urlset|sitemapindex)\b"
SITEMAP_SIZE = 50 * 2**20  # The most that the protocol allows.


class SitemapParser:
    """Reads a whole body, and leaves `kind` empty unless it is a sitemap."""

    def __init__(self, head: bytes, rest: Iterable[bytes]) -> None:
        from xml.parsers import expat

        self.links = Links()
        self.kind = ""
        self.open: list[str] = []
        self.pieces: list[str] = []
        self.expat = expat.ParserCreate(namespace_separator=" ")
        self.expat.StartDoctypeDeclHandler = self.refuse_doctype
        self.expat.StartElementHandler = self.start
        self.expat.EndElementHandler = self.end
        self.expat.CharacterDataHandler = self.pieces.append
        # Templates often leave blank lines before the declaration, where XML allows none.
        content = head.removeprefix(codecs.BOM_UTF8).lstrip()
        self.blank_lines = head.count(b"\n", 0, len(head) - len(content))
        try:
            for chunk in itertools.chain([content], rest):
                self.expat.Parse(chunk)
            self.expat.Parse(b"", True)
        except (expat.ExpatError, LookupError, ValueError) as error:
            if self.kind or re.search(rb"<(urlset|sitemapindex)\b", head):
                raise Unreadable("protocol", f"malformed sitemap: {error}") from None

    def refuse_doctype(self, name: str, *_: object) -> None:
        self.start(name, {})
        raise ValueError("a DOCTYPE, whose entities could expand without end")

    def start(self, name: str, _: object) -> None:
        tag = name.rpartition(" ")[2]
        if not self.open:
            if tag not in SITEMAP_KINDS:
                raise ValueError("XML of another kind")
            self.kind = tag
        self.open.append(tag)
        self.pieces.clear()
        line, column = self.expat.CurrentLineNumber, self.expat.CurrentColumnNumber
        self.place = line + self.blank_lines, column + 1

    def end(self, _: str) -> None:
        if self.open.pop() == "loc" and len(self.open) == 2:
            value = "".join(self.pieces).strip()
            self.links.add_at(*self.place, "loc", value, f"<loc>{value}</loc>")


def text_sitemap_links(text: str) -> Links | None:
    """A sitemap may also be a plain list of URLs. Return None for any other text."""
    links = Links()
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if is_web(line):
            links.add_at(number, 1, "loc", line, line)
        elif line:
            return None
    return links


ROBOTS_SIZE = 500 * 1024  # RFC 9309 asks for this much to be read, and lets the rest go.
ROBOTS_LINE = r"(?m)^[ \t]*([a-zA-Z-]+)[ \t]*:([^#\n]*)"


def robots_links(text: str) -> Links:
    links = Links()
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


# == Surveys =======================================================================================

# To survey a page is to read its text as well as its links. That tells whether it is an error page,
# an empty shell or a copy of another page, and whether we are signed in. It takes longer than the
# links do, so a page that is served ready-made is surveyed only if its job asks for that.

LEADING_TAGS = "a", "area", "frame", "iframe"
MOST_SHELL_LINKS = 3
PUNCTUATION_TO_SPACE = re.sub(rb"[^\w\x80-\xff]", b" ", bytes(range(256)))
SAYS_ERROR = (
    r"(?i)\b(?:404|410|error|oops|not.?found|no such|no longer (?:exists|available)|introuvable"
    r"|(?:\w{1,6}n.t|(?:can)?not|unable to) (?:be )?(?:find|found|exist)"
    r"|nicht gefunden|no encontrad[ao])\b"
)
EMPTY_ELEMENT = r"(?i)<(div|main|[a-z]+-[-a-z]+)\b[^<>]{0,300}>\s*</\1>"
# A start tag that a person can press or submit, and its content.
CONTROL = r"""(?isx) (<(?:a|button|form|input)\s[^<>]*>|<button>)
    ((?:(?!</?(?:a|button|form|input)\b).){0,3000})"""
ADDRESS_ATTRIBUTES = "href", "action", "formaction", "data-url", "hx-post"
# A wiki's page in a namespace other than that of its commands, or a page of a manual.
ARTICLE = (
    r"(?i)[/=](?!e?sp[eé][cz])\w+:[\w:]+(?:&|$)|/(?:docs?|help|howto|manual|wiki)/[-\w]+(?:\?|/?$)"
)


def survey(markup: str, links: Links, job: Job) -> tuple[list[str], str | None]:
    """Add to a page's traits. Return its fingerprints, and its words if the job wants them."""
    text = visible_text(markup)
    headings = compiled(r"(?is)<h[12]\b[^<>]*>(.{0,300}?)</h").findall(markup)[:2]
    prominent = " ".join([links.title or "", *headings, text if len(text) < 500 else ""])
    if not text:
        links.traits.add(Trait.BLANK)
    if is_shell(markup, text, links, job.url):
        links.traits.add(Trait.DRAWN)
    if compiled(SAYS_ERROR).search(without_echo(prominent, job.url)):
        links.traits.add(Trait.ERROR)
    words = hashed_words(f"{links.title or ''} {text}") if job.wants_words else None
    return fingerprints(text, links, job.url), words


def plain_words(text: str) -> Iterator[str]:
    """Yield the words that have no digit. The pattern is slow, so it gets only the odd ones."""
    for token in text.encode(errors="replace").translate(PUNCTUATION_TO_SPACE).decode().split():
        if token.isalpha():
            yield token
        else:
            yield from compiled(r"\b[^\W\d]+\b").findall(token)


def hashed_words(text: str) -> str:
    """Words are only ever compared, and hashes keep a private page's text out of the state file."""
    plain = (token for token in set(text.lower().split()) if not compiled(r"\d").search(token))
    words = set(plain_words(" ".join(plain)))  # Ids were dropped whole, so no piece of one counts.
    return " ".join([f"{zlib.crc32(word.encode(errors='replace')):x}" for word in words])


def fingerprints(text: str, links: Links, url: str) -> list[str]:
    """An error page may repeat the address that was asked for, the time or a request's id. So
    numbers are left out, and there are fingerprints with and without the address.
    """
    whole = without_echo(" ".join([links.title or "", text, *links.values]), "")
    gist = without_echo(whole, url)
    versions = {whole, gist}
    if (name := "".join(segments_of(url)[-1:]).lower()) and name in gist:
        versions.add(without_name(gist, name))
    if compiled(SAYS_ERROR).search(title := without_echo(links.title or "", url)):
        versions.add(title)  # The rest of an error page may be suggestions that change.
    return [digest(" ".join(plain_words(version))) for version in versions]


def without_name(text: str, name: str) -> str:
    """Drop a name wherever it is no part of a longer one.

    The pattern has its lookbehind last, as one that starts with plain text is found much faster.
    """
    literal = re.escape(name[:200])
    return re.sub(rf"{literal}(?![-\w.])(?<![-\w.]{literal})", "", text)


def without_echo(text: str, url: str) -> str:
    """Return a text in lower case, less any mention of a URL or its path."""
    text = unquote(unescape_attribute(text)).lower()
    for echo in url, path_of(url), path_of(url).partition("?")[0]:
        text = text.replace(unquote(echo).lower(), " ") if len(echo) > 1 else text
    return text


def may_be_shell(links: Links) -> bool:
    """A quick test, which spares most pages the survey."""
    return Trait.SCRIPT in links.traits and links.tags.count("a") <= 3 * MOST_SHELL_LINKS


def is_shell(markup: str, text: str, links: Links, url: str) -> bool:
    """A shell has scripts and next to no text. If it has a few links to other pages of its site,
    it must also have an empty element for the scripts to draw in.
    """
    if not may_be_shell(links) or len(text) >= 200 or links.refresh:
        return False
    values = (trim(value) for tag, value in zip(links.tags, links.values) if tag in LEADING_TAGS)
    targets = {resolve(value, url) for value in values if value[:1] not in "#"}
    onward = [target for target in targets if site_of(target) == site_of(url)]
    if compiled(EMPTY_ELEMENT).search(markup):
        return len(onward) <= MOST_SHELL_LINKS
    return not onward and (len(text) < 20 or {"a", "img"}.isdisjoint(links.tags))


def login_traits(markup: str, url: str) -> Iterator[str]:
    """Yield a trait for each link, button or form that offers to sign out or in."""
    markup = compiled(r"(?is)<script\b.*?(?:</script|$)|<!--.*?(?:-->|$)").sub("", markup)
    for tag, content in set(compiled(CONTROL).findall(markup)):
        element = element_of(tag)
        attributes = element.attributes
        label = visible_text(content) if element.tag in ("a", "button") else ""
        if attributes.get("type", "").lower() in ("submit", "button"):
            label = label or attributes.get("value", "")
        written = next(filter(None, map(attributes.get, ADDRESS_ATTRIBUTES)), "")
        link = resolve(trim(written).partition("#")[0], url)
        address = link if site_of(link) == site_of(url) and link != url else ""
        if trait := login_trait(label or attributes.get("aria-label", ""), address):
            yield trait


@functools.lru_cache(maxsize=4096)
def login_trait(label: str, url: str) -> str | None:
    """Return SIGN_OUT or SIGN_IN if a link or a button offers that.

    A way to sign out is taken as proof that we are signed in, so an article about it is excluded.
    """
    if any(map(says_sign_out, [label, *names_in(url)])):
        return None if compiled(ARTICLE).search(unquote(path_of(url))) else Trait.SIGN_OUT
    return Trait.SIGN_IN if says_sign_in(label) or signs_in(url) else None


# == Pages =========================================================================================

# A body becomes a Page in four steps: it is decoded, an extractor finds its links, a linker makes
# them absolute, and those that need no request are flagged.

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
        # The declaration was readable as ASCII, so a document that claims UTF-16 cannot be that.
        return "utf-8" if codec.startswith("utf-16") else codec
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


ASSET_TAGS = "script", "img", "source", "style"
BLOCKED_TAGS = "script", "frame", "iframe"  # An https page cannot load these or sheets by http.
PLACEHOLDER_MARK = r"\{[{%]|\$\{|<[?%]|%[A-Z][A-Z_]{2,}%(?![\dA-F]{2})|(?m:^\{.*\}$)"
IGNORE_HINT = r":(?<=(?i:linkcheck):)"  # Starting at the colon makes a search seven times as quick.
IGNORE_COMMENT = r"(?i)(?:<!--|\{/\*) *linkcheck: *ignore(?: [^<>\n]{0,200}?)?(?:-->|\*/\})"


class NoRequest(Exception):
    """An address is to be judged as it stands. `link` is given where it could be resolved."""

    def __init__(self, flag: Flag, link: str = "") -> None:
        self.flag = flag
        self.link = link


class ResolvedLinks(dict[str, str]):
    """The link that each address means. Looking one up here is quicker than calling a cache."""

    def __init__(self, link_of: Callable[[str], str]) -> None:
        self.link_of = link_of
        self.flags: dict[str, tuple[Flag, str]] = {}  # For the addresses that need no request.

    def __missing__(self, address: str) -> str:
        try:
            link = self.link_of(address)
        except NoRequest as verdict:
            link = verdict.link or opaque(address) or "?"
            self.flags[address] = verdict.flag, link
        self[address] = link
        return link


class Linker:
    """Makes the links of a page on the web absolute. Its subclasses do so for files."""

    has_routes = False  # If so, an address may mean different things on pages of one directory.

    def __init__(self, site_url: str | None = None, preview: str = "") -> None:
        """Links to `site_url`, where a site is published, are led to its `preview` instead."""
        self.site_url = site_url
        self.preview = preview
        self.shared_links = functools.lru_cache(maxsize=256)(self.links_in)

    def link_of(self, address: str, base: str, encoding: str = "utf-8") -> str:
        link = resolve(address, base, encoding)
        if not link:
            raise NoRequest(Flag.MALFORMED)
        if link.endswith("/cdn-cgi/l/email-protection"):
            return "mailto:"  # Cloudflare disguises e-mail links so, and a script turns them back.
        path = under(link, self.site_url) if self.site_url else None
        return link if path is None or link.startswith(self.preview) else self.preview + path

    def base_of(self, url: str, href: str | None) -> str:
        """Return what a page's links are relative to. `href` is that of its <base>."""
        with contextlib.suppress(NoRequest):
            if href and is_web(base := self.link_of(href, url)):
                return base
        return url

    def links_in(self, directory: str, encoding: str) -> ResolvedLinks:
        """Return a cache of the addresses that mean the same on every page of a directory.

        An address whose meaning depends on the page itself maps to an empty string.
        """

        def link_of(address: str) -> str:
            path = address.partition("?")[0]
            needs_page = self.has_routes or not path or path.endswith(":")  # As `http:?a` does.
            return "" if needs_page else self.link_of(address, directory, encoding)

        return ResolvedLinks(link_of)

    def join(
        self, values: list[str], url: str, href: str | None = None, codec: str = "utf-8"
    ) -> tuple[list[str], dict[int, tuple[Flag, str]]]:
        """Return the link of each value on a page, and by number those that need no request."""
        base = self.base_of(url, href and trim(href).partition("#")[0])
        encoding = "utf-8" if codec.startswith("utf-16") else codec
        shared = self.shared_links(directory_of(base), encoding)
        own = ResolvedLinks(lambda address: self.link_of(address, base, encoding))
        if not href or base == self.base_of(url, None):
            own[""] = url
        if "".join(values).encode().translate(None, SAFE_IN_FRAGMENT):
            values = [tidy(v) if UNSAFE_IN_FRAGMENT.search(v) else v for v in values]
        parts = map(str.partition, values, itertools.repeat("#"))
        links = [(shared[address] or own[address]) + mark + name for address, mark, name in parts]
        if not (shared.flags or own.flags):
            return links, {}
        addresses = (value.partition("#")[0] for value in values)
        flags = (shared.flags.get(address) or own.flags.get(address) for address in addresses)
        return links, {n: flag for n, flag in enumerate(flags) if flag}


def tidy(value: str) -> str:
    address, mark, fragment = trim(value).partition("#")
    return address + mark + escape(fragment, UNSAFE_IN_FRAGMENT)


class Body(NamedTuple):
    """A document to read, and what is known about it."""

    kind: str
    url: str
    linker: Linker
    headers: Mapping[str, str] = {}  # Those of PAGE_HEADERS that its server sent.
    is_made: bool = False  # An application made it for this request.
    is_source: bool = False  # A site generator reads it.
    is_secure: bool = False  # It is served by https, or will be.
    new_lines: Collection[int] | None = None  # With --since, the lines that were added.
    packages: Collection[str] = ()  # Those that a bundler can import into it.
    wants_texts: bool = False  # The words of its links will be shown.


PAGE_HEADERS = "content-type", "refresh", "x-robots-tag", "content-security-policy"


# How each kind of document is read. An extractor is given the text in pieces. A new kind needs a
# row here, and one in FILE_KINDS (by file name) or MEDIA_KINDS (by Content-Type). Its anchors
# are checked only if `lacks_anchor` knows it. If it is among the MARKDOWN_KINDS, its links lead
# where GitHub's would, and else where a static host's would. PAGE_ENDING lets routes lead to it.
EXTRACTORS: dict[str, Callable[[Iterable[str], Body], Links]] = {
    "html": lambda text, body: html_links(text, False, body.wants_texts),
    "xhtml": lambda text, body: html_links(text, True, body.wants_texts),
    "css": lambda text, _: stylesheet_links("".join(text)),
    "markdown": lambda text, body: markdown_links("".join(text), body.is_source, False),
    "mdx": lambda text, body: markdown_links("".join(text), body.is_source, True),
    "notebook": lambda text, _: notebook_links("".join(text)),
    "prose": lambda text, _: prose_links("".join(text)),
}


def apply_headers(links: Links, headers: Mapping[str, str]) -> None:
    """Add what a page's headers say to what its markup does."""
    refresh, robots = headers.get("refresh", ""), headers.get("x-robots-tag", "")
    for value in filter(None, refresh_links(refresh) if refresh else ()):
        links.add_at(1, 1, "meta", value, f"Refresh: {refresh}")
        links.refresh = value if is_prompt(refresh) else None
    is_for_one_robot = compiled(r"(?i)[\w-]*bot[\w-]*\s*:").match(robots)
    if says_nofollow(robots) and not is_for_one_robot:
        links.traits.add(Trait.NOFOLLOW)
    if UPGRADE_POLICY in headers.get("content-security-policy", "").lower():
        links.traits.add(Trait.UPGRADES)


def matching(pattern: str, texts: list[str], *needles: str) -> set[int]:
    """Return the numbers of the texts that match. Few do, so they are first searched for the plain
    `needles`, one of which a match would hold in some letter case.
    """
    present = filter("\n".join(texts).lower().__contains__, needles)
    holders = {n for needle in present for n, text in enumerate(texts) if needle in text.lower()}
    return {n for n in holders if compiled(pattern).search(texts[n])}


def excused_lines(text: str) -> Iterator[int]:
    """An ignore comment excuses its line or, if it stands alone, the next that is not blank."""
    is_excused = False
    for number, line in enumerate(text.split("\n"), 1):
        rest, comments = compiled(IGNORE_COMMENT).subn("", without_code(line))
        is_excused = is_excused or comments > 0
        # The second string is how a blank line of a cell looks in a notebook's JSON.
        if is_excused and rest.strip(SPACE + ">-*+") not in ("", '"\\n",'):
            yield number
            is_excused = False


def unfilled(links: Links, packages: Collection[str]) -> Iterator[int]:
    """Yield the occurrences in a file that hold a placeholder, or import a bundler's package."""
    yield from matching(PLACEHOLDER_MARK, links.values, "{", "<", "%")
    for n in matching(r"""^@import\s*["']""", links.written, "@import") if links.sheets else ():
        name = links.values[n]
        if compiled(r"[~@].*|[-\w/]+").fullmatch(name) or name.partition("/")[0] in packages:
            yield n


def blocked(links: Links) -> Iterator[int]:
    """Yield the occurrences that a browser refuses to load into an https page."""
    for n in matching(r"(?i)^\s*http://", links.values, "http://"):
        value = links.values[n]
        is_active = links.tags[n] in BLOCKED_TAGS or value in links.sheets
        if is_active and not is_loopback(endpoint_of(resolve(trim(value)))[0]):
            yield n


def flags_by_context(links: Links, body: Body, text: str) -> dict[int, Flag]:
    """Return the occurrences that need no request because of how or where they are written."""
    flags = {}
    if body.is_secure and body.kind in ("html", "xhtml") and Trait.UPGRADES not in links.traits:
        flags.update(dict.fromkeys(blocked(links), Flag.MIXED))
    if is_file(body.url):
        flags.update(dict.fromkeys(unfilled(links, body.packages), Flag.TEMPLATE))
    excused = links.marked(Mark.IGNORE)
    if links.may_have_ignore_comment and compiled(IGNORE_HINT).search(text):
        lines = set(excused_lines(text))
        excused.update(n for n, line in enumerate(links.lines) if line in lines)
    return flags | dict.fromkeys(excused, Flag.EXCUSED)


def unchanged(links: Links, absolute: list[str], new_lines: Collection[int]) -> Iterator[int]:
    """Yield the occurrences of web links that touch none of the new lines."""
    for n, link in enumerate(absolute):
        lines = range(links.lines[n], links.lines[n] + links.written[n].count("\n") + 1)
        if is_web(link) and not any(line in new_lines for line in lines):
            yield n


def control_links(links: Links, absolute: list[str]) -> list[str]:
    """Return the links whose every occurrence on a page is a control for a script."""
    controls = links.marked(Mark.CONTROL)
    plain = {link for n, link in enumerate(absolute) if n not in controls} if controls else ()
    return sorted({absolute[n] for n in controls}.difference(plain))


class PageReader:
    """Turns bodies into Pages."""

    def __init__(self, options: Options, keeps_markup: bool = True) -> None:
        self.options = options
        self.keeps_markup = keeps_markup

    def read(self, body: Body, chunks: Iterable[bytes], job: Job) -> Page | None:
        """None means that the body turned out not to be of its kind."""
        most_text = ROBOTS_SIZE if job.purpose == "robots" else self.options.max_page_size
        head, rest = split_head(chunks, most_text if body.kind == "text" else CHUNK)
        # A script that makes a sitemap often leaves its type at the default, which is HTML.
        if body.kind == "sitemap" or (job.read == READ_SITEMAP and re.match(SITEMAP_START, head)):
            return self.read_sitemap(body, head, rest)
        codec = charset_of(head, body.headers.get("content-type", ""), body.kind)
        head = head.removeprefix(byte_order_mark(head))
        try:
            if body.kind == "text":
                text = "".join(decoded([head], codec))
                page = self.pack(body, robots_links(text))
                return page._replace(text=text, charset=codec or "utf-8")
            chunks = limited(itertools.chain([head], rest), self.options.max_page_size)
            return self.read_page(body, decoded(chunks, codec), job, codec or "utf-8")
        except UnicodeError as error:  # ISO-2022-JP gives up on some input, even with `replace`.
            raise Unreadable("protocol", f"not valid {codec}") from error

    def read_page(self, body: Body, pieces: Iterable[str], job: Job, codec: str) -> Page:
        streamed, kept = itertools.tee(pieces)
        links = EXTRACTORS[body.kind](streamed, body._replace(wants_texts=self.keeps_markup))
        text = "".join(kept)
        apply_headers(links, body.headers)
        prints: list[str] = []
        words = None
        is_html = body.kind in ("html", "xhtml")
        if is_html and (job.survey or job.wants_words or body.is_made or may_be_shell(links)):
            prints, words = survey(text, links, job)
        if is_html and self.options.has_session and is_web(body.url):
            links.traits.update(login_traits(text, body.url))
        if self.options.types:
            links.keep_tags(self.options.types)
        page = self.pack(body, links, codec, text)
        if not prints:
            return page
        assets = {link for tag, link in zip(links.tags, page.links) if tag in ASSET_TAGS and link}
        return page._replace(assets=[*assets, *page.sheets], fingerprints=prints, words=words)

    def read_sitemap(self, body: Body, head: bytes, rest: Iterable[bytes]) -> Page | None:
        chunks: Iterable[bytes] = itertools.chain([head], rest)
        if head.startswith(b"\x1f\x8b"):
            chunks = inflated(chunks)
        limit = self.options.max_page_size
        is_default = limit == DEFAULTS["max_page_size"]
        head, rest = split_head(limited(chunks, SITEMAP_SIZE if is_default else limit))
        if is_web(text_of(head).lstrip()):
            links = text_sitemap_links(text_of(head + b"".join(rest)))
            return self.pack(body._replace(kind="urlset"), links) if links else None
        parser = SitemapParser(head, rest)
        return self.pack(body._replace(kind=parser.kind), parser.links) if parser.kind else None

    def pack(self, body: Body, links: Links, codec: str = "utf-8", text: str = "") -> Page:
        """Make the links absolute, flag those that need no request, and pack them all."""
        values = links.values
        absolute, flags = body.linker.join(values, body.url, links.base, codec)
        if body.new_lines is not None:
            for n in unchanged(links, absolute, body.new_lines):
                flags.setdefault(n, (Flag.UNCHANGED, absolute[n].partition("#")[0]))
        for n, flag in flags_by_context(links, body, text).items():
            address = trim(values[n])
            flags[n] = flag, (flag is Flag.MIXED and resolve(address)) or opaque(address) or "#"
        for n in flags:
            absolute[n] = ""
        link_of = dict(zip(values, absolute)) if links.sheets or links.refresh else {}
        padded = (n for n, value in enumerate(values) if value != value.strip(SPACE))
        rooted = (link for value, link in zip(values, absolute) if value[:1] == "/" == link[:1])
        return Page(
            "html" if body.kind == "xhtml" else body.kind,
            "\n".join(absolute),
            struct.pack(f"<{2 * len(values)}I", *links.lines, *links.columns),
            self.pack_markup(links),
            frozenset(links.anchors),
            flagged=[Flagged(n, flag, link) for n, (flag, link) in sorted(flags.items())],
            sheets=list(filter(None, map(link_of.get, links.sheets))),
            controls=control_links(links, absolute),
            padded=list(padded) if self.options.strict else (),
            rooted=list(set(rooted)) if is_file(body.url) and not body.is_source else (),
            refresh=link_of.get(links.refresh or "") or None,
            title=links.title or "",
            traits=(*links.traits, Trait.SOURCE) if body.is_source else tuple(links.traits),
        )

    def pack_markup(self, links: Links) -> bytes:
        if not self.keeps_markup:
            return b""
        written = links.written if self.options.show_source else [""] * len(links.values)
        markup = "\0".join([*links.tags, *written, *links.texts])
        return without_login(markup).encode(errors="replace")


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
DEEPEST_LINK = 200  # Folders in a link to a file. It bounds the time and the recursion.


def file_link(path: str) -> str:
    """Return the link of a path. A directory's ends with a slash."""
    absolute = os.path.abspath(path).replace(os.sep, "/").removeprefix("/")
    link = "/" + quote(os.fsencode(absolute), safe="/:")
    return link.rstrip("/") + "/" if os.path.isdir(path) else link


def file_path(link: str) -> str:
    path = link
    if "%" in link:
        with contextlib.suppress(UnicodeError):  # Windows has no file whose name is not Unicode.
            path = os.fsdecode(unquote_to_bytes(link))
    return path[1:] if os.name == "nt" and path[2:3] == ":" else path


def respelled(path: str) -> str:
    """Spell the path of a URL as `file_link` would, so that one file has one link."""
    if "//" not in path and not compiled(r"[^-a-zA-Z0-9_.~:/]").search(path):
        return path
    doubled = "(?<=.)//+" if os.name == "nt" else "//+"  # There, //server/share is a place.
    segments = re.sub(doubled, "/", path.partition("?")[0]).split("/")
    return "/".join(quote(unquote_to_bytes(segment), safe=":") for segment in segments)


def name_in_link(entry: os.DirEntry[str]) -> str:
    is_directory = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
    return quote(os.fsencode(entry.name), safe=":") + "/" * is_directory


def folders_above(link: str) -> Iterator[str]:
    """Yield the folders that hold a file, the nearest first."""
    while link := parent_of(link):
        yield link


class GitError(Exception):
    """git is missing, or refuses a command."""


def run_git(directory: str, *arguments: str) -> bytes:
    import subprocess

    # A hook's variables would point git elsewhere, and a repository may name a program to run.
    hook_variables = "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"
    environment = {name: value for name, value in os.environ.items() if name not in hook_variables}
    command = ["git", "-c", "core.fsmonitor=", "-C", file_path(directory), *arguments]
    try:
        done = subprocess.run(command, input=b"", capture_output=True, env=environment, check=False)
    except (OSError, ValueError):
        raise GitError("git could not be run") from None
    if done.returncode > 1:  # Status 1 only means that git found nothing, which is no error.
        raise GitError(printable(text_of(done.stderr).partition("\n")[0]))
    return done.stdout


def git_files(directory: str, *options: str) -> list[str]:
    paths = run_git(directory, "ls-files", "-z", "--exclude-standard", *options).split(b"\0")
    return [directory + quote(path, safe="/:") for path in paths if path]


def lines_added_since(top: str, ref: str) -> dict[str, Collection[int]]:
    """Return the lines of each tracked file that are new since the tree parted from a commit."""
    verify = "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}"
    if not (commit := run_git(top, *verify).decode().strip()):
        raise GitError("git knows no such commit; a shallow clone may need to fetch it")
    base = run_git(top, "merge-base", commit, "HEAD").decode().strip() or commit
    plain = "--no-color", "--no-ext-diff", "--no-textconv", "--no-prefix", "--inter-hunk-context=0"
    diff = run_git(top, "diff", "--text", "--unified=0", "--find-renames", *plain, base, "--")
    added: dict[str, Collection[int]] = dict.fromkeys(git_files(top, "--cached"), ())
    lines: set[int] = set()
    header = rb'(?m)^--- .*\n\+\+\+ (?:"(.*)"|(.*?))\t?$|^@@ \S+ \+(\d+)(?:,(\d+))? @@'
    for quoted, bare, first, count in re.findall(header, diff):
        if first:
            lines.update(range(int(first), int(first) + int(count or 1)))
        else:
            name = bare or quoted.decode("unicode_escape").encode("latin-1")
            lines = added[top + quote(name, safe="/:")] = set()
    return added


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
        self.trusted = {folder for top in tops for folder in (top, *folders_above(top))}
        self.listings: dict[str, frozenset[str]] = {}
        self.work_trees: dict[str, str | None] = {"": None}
        self.files_below: dict[str, list[str]] = {}
        self.ignored: dict[str, set[str]] = {}  # By work tree.
        self.git_troubles: list[str] = []
        self.new_lines = self.find_new_lines(options.since) if options.since else {}

    def find_new_lines(self, ref: str) -> dict[str, Collection[int]]:
        tops = {self.work_tree(directory_of(target)) or "" for target in self.targets}
        if not (tops and all(tops)):
            raise UsageError("--since needs files in a git work tree as its targets")
        try:
            return dict(pair for top in tops for pair in lines_added_since(top, ref).items())
        except GitError as error:
            raise UsageError(f"--since {ref}: {error}") from None

    def new_lines_in(self, link: str) -> Collection[int] | None:
        """Return a file's lines that are new for --since, or None if all are to count as new.

        That is so for an untracked file, and where git's line numbers may differ from ours: in a
        symbolic link, or in a changed file with NUL bytes or lone carriage returns.
        """
        lines = self.new_lines.get(link)
        if lines is None or os.path.islink(file_path(link)):
            return None
        with open(file_path(link), "rb") as file:
            return None if lines and re.search(rb"\0|\r(?!\n)", file.read()) else lines

    def parse_site_url(self, typed: str) -> str:
        url = parse_url(typed, "--site-url").partition("?")[0]
        if self.targets and not (self.root or self.directories):
            raise UsageError("--site-url needs a directory as a target, or --root")
        return url.removesuffix("/") + "/"

    def documents(self, target: str) -> list[str]:
        """Return the files to check for a target."""
        if not target.endswith("/"):
            return [target]
        files = list(filter(self.is_document, self.files_in(target)))
        if not files:  # git may ignore them all, as it does a build.
            files = list(filter(self.is_document, self.walk(target, None)))
        if not files:
            typed = self.targets[target]
            raise UsageError(f"nothing to check: {typed} holds no HTML, CSS or Markdown files")
        return files

    def files_in(self, folder: str) -> list[str]:
        """Return the user's own files below a folder, in order."""
        if folder not in self.files_below:
            self.files_below[folder] = sorted(self.walk(folder, self.listed_by_git(folder)))
        return self.files_below[folder]

    def listed_by_git(self, folder: str) -> set[str] | None:
        """Return what git would list below a folder, unless that is a build which it ignores."""
        top = self.work_tree(folder)
        if not top or (folder != top and self.git_ignores(folder + "index.html")):
            return None
        try:
            files = git_files(folder, "--cached", "--others")
        except GitError as error:
            self.git_troubles.append(f"files that git ignores were checked too ({error})")
            return None
        listed: set[str] = set()
        for link in files:
            while link not in listed and link != folder:
                listed.add(link)
                link = parent_of(link)
        return listed or None

    def git_ignores(self, link: str) -> bool:
        """Say whether a file is on this disk, but would not be in another checkout."""
        top = self.work_tree(parent_of(link)) if is_file(link) else None
        if not top:
            return False
        if top not in self.ignored:
            self.ignored[top] = set()
            with contextlib.suppress(GitError):
                self.ignored[top] = set(git_files(top, "--others", "--ignored", "--directory"))
        ignored = self.ignored[top]
        return bool(ignored) and not ignored.isdisjoint([link, *folders_above(link)])

    def git_would_ignore(self, link: str) -> bool:
        """Say whether git would ignore a missing file, as it does those that a build makes."""
        top = self.work_tree(parent_of(link))
        with contextlib.suppress(GitError):
            return bool(top and run_git(top, "check-ignore", "--", file_path(link)))
        return False

    def is_document(self, link: str) -> bool:
        """Accept folders and known file kinds, except our own report and `.#x` or `._x` files."""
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
                names = self.listing(directory)
            except OSError:
                yield directory
                continue
            for name in sorted(names):
                link = directory + name
                if not (self.is_users(link) if listed is None else link in listed):
                    continue
                if not name.endswith("/"):
                    yield link
                elif name != "node_modules/":
                    # Symbolic links go last, so that a directory is met under its own name.
                    linked = os.path.islink(file_path(link[:-1]))
                    (pending.append if linked else pending.appendleft)(link)

    def is_users(self, link: str) -> bool:
        """When git gives no list, reject virtualenvs and hidden folders other than .github."""
        if not link.endswith("/"):
            return True
        is_hidden = name_of(link).startswith(".") and name_of(link) != ".github/"
        return not (is_hidden or os.path.exists(file_path(link) + "pyvenv.cfg"))

    def listing(self, folder: str) -> frozenset[str]:
        """Return the names in a folder, if there is one. Those of folders end with a slash."""
        if folder not in self.listings:
            entries = list(os.scandir(file_path(folder))) if self.is_directory(folder) else []
            self.listings[folder] = frozenset(map(name_in_link, entries))
        return self.listings[folder]

    def names_in(self, folder: str) -> frozenset[str]:
        """Like `listing`, but a folder that cannot be read counts as empty instead of raising."""
        try:
            return self.listing(folder)
        except OSError:
            return frozenset()

    def is_directory(self, link: str) -> bool:
        """Letter case counts, whatever the file system."""
        folder = link.removesuffix("/") + "/"
        parent = parent_of(folder)
        return folder in self.trusted or (bool(parent) and name_of(folder) in self.listing(parent))

    def locate(self, link: str) -> str | None:
        """Return the file that a static host serves for a link."""
        if not link.endswith("/") and name_of(link) in self.listing(parent_of(link)):
            return link
        candidates = [f"{link.removesuffix('/')}/{name}" for name in INDEX_FILES]
        if self.pretty_urls and not link.endswith("/"):
            candidates.append(f"{link}.html")
        return next((f for f in candidates if name_of(f) in self.listing(parent_of(f))), None)

    def has_file(self, link: str) -> bool:
        return is_file(link) and name_of(link) in self.names_in(parent_of(link)) and link[-1] != "/"

    def has_folder(self, link: str) -> bool:
        return bool(self.names_in(link.removesuffix("/") + "/"))

    def serves(self, link: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.locate(link))
        return False

    def root_of(self, link: str) -> str | None:
        """Return the directory that `/` means in a file, if that is known."""
        if self.root:
            return self.root
        work_tree = self.work_tree(parent_of(link)) if file_kind(link) in MARKDOWN_KINDS else None
        return work_tree or self.site_root(link)

    def site_root(self, link: str) -> str | None:
        """Return the top of a file's built site: --root, or the outermost target that holds it."""
        return self.root or next(filter(link.startswith, self.directories), None)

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
        directory = directory_of(link)
        while directory and directory not in self.typed:
            directory = parent_of(directory)
        if directory:
            path = self.typed[directory] + file_path(link)[len(file_path(directory)) :]
        else:
            directory, typed = next(iter(self.typed.items()))
            steps = posixpath.relpath(file_path(link), file_path(directory))
            path = posixpath.normpath(typed + steps) + ("/" if link.endswith("/") else "")
        # Read the name's bytes as UTF-8, so that it is shown the same in every locale.
        return os.fsencode(path or "./").decode(errors="surrogateescape")


def typed_directory(path: str) -> str:
    directory = (path if os.path.isdir(path) else os.path.dirname(path)).replace(os.sep, "/")
    return directory and directory.rstrip("/") + "/"


def one_word(text: str) -> str:
    if not text.isprintable():
        text = "".join(c if c.isprintable() else quote(c, errors="surrogateescape") for c in text)
    return text.replace(" ", "%20").replace("#", "%23")


HIDDEN = "REDACTED"


class Display:
    """Spells links and pages for people. Every report, log and baseline goes through it."""

    def __init__(self, tree: Tree, secrets: Iterable[tuple[str, str]]) -> None:
        self.tree = tree
        patterns = []
        for key, value in secrets:
            # Hide a token-like value under any key, and any other value only under its own.
            is_token = len(value) >= 8 and compiled(r"\d").search(value) and not value.isdecimal()
            # A chain of redirects may have escaped it several times over.
            pieces = (re.split(r"%\w\w|[\W_]", each) for each in {value, unquote(value)})
            spellings = "|".join(map(r"(?:%(?:25)*\w\w|[\W_])".join, pieces))
            before = "" if is_token else re.escape(key)
            patterns.append(rf"({before}(?:=|%(?:25)*3[dD]))(?:{spellings})(?![-\w])")
        self.secret = "|".join(patterns)

    def redact(self, text: str) -> str:
        """Hide the secrets of the start URLs, where they stand as the value of a parameter."""
        if not self.secret:
            return text
        return compiled(self.secret).sub(lambda match: match[match.lastindex or 0] + HIDDEN, text)

    def link(self, link: str) -> str:
        """Return a link as a result shows it: one word, whose only `#` starts a fragment."""
        if not is_file(link):
            return self.redact(link)
        file, mark, fragment = link.partition("#")
        return one_word(self.tree.path_as_typed(file)) + mark + one_word(unquote(fragment))

    def page(self, link: str) -> str:
        """Return a page as a place shows it: a path that an editor can open."""
        return printable(self.tree.path_as_typed(link)) if is_file(link) else self.redact(link)

    def source(self, source: Source) -> Source:
        if not self.secret:
            return source
        written = source.html and self.redact(source.html)
        return source._replace(text=self.redact(source.text), html=written)


def readable(url: str) -> str:
    """Return an address with its letters as people write them. Other escapes stay."""

    def letters(match: re.Match[str]) -> str:
        with contextlib.suppress(UnicodeError):
            data = match[1].encode() if match[1] else unquote_to_bytes(match[0])
            text = data.decode("punycode" if match[1] else "utf-8")
            return text if text.isprintable() and not any(map(str.isspace, text)) else match[0]
        return match[0]

    return compiled(r"(?<=[/.])xn--([-a-z0-9]{1,60})(?=[./:])|(?:%[89a-fA-F]\w)+").sub(letters, url)


# == Routes ========================================================================================

# A site generator turns source files into pages. Their links are often routes, such as
# /guide/setup, which exist only once the site is built. We imitate no generator, and go by what the
# tree itself shows:
#
# - A folder is a site's sources if a configuration file says so, or if its links work as routes.
# - A route means the file whose path ends most like it, and the nearest of several.
# - Routes that differ only in their last name are siblings, and lead into the same folder. So a
#   route that leads nowhere is lost if its siblings are found. Else only the build can tell.

SITE_CONFIG = r"""(?x) (mkdocs(\.\w+)?|_config|_quarto|\.gitbook|hugo|zola|book)\.(ya?ml|toml)
    | (docusaurus|astro|eleventy)\.config\.\w+ | (siteConfig|\.eleventy)\.js | conf\.py
    | (mint|docs|hugo)\.json | _sidebar\.md | \.(vitepress|vuepress|obsidian)/"""
PAGE_ENDING = r"(?i)\.(?:[qr]?md|mdx|markdown|html?|rst|adoc|ipynb|astro|vue|njk|liquid|[jt]sx)$"
INDEX_PAGE = r"(?i)(?<![^/])(?:(?:_?index|readme)(?:\.[-\w]+){0,2}|\+?page\.(?:mdx|[jt]sx))$"
# What sorts or groups files, and is no part of their routes: (main)/, _, 01- and 2027-01-04-.
ORDERING = r"(?<![^/])(?:\([^/]*\)(?=/)|_|\d+(?:-\d\d-\d\d)?[-_.](?=[^\d/]))"
ROUTE_KEYS = word_set("permalink slug url id path alias aliases redirect_from redirectFrom")
LANGUAGE = r"[a-z]{2}(?:[-_][a-zA-Z]{2,4})?"
REPOSITORY_FILE = r"/[A-Z_]+\.md$"
BUILT_ENDINGS = word_set("css js json txt xml")  # From the root, such a file may be the build's.
# A quick look at a page's local links. It may miss some, so it serves as evidence only.
LOCAL_ADDRESS = r"\](?:\(|: +)<?(?![a-zA-Z][-+.\w]*:|//)([^\s#?()<>{}]{1,300})(?![^\s#?)>])"
DECLARED_LABEL = r"(?m)^ *(?:\((?=\S+\)=$)|\.\. _|:name: |:label: )([-\w.:/]*\w)"
SETTINGS_FILE = r"(?i)redirect[^/]*$|\.htaccess$|\.(?:json|ya?ml|toml|[cm]?[jt]s|py|conf)$"
# An indented line that speaks of redirects, with its block; or any other, with all that follows.
REDIRECT_RULES = r"""(?mx) ^([ \t]+)(?=\S) .*(?:redirect|rewrite).* (?:\n(?:\1[- \t].*)?$)*
    | (?:redirect|rewrite)(?s:.*)"""


def text_in(file: str, most: int = -1) -> str:
    """Return nothing for a folder, or for a file that cannot be read."""
    with contextlib.suppress(OSError), open(file_path(file), "rb") as opened:
        return text_of(opened.read(most))
    return ""


def names_file(address: str) -> bool:
    return ending_of(address) in FILE_ENDINGS


def without_index(path: str) -> str:
    return compiled(INDEX_PAGE).sub("", path)


def route_names(path: str) -> list[str]:
    """Return what a page's path and its routes have in common: `01-Guide/_index.md` is `guide`."""
    stem = compiled(PAGE_ENDING).sub("", without_index(unquote(path))).lower().replace(" ", "-")
    return [name for name in compiled(ORDERING).sub("", stem).split("/") if name.strip(".")]


def names_to_match(address: str) -> list[str]:
    """Split an address into names: as written for a file, as `route_names` for a page."""
    return re.findall(r"[^/]*[^/.]", address) if names_file(address) else route_names(address)


def language_of(file: str) -> str:
    """Return the language in a name such as `setup.fr.md`."""
    return "".join(compiled(rf"\.({LANGUAGE})\.\w+$").findall(file))


class Match(NamedTuple):
    """A file that an address may mean."""

    file: str
    length: int  # How many names at the end of their paths are the same.
    is_exact: bool  # All of them are.

    @property
    def folder(self) -> str:
        """The folder that holds its siblings, which for an index page is one further up."""
        return parent_of(without_index(self.file))

    def nearness(self, page: str) -> int:
        return common_start(self.file.split("/"), page.split("/"))

    def is_copy_beside(self, sibling: Match, page: str) -> bool:
        """Say whether this seems to belong to another version or translation: it lies deeper than
        a sibling's match and fits no better. Such copies may keep a page that ours has deleted.
        """
        is_deeper = self.folder.count("/") > sibling.folder.count("/")
        is_nearer = self.nearness(page) > sibling.nearness(page)
        return is_deeper and not is_nearer and 2 <= self.length <= sibling.length


class Index:
    """The files of one tree, by the last one or two of the names that links may give them."""

    def __init__(self, files: list[str]) -> None:
        self.by_ending: dict[str, list[tuple[list[str], str]]] = defaultdict(list)
        self.declared: dict[str, list[str]] = {}  # The routes in each page's front matter.
        for file in files:
            self.add(file.split("/")[1:], file)
            if compiled(PAGE_ENDING).search(file):
                self.add_page(file)

    def add(self, names: list[str], file: str) -> None:
        for ending in {*names[-1:], "/".join(names[-2:])} - {""}:
            self.by_ending[ending].append((names, file))

    def add_page(self, file: str) -> None:
        fields = front_matter(text_in(file, 4096))
        keys = filter(ROUTE_KEYS.__contains__, fields)
        routes = [quote(route, safe="/%") for key in keys for route in fields[key]]
        self.declared[file] = [route for route in routes if route.startswith("/")]
        folder = parent_of(without_index(file))
        paths = {file, file.replace(f".{language_of(file)}.", ".")}
        if re.fullmatch("/[^:{]*", "".join(fields.get("permalink", ()))):
            paths.clear()  # It is published there instead.
        for path in paths.union(from_root(route, folder) for route in routes):
            self.add(route_names(path), file)

    def matches(self, path: str, home: str = "") -> Iterator[Match]:
        """Yield the files whose paths end with the same name as this path.

        Thousands may do so. If any file below `home` shares the last two names, only the files
        that share both are yielded.
        """
        names = names_to_match(path)
        entries = self.by_ending.get("/".join(names[-2:]), [])
        if not any(file.startswith(home) for _, file in entries):
            entries = self.by_ending.get("".join(names[-1:]), [])
        for its_names, file in entries:
            yield Match(file, common_start(names[::-1], its_names[::-1]), names == its_names)


class Site:
    """The sources of one generated site, which are below its `home` in the tree `top`."""

    def __init__(self, sites: Sites, home: str, top: str) -> None:
        self.tree = sites.tree
        self.home = home
        self.top = top
        self.index = sites.index(top)
        self.is_vault = sites.is_vault(home)
        pages = sites.markdown_in(home, top)
        self.links = [(address, page) for page in pages for address in sites.addresses(page)]
        # The siblings, by their parent and their name. Each is an address and a page that has it.
        self.siblings: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
        for address, page in self.links:
            if address.startswith("/") or not names_file(address):
                name = "/".join(names_to_match(address))
                self.siblings[self.parent(address, page)][name] = address, page

    def find(self, address: str, page: str) -> str:
        """Return the file that an address on a page means, where that is not simply its path."""
        address = compiled(r"^(?:@site|[@~])/").sub("/", address)  # Aliases for the site's top.
        names, is_rooted = names_to_match(address), address.startswith("/")
        if is_rooted and not names:
            raise NoRequest(Flag.FOLDER, self.home)
        best = self.best_match(address, page)
        if best and (best.is_exact or self.is_plausible(best, address, page)):
            # A route may lose the capitals of a file's name, but it gains none.
            capitals = set(compiled(r"[^/.]*[A-Z][^/.]*").findall(unquote(address)))
            if all(word in unquote(best.file) for word in capitals) or names_file(address):
                return best.file
        elif names_file(address) and not is_rooted:
            return self.find_missing_file(address, page, best)
        elif address.lower() in self.labels:
            return self.labels[address.lower()]
        elif self.is_lost(address, page, best):
            raise NoRequest(Flag.LOST)
        raise NoRequest(Flag.UNBUILT)

    def paths_for(self, address: str, page: str) -> list[str]:
        """Return what a relative address may be relative to, the likeliest first.

        A page is published under its own name, as the index of a folder of that name, or at a route
        that it declares.
        """
        if address.startswith("/") or file_kind(address) in MARKDOWN_KINDS:
            return [parse_path(from_root(address, page))]
        bases = [page, compiled(r"(?:\.[-\w]+){1,2}$").sub("/", without_index(page))]
        if address.endswith("/") and address != "./":  # So pages are folders on this site.
            bases.reverse()
        bases += self.index.declared.get(page, [])
        return [parse_path(from_root(address, base)) for base in bases]

    @memoised
    def best_match(self, address: str, page: str) -> Match | None:
        """Of matches that are as long, prefer the linking page's own language and version."""

        def rank(match: Match) -> tuple[int, ...]:
            file, language = match.file, language_of(match.file)
            is_ours = file.startswith(self.home) or names_file(address)
            language_fits = 2 if f"/{language}/" in address else language == language_of(page)
            return is_ours, match.length, language_fits, match.nearness(page), -len(file)

        matches: list[Match] = []
        for path in self.paths_for(address, page):
            matches += self.index.matches(path, self.home)
            if exact := [match for match in matches if match.is_exact]:
                return max(exact, key=rank)
        return max(matches, key=rank, default=None)

    def is_plausible(self, match: Match, address: str, page: str) -> bool:
        """Say whether a match that is not exact is the one that is meant, and no mere namesake."""
        names = names_to_match(address)
        if not address.startswith("/"):
            is_by_name = self.is_vault or (not names_file(address) and self.links_by_name)
            return match.length >= len(names) > 0 and is_by_name
        if usual := self.usual_match(address, page):
            return match.folder == usual.folder or match.length > usual.length
        if any(match.is_copy_beside(other, page) for other in self.sibling_matches(address, page)):
            return False
        return match.length >= min(2, len(names)) or "-" in names[-1]

    @functools.cached_property
    def links_by_name(self) -> bool:
        """Whether it is this site's habit to name pages that are in other folders, as wikis do."""
        in_place: set[str] = set()
        elsewhere: set[str] = set()
        for address, page in self.links:
            is_name = not (address.startswith("/") or names_file(address))
            match = self.best_match(address, page) if is_name else None
            if match and match.length >= len(names_to_match(address)):
                (in_place if match.is_exact else elsewhere).add(match.file)
        return len(elsewhere) >= max(5, len(in_place) / 10)

    def find_missing_file(self, address: str, page: str, best: Match | None) -> str:
        """Return the path of a file that is not there, unless the build may find or make it."""
        path = parse_path(from_root(address, page))
        if self.tree.has_file(readme := path.removesuffix("index.md") + "README.md"):
            return readme
        is_open = address.startswith(("@", "~")) or file_kind(page) == "html"
        is_elsewhere = best and self.may_be_taken_from(best, address, page)
        if is_open or is_elsewhere or self.tree.git_would_ignore(path):
            raise NoRequest(Flag.UNBUILT)
        return path

    def may_be_taken_from(self, match: Match, address: str, page: str) -> bool:
        """Say whether a generator may look for a missing file where its namesake is."""
        depth = len(names_to_match(address))
        if match.length < depth:
            return False
        # A translation falls back on the original.
        own_folders = set(page.split("/")[:-1]) - set(match.file.split("/"))
        if any(map(compiled(LANGUAGE).fullmatch, own_folders)):
            return True
        # Generators also look from the top of their sources, in static folders and in packages.
        is_anchored = address.startswith(".") and file_kind(address) in MARKDOWN_KINDS
        return depth > 1 and not is_anchored and match.file != self.top + address

    @staticmethod
    def parent(address: str, page: str) -> str:
        """Return what an address shares with its siblings. Dates and other numbers may differ."""
        parent = compiled(r"(?<=/)\d+(?=/)").sub("0", parent_of(without_index(address)))
        return f"{names_file(address)} {parent if address[0] == '/' else parent_of(page) + parent}"

    def sibling_matches(self, address: str, page: str) -> list[Match]:
        sample = itertools.islice(self.siblings[self.parent(address, page)].values(), 16)
        return [match for each, _ in sample if (match := self.best_match(each, page))]

    def usual_match(self, address: str, page: str) -> Match | None:
        """Return a match of a route's sibling, in the folder into which most of them lead."""
        matches = self.sibling_matches(address, page)
        for folder, count in Counter(match.folder for match in matches).most_common(1):
            if count >= 2 and 2 * count > len(matches):
                return min((m for m in matches if m.folder == folder), key=lambda m: m.length)
        return None

    def is_lost(self, address: str, page: str, best: Match | None) -> bool:
        """Say whether the tree shows that the built site will lack an address too."""
        names, usual = names_to_match(address), self.usual_match(address, page)
        if not names or ending_of(address) in BUILT_ENDINGS or file_kind(page) == "html":
            return False
        if not usual:  # A file is copied as it is, so it is enough that its folder is there.
            folder = parent_of(address)
            has_folder = len(folder) > 1 and any(folder in f for f in self.tree.files_in(self.top))
            return names_file(address) and has_folder and not (best or self.is_redirected(address))
        may_be_best = best and best.length >= usual.length and not best.is_copy_beside(usual, page)
        if may_be_best or self.tree.has_folder(usual.folder + names[-1]):
            return False
        siblings = self.siblings[self.parent(address, page)].values()
        lost = sum(not self.best_match(*sibling) for sibling in siblings)
        # If many siblings have no file, the build probably generates them. That is commonest at the
        # top of a site, so there a quarter of them is enough, and elsewhere it takes half.
        share = 4 if address.startswith("/") and len(names) == 1 else 2
        if share * lost > max(len(siblings), len(self.tree.names_in(usual.folder))):
            return False
        file = usual.folder + names[-1] + ("" if names_file(address) else ".md")
        return not (self.is_redirected(address) or self.tree.git_would_ignore(file))

    def is_redirected(self, address: str) -> bool:
        """Say whether a rule names an address, or has a wildcard for its parent."""
        path = compiled(PAGE_ENDING).sub("", unquote(address).lower()).strip("./")
        parent, slash, name = re.escape("/".join(path.split("/")[-2:])).rpartition("/")
        wildcard = rf"|/{parent}/[*:(]" if parent else ""
        pattern = rf"(?<![-\w]){parent}{slash}{name}(?![-\w]|/\w){wildcard}"
        return bool(re.search(pattern, self.redirect_rules))

    @functools.cached_property
    def redirect_rules(self) -> str:
        """What the site's files of settings say about redirects, less where those lead."""
        rules: list[str] = []
        for file in filter(compiled(SETTINGS_FILE).search, self.tree.files_in(self.top)):
            if file.count("/") <= self.home.count("/") + 2 or "redirect" in file:
                text = f"{name_of(file)}\n{text_in(file, 1 << 22)}".lower()
                rules += (match[0] for match in compiled(REDIRECT_RULES).finditer(text))
        return re.sub(r"""\b(?:destination|to)["']? *[:=] *["']?[^\s"',]*""", "", "\n".join(rules))

    @functools.cached_property
    def labels(self) -> dict[str, str]:
        """The page that declares each label. Any page may link to one, as `name` or `#name`."""
        files = (file for file in self.tree.files_in(self.top) if file.startswith(self.home))
        pages = (file for file in files if file.endswith((".md", ".rst")))
        find = compiled(DECLARED_LABEL).findall
        return {label.lower(): page for page in pages for label in find(text_in(page))}

    def with_labels(self, page: Page, file: str) -> Page:
        """Count as a page's own anchors the labels of other pages that it links to."""
        own = {link[len(file) + 1 :] for link in page.links if link.startswith(file + "#")}
        labels = {name for name in own - page.anchors if name.lower() in self.labels}
        return page._replace(anchors=page.anchors | labels)


class Sites:
    """Finds the site, if any, that a file is a source of."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.index = functools.cache(lambda top: Index(tree.files_in(top)))
        find_addresses = compiled(LOCAL_ADDRESS).findall
        self.addresses = functools.cache(lambda page: sorted(set(find_addresses(text_in(page)))))
        self.site = functools.cache(functools.partial(Site, self))

    def site_for(self, file: str) -> Site | None:
        folder, work_tree = parent_of(file), self.tree.work_tree(parent_of(file))
        root, home = self.tree.site_root(file), self.configured_home(folder)
        top = work_tree or (root if file.startswith(root or "") else None)
        if work_tree and self.is_for_github(file, work_tree, home):
            return None
        if home and file_kind(file) not in MARKDOWN_KINDS:
            is_apart = root != home or not self.markdown_in(home, home)
            if root and is_apart and self.tree.has_file(f"{root}index.html"):
                return None  # This is the built site.
        elif top and not home and file_kind(file) in MARKDOWN_KINDS:
            home = top if self.is_vault(top) else self.evident_home(folder, top)
        return self.site(home, min(home, top or home, key=len)) if home else None

    def is_for_github(self, file: str, top: str, home: str | None) -> bool:
        """Say whether a file is meant for GitHub, as a top README is, and not for the site."""
        first, slash, _ = file[len(top) :].partition("/")
        if not slash or first == ".github":
            return bool(slash or compiled(REPOSITORY_FILE).search(file))
        return home == top and not self.has_pages(top + first + "/", top)

    @memoised
    def has_pages(self, folder: str, top: str) -> bool:
        files = self.markdown_in(folder, top)
        return not files or not all(map(compiled(REPOSITORY_FILE).search, files))

    @memoised
    def is_vault(self, top: str) -> bool:
        """Say whether a folder holds notes, in which a bare name finds a file anywhere.

        Links broken by moving files look the same, but lead from one folder or into one. So the
        links must come from at least three folders, and lead into at least three.
        """
        if self.configured_home(top):
            return ".obsidian/" in self.tree.names_in(top)
        pages = self.markdown_in(top, top)
        sample = pages[:: 1 + len(pages) // 200]  # A habit shows without reading every page.
        links = [(page, address) for page in sample for address in self.addresses(page)]
        bare = ((parent_of(page), a) for page, a in links if "/" not in a and names_file(a))
        missing = [(folder, name) for folder, name in bare if not self.tree.has_file(folder + name)]
        habit = max(10, len(links) / 4)
        jumps = [
            (folder, match.folder)
            for folder, name in (missing if len(missing) >= habit else ())
            for match in itertools.islice(self.index(top).matches(name), 1)
        ]
        return len(jumps) >= habit and all(len(set(folders)) >= 3 for folders in zip(*jumps))

    @memoised
    def configured_home(self, folder: str) -> str | None:
        """Look in and above a folder, and beside one that is named docs."""
        above = parent_of(folder) if self.tree.work_tree(folder) != folder else ""
        beside = self.tree.names_in(above) if above and name_of(folder) == "docs/" else ()
        for candidate in folder, *(above + name for name in beside if name.endswith("/")):
            names = self.tree.names_in(candidate)
            has_content = "content/" in names and any(re.match("config[./]", n) for n in names)
            if has_content or any(map(compiled(SITE_CONFIG).fullmatch, names)):
                return folder
        return self.configured_home(above) if above else None

    @memoised
    def evident_home(self, folder: str, top: str) -> str | None:
        """Return the outermost folder around this one whose links plainly work as routes.

        The whole tree counts only for the files at its top, and for a part that has few links.
        """
        parts = [each for each in (folder, *folders_above(folder)) if len(each) > len(top)]
        routes = {part: self.count_routes(part, top, part != top) for part in parts or [top]}
        if 0 < max(routes.values()) < 10 or (not parts and routes[top]):
            routes[top] = self.count_routes(top, top, True)
        # A slip or two in a plain repository are no evidence.
        return min((part for part, count in routes.items() if count >= 10), key=len, default=None)

    def markdown_in(self, folder: str, top: str) -> list[str]:
        files = self.tree.files_in(top)
        first, last = (bisect.bisect_left(files, bound) for bound in (folder, folder + "\x7f"))
        return [file for file in files[first:last] if file_kind(file) in ("markdown", "mdx")]

    @memoised
    def count_routes(self, folder: str, top: str, with_subfolders: bool) -> int:
        """Return how many links in a folder work only as routes, if that is usual there."""
        paths, missing = 0, []
        below = self.markdown_in(folder, top)
        pages = below if with_subfolders else [page for page in below if parent_of(page) == folder]
        for page in pages:
            for address in self.addresses(page):
                path = top + address[1:] if address[0] == "/" else parent_of(page) + address
                if names_file(address):
                    paths += file_kind(address) in MARKDOWN_KINDS  # Dead or not, it is no route.
                elif os.path.exists(file_path(path)):
                    paths += 1
                else:
                    missing.append(address)
        if 3 * len(missing) < paths:  # This spares most plain repositories the index.
            return 0
        routes = sum(any(self.index(top).matches(address)) for address in missing)
        return routes if 2 * routes > len(missing) and 3 * routes >= paths else 0


# == Serving files =================================================================================

# The disk is another way to fetch: it gives the same Responses as the web, and a linker for files
# makes their links absolute, so the crawl needs to know next to nothing about files.

GITHUB_PAGES = word_set("""
    actions activity archive blame blob branches commit commits community compare contributors
    deployments discussions edit find fork forks graphs issues labels milestone milestones network
    new packages pkgs projects pull pulls pulse raw releases search security settings stargazers
    tags tree watchers wiki workflows
""")
DRIVE = r"(?i)(?:file:/*)?[a-z]:(?:[/\\]|%5C)"
ABSOLUTE = r"[a-zA-Z][-+.a-zA-Z0-9]*:|[/\\]{2}"
HOSTS_OWN = "/.netlify/", "/cdn-cgi/"  # The host answers these, with no file.
UNKNOWN_BASE = "unknown:"
TEMPLATE = r"\A---|\{[{%]|<%"  # In an HTML file among a site's sources.


class FileLinker(Linker):
    """Makes the links of HTML and CSS files absolute, as a static host would serve them."""

    def __init__(self, tree: Tree, root: str | None, site: Site | None) -> None:
        super().__init__()
        self.tree = tree
        self.root = root
        self.site = site
        self.has_routes = site is not None
        self.published = root  # The folder that --site-url stands for.

    def base_of(self, url: str, href: str | None) -> str:
        base = self.tree.published_url(url) or url
        try:
            other = self.link_of(href, base) if href else ""
        except NoRequest as verdict:
            return UNKNOWN_BASE if verdict.flag is Flag.UNROOTED else base
        if is_file(other):
            return self.base_of(other, None)
        return other if is_web(other) else base

    def link_of(self, address: str, base: str, encoding: str = "utf-8") -> str:
        is_written_in_full = compiled(ABSOLUTE).match(address)
        if address.count("/") > DEEPEST_LINK and not is_written_in_full:
            raise NoRequest(Flag.MALFORMED)
        if not (is_written_in_full or is_web(base)):
            return self.link_of_path(address, base)
        if compiled(DRIVE).match(address):
            raise NoRequest(Flag.OUTSIDE, opaque(address))
        url = super().link_of(address, base if is_web(base) else "https://-/", encoding)
        if not (self.published and self.tree.site_url):
            return url
        if (path := under(url, self.tree.site_url)) is not None:
            if path.count("/") > DEEPEST_LINK:
                raise NoRequest(Flag.MALFORMED)
            if self.site:
                return self.link_of_path("/" + path, base)
            return respelled(self.published + path)
        # Paths on this host outside --site-url belong to other sites. But if such a path names one
        # of our files, the link surely meant that file and lacks the site's prefix, so it is dead.
        path = path_of(url)[1:] if origin_of(url) == origin_of(self.tree.site_url) else ""
        if path and not is_written_in_full and self.tree.serves(respelled(self.published + path)):
            raise NoRequest(Flag.OUTSIDE, url)
        return url

    def link_of_path(self, address: str, base: str) -> str:
        """On a host, `..` stops at the root."""
        if is_file(base) and base.endswith("/") and PLAIN_PATH.fullmatch(address):
            return base + address
        is_rooted = address.startswith(("/", "\\"))
        if is_rooted and self.site:
            return self.site.find(respelled(address), base)
        if not is_file(base) or (is_rooted and not self.root):
            raise NoRequest(Flag.UNROOTED)
        top = self.root if self.root and (is_rooted or base.startswith(self.root)) else "/"
        return path_below(top, address, base)


def path_below(top: str, address: str, base: str) -> str:
    """Resolve an address in the file `base`, where the directory `top` is the root."""
    path = from_root(address, base[len(top) - 1 :]).partition("?")[0]
    return respelled(top + parse_path(path)[1:])


class MarkdownLinker(FileLinker):
    """Makes links absolute as GitHub does, and in a site's sources as routes too."""

    def __init__(self, tree: Tree, root: str | None, site: Site | None) -> None:
        super().__init__(tree, root, site)
        self.published = tree.published_root()

    def base_of(self, url: str, href: str | None) -> str:
        return url

    def link_of_path(self, address: str, base: str) -> str:
        if address.startswith("/"):
            if self.site:
                return self.site.find(self.route_in(address), base)
            if not self.root:
                raise NoRequest(Flag.UNROOTED)
            address, base = "." + address, self.root
        link = path_below("/", address, base)
        if self.tree.has_file(link) and ".." not in address:
            return link
        work_tree = self.tree.work_tree(directory_of(base))
        top = work_tree or self.root
        is_inside = not work_tree or (link + "/").startswith(work_tree)
        if self.site and not (is_inside and self.tree.has_file(link)):
            return self.find_in_site(self.site, address, base, link)
        if top and ".." in address and self.is_githubs_own(address, base, top):
            raise NoRequest(Flag.GITHUB)
        if not is_inside:
            raise NoRequest(Flag.OUTSIDE, link)
        return self.page_of_folder(link) if self.tree.has_folder(link) else link

    def route_in(self, address: str) -> str:
        route = quote(unquote_to_bytes(address.partition("?")[0]), safe="/:") or "./"
        return compiled("^%40").sub("@", route)  # There it begins an alias, as in @site/.

    def find_in_site(self, site: Site, address: str, page: str, link: str) -> str:
        """Find a route's file. Failing that, accept a folder without pages, as GitHub lists it."""
        try:
            return site.find(self.route_in(address), page)
        except NoRequest:
            names = self.tree.names_in(link.rstrip("/") + "/")
            if names and not any(map(compiled(PAGE_ENDING).search, names)):
                raise NoRequest(Flag.FOLDER, link) from None
            raise

    def page_of_folder(self, link: str) -> str:
        """GitHub shows a folder's README below the list of its files."""
        folder = link.rstrip("/") + "/"
        readmes = sorted(name for name in self.tree.names_in(folder) if name.lower() == "readme.md")
        files = (folder + name for name in (*readmes, *INDEX_FILES))
        if file := next(filter(self.tree.has_file, files), None):
            return file
        raise NoRequest(Flag.FOLDER, link)

    def is_githubs_own(self, address: str, base: str, top: str) -> bool:
        """Say whether a link climbs out of blob/BRANCH/, as ../../issues and ../main/LICENSE do."""
        shown_at = "/blob/%/" + base[len(top) :]
        first, _, rest = path_below("/", address, shown_at)[1:].partition("/")
        branch = rest.partition("/")[0]
        if first != "blob":
            return first in GITHUB_PAGES or not first
        return branch != "%25" and ("blob/" in address or self.has_branch(top, unquote(branch)))

    @memoised
    def has_branch(self, top: str, name: str) -> bool:
        refs = f"refs/heads/{name}", f"refs/remotes/*/{name}"
        with contextlib.suppress(GitError):
            return bool(name and run_git(top, "for-each-ref", *refs))
        return False


class RedirectRule(NamedTuple):
    pattern: str
    target: str
    status: int
    is_forced: bool  # It holds even where there is a file.
    has_conditions: bool  # It depends on the query, or on who is asking.


class Redirects:
    """The rules of a `_redirects` file, as Netlify and Cloudflare Pages read it."""

    def __init__(self, path: str) -> None:
        # Each rule has its line number, and is filed under the literal start and end of its path.
        self.by_ends: dict[tuple[str, str], list[tuple[int, RedirectRule]]] = defaultdict(list)
        text = read_text(path, "redirects file") if os.path.isfile(path) else ""
        for number, line in enumerate(text.split("\n")):
            source, *fields = list(itertools.takewhile(lambda f: f[0] != "#", line.split())) or [""]
            targets = [field for field in fields if field.startswith(("/", *WEB))]
            if source.startswith("/") and targets:
                self.add(number, unquote(source).rstrip("/"), targets[0], fields)

    def add(self, number: int, source: str, target: str, fields: list[str]) -> None:
        pattern = re.sub(r"/:(\w+)", r"/(?P<p_\1>[^/]+)", re.escape(source))
        pattern = re.sub(r"(/?)\\\*$", r"(?:\1(?P<p_splat>.*))?", pattern)
        statuses = [field for field in fields if compiled(r"\d{3}!?").fullmatch(field)]
        # Netlify's default is 301 and Cloudflare's is 302, so we do not assume a permanent move.
        status = statuses[0] if statuses else "302"
        has_conditions = len(fields) > 1 + len(statuses)
        rule = RedirectRule(pattern, target, int(status[:3]), status.endswith("!"), has_conditions)
        start = compiled(r"/(?::\w.*|[^/]*\*)$").sub("", source)
        end = "" if compiled(r"^:\w|\*$").search(name_of(source)) else name_of(source)
        self.by_ends[start, end].append((number, rule))

    def rule_for(self, path: str) -> RedirectRule | None:
        """Return the first rule that matches, with its target filled in."""
        path = unquote(path).rstrip("/")
        starts = [path, *(folder[:-1] for folder in folders_above(path))] if self.by_ends else []
        keys = itertools.product(starts, {name_of(path), ""})
        for _, rule in sorted(entry for key in keys for entry in self.by_ends.get(key, ())):
            with contextlib.suppress(re.error):  # It names one placeholder twice.
                if match := compiled(rule.pattern).fullmatch(path):
                    target = rule.target
                    for name, value in match.groupdict("").items():
                        target = target.replace(":" + name.removeprefix("p_"), quote(value))
                    return rule._replace(target=target)
        return None


class FileServer:
    """Answers Jobs from the disk."""

    def __init__(self, tree: Tree, reader: PageReader) -> None:
        self.tree = tree
        self.reader = reader
        self.sites = Sites(tree)
        self.file_linker = functools.cache(functools.partial(FileLinker, tree))
        self.markdown_linker = functools.cache(functools.partial(MarkdownLinker, tree))
        self.redirects = functools.cache(lambda root: Redirects(file_path(root) + "_redirects"))

    def answer(self, job: Job) -> Response:
        try:
            file = self.tree.locate(job.url)
            if response := self.redirect(job.url, file):
                return response
            if file != job.url:  # An index file or a pretty URL is served without a redirect.
                return Response(200, file) if file else Response(404)
            if not os.path.isfile(file_path(file)):
                return Response(404, detail="a dangling link or a special file")
            return self.read(job)
        except OSError as error:
            return Response(403, detail=error.strerror or "")

    def redirect(self, link: str, file: str | None) -> Response | None:
        root = self.tree.site_root(link)
        if not (root and link.startswith(root)) or file_kind(link) in MARKDOWN_KINDS:
            return None
        path = link[len(root) - 1 :]
        rule = self.redirects(root).rule_for(path)
        if file and not (rule and rule.is_forced):
            return None
        if path.startswith(HOSTS_OWN) or (rule and rule.has_conditions):
            return Response(error="host-rule")
        if not rule:
            return None
        if rule.status >= 400:
            return Response(rule.status)
        if rule.status == 200 and rule.pattern.startswith("(") and "splat" not in rule.target:
            # A catch-all rule serves the same page for every address, so its 200 proves nothing.
            return None if is_asset(link) else Response(200, error="soft-404")
        (location,), flags = self.file_linker(root, None).join([rule.target], root)
        return Response(error="bad-url") if flags else Response(rule.status, location)

    def body_of(self, file: str) -> Body:
        """Return how a file is read."""
        tree, is_sitemap = self.tree, file.endswith(SITEMAP_ENDINGS)
        kind = "sitemap" if is_sitemap else file_kind(file) or "prose"
        site = None if is_sitemap else self.sites.site_for(file)
        if kind in MARKDOWN_KINDS:
            is_source = bool(site) or ending_of(file) in ("qmd", "rmd")
        else:
            is_source = bool(site and kind == "html" and compiled(TEMPLATE).search(text_in(file)))
        linkers = self.markdown_linker if is_source or kind in MARKDOWN_KINDS else self.file_linker
        return Body(
            kind,
            file,
            linkers(tree.root_of(file), site),
            is_source=is_source,
            is_secure=(tree.site_url or "").startswith("https"),
            new_lines=tree.new_lines_in(file),
            packages=self.packages_for(parent_of(file)) if kind == "css" else (),
        )

    @memoised
    def packages_for(self, folder: str) -> set[str]:
        """Return the dependencies of each package.json in or above a folder."""
        named = re.findall(
            r'"([-\w.]+)"\s*:\s*"(?:[\^~\d*]|\w+:)', text_in(folder + "package.json")
        )
        return {*named, *(self.packages_for(parent_of(folder)) if folder != "/" else ())}

    def read(self, job: Job) -> Response:
        url = job.url
        is_sitemap = url.endswith(SITEMAP_ENDINGS)
        is_document = is_sitemap or file_kind(url) or url in self.tree.targets
        level = READ_SITEMAP if is_sitemap else READ_PAGE
        if not is_document or job.read < level:
            if not os.access(file_path(url), os.R_OK):
                return Response(403, detail="Permission denied")
            return Response(200, covers=level - 1 if is_document else READ_TEXT)
        body = self.body_of(url)
        with open(file_path(url), "rb", buffering=0) as file:
            page = self.reader.read(body, iter(functools.partial(file.read, CHUNK), b""), job)
        site = body.linker.site if isinstance(body.linker, MarkdownLinker) else None
        if page and site and body.kind in MARKDOWN_KINDS:
            page = site.with_labels(page, url)
        return Response(200, page=page)


# == Writing =======================================================================================


def is_special(path: str) -> bool:
    """A device or a pipe, such as /dev/stdout, is written to and never replaced."""
    is_stream = path.startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_stream or (os.path.exists(path) and not os.path.isfile(path))


@contextlib.contextmanager
def scratch_file(directory: str) -> Iterator[str]:
    path = os.path.join(directory, f".linkcheck-{os.urandom(8).hex()}.tmp")
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            os.remove(path)


def check_writable(path: str) -> None:
    with failing_as(f"cannot write {path}"):
        if os.path.isdir(path) or not os.path.basename(path):
            raise OSError(errno.EISDIR, "it is a directory")
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
        if not is_special(path):
            with scratch_file(os.path.dirname(os.path.realpath(path))) as probe:
                open(probe, "xb").close()


def replace_file(scratch: str, path: str) -> None:
    """Put a finished file in place. It takes an older one's place only once it is on the disk."""
    if os.path.exists(path):
        with open(scratch, "r+b") as file:
            os.fsync(file.fileno())
        os.chmod(scratch, os.stat(path).st_mode & 0o777)
    os.replace(scratch, path)


def write_whole(path: str, data: bytes) -> None:
    real_path = os.path.realpath(path)
    with failing_as(f"cannot write {path}"), scratch_file(os.path.dirname(real_path)) as scratch:
        special = is_special(path)
        with open(path if special else scratch, "ab") as file:
            file.write(data)
        if not special:
            replace_file(scratch, real_path)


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
            begins_here = found == start or before in SPACE + "\"'(,=;<"
            ends_here = found + len(spelled) == end or after in SPACE + "\"'),>&"
            if begins_here and ends_here:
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

# A saved file's name depends on its URL alone, so any name that could collide gets a hash added.
# A file stays as it is only if it has an extension, and a directory only if it has none, so the two
# never clash. A name with a capital letter always gets the hash, as some disks ignore letter case.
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
    """Return the names of the directories and the file that are this URL's and no other's."""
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

    Files are first saved to a staging folder. They are moved into place at the end, when it is
    known that none is a "not found" page sent with status 200, or due to an outage or a lost login.

    With --convert-links, pages and stylesheets are saved among the ORIGINALS, and converted from
    there. So a page that has not changed need not be fetched again when its links must change.
    """

    def __init__(self, directory: str, options: Options) -> None:
        self.directory = directory
        self.cleans = options.clean
        self.converts = options.convert_links
        self.kinds = (*PAGE_KINDS, None) if self.converts else (None,)
        own = os.path.join(directory, ".linkcheck")
        self.scratch = os.path.join(own, "unfinished")
        self.staging = os.path.join(own, "staged")
        self.state = os.path.join(own, "state.db")
        self.saved: Collection[str] = ()  # The URLs that this run has put in place.

    def failing(self) -> contextlib.AbstractContextManager[None]:
        return failing_as(f"cannot write to the mirror {self.directory}")

    def create(self) -> None:
        with self.failing():
            os.makedirs(self.scratch, exist_ok=True)
        check_writable(os.path.join(self.scratch, "probe"))

    def path(self, top: str, url: str, kind: str | None) -> str:
        if self.converts and kind in PAGE_KINDS:
            return long_path(top, *ORIGINALS, *browsable_path(url, kind))
        return long_path(top, *mirror_path(url))

    def aliases(self, url: str) -> list[str]:
        """Return the URLs under whose names a URL's file may be kept, the right one first.

        Scripts ask for `dir/index.html` by name, so it gets the plain name that `dir/` has, unless
        the mirror needs that for `dir/` itself.
        """
        if not url.endswith("/index.html") or "?" in url:
            return [url]
        folder = directory_of(url)
        return [url, folder] if folder in self.saved else [folder, url]

    def find(self, url: str, length: int | None) -> tuple[str, str | None] | None:
        """Return the path and the kind of a URL's file, if there is one of this length."""
        places = [(self.staging, url), *((self.directory, alias) for alias in self.aliases(url))]
        for (top, alias), kind in itertools.product(places, self.kinds):
            path = self.path(top, alias, kind)
            if os.path.isfile(path) and os.path.getsize(path) == length:
                return path, kind
        return None

    def save(self, url: str, kind: str | None, content_type: str, chunks: Iterable[bytes]) -> int:
        if self.cleans and kind in ("html", "xhtml"):
            chunks = [cleaned(b"".join(chunks), content_type)]
        if self.converts and kind in PAGE_KINDS:
            # No header tells a browser the charset of a file, but a byte order mark does.
            data = b"".join(chunks)
            text = text_of(data, charset_of(data[:CHUNK], content_type, kind))
            chunks = [text.encode("utf-8-sig", "replace")]
        return self.write(self.path(self.staging, url, kind), chunks)

    def write(self, path: str, chunks: Iterable[bytes]) -> int:
        """Store a whole body, and return its size."""
        with self.failing(), scratch_file(self.scratch) as scratch:
            with open(scratch, "xb") as file:
                length = sum(map(file.write, chunks))
            move_if_changed(scratch, path)
        return length

    def commit(self, files: Collection[tuple[str, int]]) -> None:
        """Put in place the files of these URLs and lengths.

        A URL that was fetched with and without a cookie may have two lengths, and the file of one.
        """
        self.saved = {url for url, _ in files}
        with self.failing():
            # `dir/index.html` goes before `dir/`, as it may have to make way for it.
            for url, length in sorted(files, reverse=True):
                if not (found := self.find(url, length)):
                    continue
                path, kind = found
                place = self.path(self.directory, self.aliases(url)[0], kind)
                if path.startswith(long_path(self.staging)):
                    move_if_changed(path, place)
                elif path != place:
                    with open(path, "rb") as file:
                        self.write(place, file)

    def discard(self, folder: str) -> None:
        """Empty the staging or the scratch folder."""
        import shutil

        shutil.rmtree(long_path(folder), ignore_errors=True)
        with self.failing():
            os.makedirs(folder, exist_ok=True)


def long_path(*names: str) -> str:
    """Without this prefix, Windows stops at 260 characters."""
    path = os.path.abspath(os.path.join(*names))
    return "\\\\?\\" + path if os.name == "nt" and not path.startswith("\\") else path


def move_if_changed(new: str, path: str) -> None:
    import filecmp

    if not (os.path.isfile(path) and filecmp.cmp(new, path, shallow=False)):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        replace_file(new, path)


# With these attributes a browser refuses a file that was changed or is on disk, so we remove them.
ONLINE_ATTRIBUTES = "integrity", "crossorigin"


class Converter:
    """Makes a mirror's pages lead to its files, and to the live site for what was not saved."""

    def __init__(self, mirror: Mirror, ends: Mapping[str, str], linker: Linker) -> None:
        self.mirror = mirror
        self.ends = ends  # Where each URL's redirects end, with any fragment of their own.
        self.linker = linker
        self.address_from = functools.lru_cache(maxsize=1 << 16)(self.address_of)

    @memoised
    def saved_as(self, url: str) -> tuple[str | None, str | None]:
        """Return the path of a URL's file within the mirror, and its kind if it is converted."""
        mirror = self.mirror
        for alias, kind in itertools.product(mirror.aliases(url), mirror.kinds):
            if os.path.isfile(mirror.path(mirror.directory, alias, kind)):
                return "/".join(browsable_path(alias, kind) if kind else mirror_path(alias)), kind
        return None, None

    def run(self, is_complete: bool) -> None:
        """Convert the saved pages. An incomplete run lacks redirects, so it keeps old copies."""
        for url in {end.partition("#")[0] for end in self.ends.values()}:
            path, kind = self.saved_as(url)
            browsable = long_path(self.mirror.directory, path or "")
            if path and kind and (is_complete or not os.path.exists(browsable)):
                original = long_path(self.mirror.directory, *ORIGINALS, path)
                text = self.converted(read_text(original, "mirrored file"), url, path, kind)
                self.mirror.write(browsable, [text.encode("utf-8-sig")])

    def converted(self, text: str, url: str, path: str, kind: str) -> str:
        links = EXTRACTORS[kind]([text], Body(kind, url, self.linker))
        absolute, _ = self.linker.join(links.values, url, links.base)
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
    def unless_online(attribute: re.Match[str]) -> str:
        names = ("href",) if tag == "base" else ONLINE_ATTRIBUTES
        return " " if attribute[1].lower() in names else attribute[0]

    edits = []
    for tag, start, end, *_ in Scanner().markup_in(text):
        if tag in ("base", *LINK_ATTRIBUTES):
            edits.append((start, end, edited_attributes(text[start:end], unless_online)))
    return edited(text, edits)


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

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.name, self.domain.lstrip("."), self.path.rstrip("/")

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
    """The cookies that the user gave or --login got, and those that a start page renewed."""

    def __init__(self, cookies: Iterable[Cookie] = ()) -> None:
        self.by_domain: dict[str, list[Cookie]] = {}  # So that other sites' cookies cost nothing.
        self.renewed: list[Cookie] = []
        self.add(cookies)

    def add(self, cookies: Iterable[Cookie]) -> None:
        for cookie in cookies:
            self.by_domain.setdefault(cookie.domain, []).append(cookie)

    def renew(self, cookies: Iterable[Cookie]) -> None:
        """Keep what a start page set, since sending the old cookies again can look like theft.

        A deletion only ends the renewal, as the cookie that the user gave may be the login.
        """
        latest = {cookie.identity: cookie for cookie in (*self.renewed, *cookies)}
        self.renewed = [cookie for cookie in latest.values() if cookie.value]

    def header_for(self, url: str, newer: Sequence[Cookie] = ()) -> str:
        """Return the Cookie header for a URL. A newer cookie replaces one of the same identity."""
        if not (self.by_domain or newer) or not is_web(url):
            return ""
        domains = reversed(cookie_domains(endpoint_of(url)[0]))
        given = [cookie for domain in domains for cookie in self.by_domain.get(domain, ())]
        latest = {cookie.identity: cookie for cookie in (*given, *newer) if cookie.goes_to(url)}
        ordered = sorted(latest.values(), key=lambda cookie: -len(cookie.path))
        return "; ".join(f"{c.name}={c.value}" for c in ordered if c.value is not None)

    def added_to(self, job: Job, from_redirects: Sequence[Cookie]) -> Job:
        """Return a job with its cookies, given those that the earlier hops of its link set."""
        given = self.header_for(job.url)
        # Renewed cookies go only to URLs that get the user's own, as only there are links that may
        # change something held back. A start URL never gets them, so it is always the same request.
        renewed = self.renewed if given and not job.is_start else []
        if not (renewed or from_redirects):
            return job._replace(cookie=given) if given else job
        cookie = self.header_for(job.url, [*renewed, *from_redirects])
        is_new = cookie != self.header_for(job.url, renewed)
        return job._replace(cookie=cookie, has_new_cookie=is_new)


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


def netrc_path() -> str:
    paths = [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]
    return next(filter(os.path.isfile, map(os.path.expanduser, paths)), "")


def read_netrc() -> dict[str, list[dict[str, str]]]:
    """Return the `machine` entries of the user's netrc file.

    Python's netrc module rejects some files that curl reads, and its errors may quote a password.
    """
    path = netrc_path()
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
            entry = {}  # Discard a `default` entry, as its password would go to every host.
    return machines


def as_typed(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def basic(username: str, password: str) -> str:
    return "Basic " + base64.b64encode(as_typed(f"{username}:{password}")).decode()


class Access:
    """Knows what each origin is sent. Secrets go only to the origins that the user named."""

    def __init__(self, options: Options, targets: Targets) -> None:
        self.options = options
        self.logins = targets.logins
        self.start_origins = set(map(origin_of, targets.links))
        self.login_url = parse_url(options.login, "--login") if options.login else ""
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
        headers = joined_headers(general) | joined_headers(section) | joined_headers(overrides)
        values["header"] = tuple(headers.items())
        plain = origin.replace("https:", "http:", 1)
        if login := self.logins.get(origin) or self.logins.get(plain):
            values.update(username=login[0], password=login[1] or values.get("password"))
        may_log_in = named or "username" in section
        entries = self.netrc.get(endpoint_of(origin + "/")[0], []) if may_log_in else []
        fitting = (each for each in entries if values.get("username") in (None, each.get("login")))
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
    login_and_host = r"(?i)(?:http://)?(?:([^:]*)(?::(?!//)(.*))?@)?([^/]+)/?"
    match = re.fullmatch(login_and_host, os.environ[name])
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
FOREVER = 1e6  # Seconds. Some systems refuse a much longer time-out.
MOST_LOOKUPS = 64  # At once. A home router drops the rest.
STATUS_LINE = re.compile(rb"HTTP/(\d(?:\.\d)?) +([1-9]\d\d)\b")
NETWORK_ERRORS = OSError, http.client.HTTPException, zlib.error
EXHAUSTED = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS

UNKNOWN_ROOT, UNKNOWN_ISSUER = 19, 20  # OpenSSL's codes for a certificate that it cannot trace.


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
        return tls_failure(error, detail)
    if isinstance(error, OSError):
        if error.errno in EXHAUSTED:
            raise Exhausted(detail)
        reset = isinstance(error, ConnectionError) and not isinstance(error, ConnectionRefusedError)
        return Unreadable("connect", detail or "closed without an answer", reset)
    if isinstance(error, http.client.IncompleteRead):
        return Unreadable("protocol", "the answer was cut off", transient=True)
    what = "compressed body" if isinstance(error, zlib.error) else "HTTP answer"
    return Unreadable("protocol", f"malformed {what}")


def tls_failure(error: Exception, detail: str) -> Unreadable:
    code = getattr(error, "verify_code", None)
    if code in (UNKNOWN_ROOT, UNKNOWN_ISSUER) and not has_root_certificates():
        advice = "this Python has no root certificates; install them, or give --ca-file"
        return Unreadable("tls", advice)
    said = getattr(error, "verify_message", None) or getattr(error, "reason", None) or ""
    reason = "issuer" if code == UNKNOWN_ISSUER else "tls"
    was_cut_off = "EOF" in type(error).__name__
    return Unreadable(reason, said.replace("_", " ").lower() or detail, transient=was_cut_off)


def deadline_in(seconds: float) -> float:
    """Return when a request must end. A socket's own time-out would let a drip go on for ever."""
    return time.monotonic() + min(seconds or FOREVER, FOREVER)


def time_left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left


def idle_time() -> float:
    """A clock that stops while we compute. Threads that parse large pages hold up the others, and
    that must not be taken for a queue at the server.
    """
    return time.monotonic() - time.process_time()


class TimedSocket(io.RawIOBase):
    """A socket, as far as http.client uses one, on which every wait has the deadline."""

    def __init__(self, raw: socket.socket, deadline: float) -> None:
        self.raw = raw
        self.deadline = deadline

    def timed(self) -> socket.socket:
        left = time_left(self.deadline)
        # settimeout releases the GIL, so skip it if the time-out is within 20 ms already.
        if abs(left - (self.raw.gettimeout() or -1)) > 0.02:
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
            text = line.decode("latin-1").replace("\0", " ").rstrip(SPACE)  # As RFC 9110 allows.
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
        """Of repeated headers the first counts, but the last gives the type. Policies add up."""
        values = self.fields.get(name, [""])
        if name in ("content-security-policy", "x-robots-tag"):
            return ", ".join(values)
        return values[-1 if name == "content-type" else 0]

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
        """Discard what is left of a short body, and say whether the connection can be reused."""
        if self.will_close or (self.length or 0) > CHUNK:
            return False
        if self.length != 0:
            self.sock.deadline = deadline_in(0.1)
            with contextlib.suppress(Unreadable, *NETWORK_ERRORS):
                deque(limited(self.chunks(), CHUNK), maxlen=0)
        return self.length == 0


Address = tuple[int, Any]  # A socket family, and what to connect to.


class Dialer:
    """Looks names up and opens sockets, in such a way that a run can be stopped at once."""

    def __init__(self) -> None:
        self.lookups: dict[str, Future[list[Address]]] = {}
        self.turns = threading.Semaphore(MOST_LOOKUPS)
        self.sockets: set[TimedSocket] = set()
        self.aborted = False

    def addresses(self, host: str, deadline: float) -> list[Address]:
        """Look each name up once, in a thread of its own, because a look-up has no time-out."""
        new: Future[list[Address]] = Future()
        lookup = self.lookups.setdefault(host, new)
        if lookup is new and re.fullmatch(r"[\d.]+|.*:.*", host):  # An address takes no time.
            self.look_up(host, lookup)
        elif lookup is new:
            try:
                threading.Thread(target=self.look_up, args=(host, lookup), daemon=True).start()
            except RuntimeError:  # No thread is to be had.
                self.look_up(host, lookup)
        if not wait([lookup], time_left(deadline)).done:
            raise TimeoutError
        return lookup.result()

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

    def dial(self, host: str, port: int, deadline: float) -> TimedSocket:
        addresses = self.addresses(host.strip("[]"), deadline)
        *others, last = candidates = list(addresses)
        for candidate in others:
            # An address that leads nowhere, as IPv6 often does, must leave time for the others.
            share = deadline_in(min(time_left(deadline), 30) / min(len(candidates), 3))
            with contextlib.suppress(OSError):
                sock = self.open(candidate, port, share)
                sock.deadline = deadline
                return sock
            addresses[:] = [*(other for other in addresses if other != candidate), candidate]
        return self.open(last, port, deadline)

    def open(self, address: Address, port: int, deadline: float) -> TimedSocket:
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
        for lookup in list(self.lookups.values()):
            with contextlib.suppress(InvalidStateError):
                lookup.set_exception(ConnectionAbortedError())
        for sock in list(self.sockets):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock.raw, socket.SHUT_RDWR)

    def close(self) -> None:
        for sock in list(self.sockets):
            self.hang_up(sock)


class TimedRequest(urllib.request.Request):
    def __init__(self, job: Job, method: str, headers: dict[str, str], deadline: float) -> None:
        super().__init__(job.url, job.form and job.form[1], origin_req_host="", method=method)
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
        # The `idle_time` since which it has been the server's turn. Connecting does not count, as
        # the kernel answers that, and a busy link that loses a packet there costs a whole second.
        self.asked_at = 0.0

    def establish(self, deadline: float, context: ssl.SSLContext | None) -> None:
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
        self.asked_at = idle_time()
        self._create_connection = lambda *_: sock  # The library's own hook for tests.
        try:
            self.connect()
        except OSError as error:
            refusal = re.match(r"Tunnel connection failed: (\d+)", str(error))
            raise proxy_refusal(int(refusal[1])) if refusal else error from None
        if context:
            name = host.strip("[].").encode()
            sock.raw = context.wrap_socket(sock.raw, False, False, server_hostname=name)
            sock.timed().do_handshake()  # type: ignore[attr-defined]

    def exchange(self, request: TimedRequest) -> HttpResponse:
        target, headers = request.selector, request.headers
        is_forwarded = self.proxy and request.type == "http"
        if self.proxy and is_forwarded:
            target, headers = request.full_url, {**headers, **self.proxy.headers}
        self.sock.deadline = request.deadline
        self.asked_at = idle_time()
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
    # A proxy's 403 or 407 says nothing about the link, so both give reasons that are unverified.
    reason = {403: "refused", 407: "offline"}.get(status, "connect")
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
        self.waiting: dict[int, Connection] = {}  # For each thread that waits for an answer.

    def http_open(self, request: TimedRequest) -> HttpResponse:
        try:
            return self.send(request)
        except BaseException:
            if connection := self.waiting.get(threading.get_ident()):
                connection.hang_up()
            raise
        finally:
            self.waiting.pop(threading.get_ident(), None)

    https_open = http_open

    def wait_of(self, thread: int) -> Timing | None:
        """Return how long the server has kept a thread waiting, if it still does."""
        connection = self.waiting.get(thread)
        if not (connection and connection.asked_at):
            return None
        return Timing(idle_time() - connection.asked_at, is_reused=connection.idle_since > 0)

    def send(self, request: TimedRequest) -> HttpResponse:
        if connection := self.take_idle(request):
            self.waiting[threading.get_ident()] = connection
            # The server may have given up on this connection. A real fault will show again.
            with contextlib.suppress(*NETWORK_ERRORS):
                response = connection.exchange(request)
                if response.status != 408:
                    return response
            connection.hang_up()
        time_left(request.deadline)  # After a time-out there is no time for another connection.
        self.make_room()
        context, options = None, self.access.options_for(request.origin)
        if request.type == "https":
            with self.tls_lock:  # A context takes some 30 ms to make.
                context = self.tls_context(options.ca_file, options.client_cert, options.insecure)
        connection = Connection(request.origin, self.proxy_for(request.origin), self.dialer)
        self.waiting[threading.get_ident()] = connection
        connection.establish(request.deadline, context)
        return connection.exchange(request)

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
    """What a run knows before its first request, in a form that can be sent to a helper process."""

    options: Options
    access: Access
    tree: Tree
    display: Display
    start_urls: Sequence[str]
    start_files: Sequence[str]
    mirror: Mirror | None
    keeps_markup: bool  # The tags and texts of links are most of a crawl's memory.


def web_linker(setup: Setup) -> Linker:
    """With --site-url and no files, the start URL is a preview of the published site."""
    site_url = setup.tree.site_url
    if not site_url or setup.tree.targets:
        return Linker()
    start_url = setup.start_urls[0]
    same_path = origin_of(start_url) + path_of(site_url)
    is_on_same_path = under(start_url, same_path) is not None
    return Linker(site_url, same_path if is_on_same_path else directory_of(start_url))


def method_for(job: Job, options: Options) -> str:
    if job.form:
        return "POST"
    return "HEAD" if job.peek and options.method == "head" else "GET"


def needs_whole(job: Job, response: Response, options: Options) -> bool:
    """Say whether a peek has left its question open. Only a GET may declare a link dead."""
    if (response.status or 999) < 300 or response.status == 304:
        return not response.answers(job)
    is_busy = response.transient or response.status in (429, 503)
    is_clear = response.location or is_busy or response.status in (404, 410)
    return options.method == "head" or not is_clear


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


def is_ready_made(reply: HttpResponse) -> bool:
    """A cache tells an answer's age, and a file server gives both of the validators."""
    return "age" in reply.fields or ("etag" in reply.fields and "last-modified" in reply.fields)


def location_of(reply: HttpResponse, url: str) -> str:
    if "location" not in reply.fields:
        raise Unreadable("protocol", f"a {reply.status} redirect that names no Location")
    value = reply.field("location").encode("latin-1").decode("ascii", "surrogateescape")
    address, mark, fragment = trim(value).partition("#")
    try:  # Bytes are sent back as they came, but a host's name has to be text.
        address = address.encode("ascii", "surrogateescape").decode()
    except UnicodeDecodeError:
        address = escape(address, UNSAFE)
    if not (link := resolve(address, url)):
        raise Unreadable("bad-url", f"it redirects to {opaque(address)}")
    return link + mark + escape(fragment, UNSAFE_IN_FRAGMENT)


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
        # A second change within this second would keep the same date, and the same ETag if that is
        # made from the date. Neither could then reveal the change, so neither is used.
        tag, modified = "" if f"{int(parse_date(modified) or 0):x}" in tag else tag, ""
    name, value = ("If-None-Match", tag) if tag else ("If-Modified-Since", modified)
    return (name, value) if value and value.isprintable() else None


def unpacked(reply: HttpResponse, patience: float = 0, archive: bool = False) -> Iterator[bytes]:
    """Yield a body. With `patience`, the deadline only bounds silence, to that many seconds."""
    sock, chunks = reply.sock, reply.chunks()
    # Servers label an archive's own compression as if they had added it.
    codings = [] if archive else reply.listed("content-encoding")
    for coding in reversed(codings[:4]):
        if coding in ("gzip", "x-gzip", "deflate"):
            chunks = inflated(chunks)
        elif coding in ("br", "zstd", "compress"):
            raise Unreadable("encoding", f"the body came as {coding}, which was not asked for")
    try:
        for chunk in chunks:
            # The time that we take over a chunk is not the server's.
            left = patience or sock.deadline - time.monotonic()
            yield chunk
            sock.deadline = time.monotonic() + left
    except NETWORK_ERRORS as error:
        raise failure(error) from None


def is_challenge(reply: HttpResponse) -> bool:
    """Say whether an answer is a test for browsers, which says nothing about the link."""
    if reply.status not in (202, 403, 405, 429, 503):
        return False
    if any(map(reply.field, CHALLENGE_HEADERS)):
        return True
    with contextlib.suppress(Unreadable):
        head, _ = split_head(unpacked(reply) if reply.status == 503 else (), 1 << 14)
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
        method, headers = method_for(job, self.options), self.headers_of(job)
        # Ask for one byte, since a connection cannot be reused if a large body is left unread.
        if job.peek and method == "GET":
            headers.update({"Range": "bytes=0-0", "Accept-Encoding": "identity"})
        request = TimedRequest(job, method, headers, deadline_in(self.options.timeout))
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
        if job.form:  # Frameworks refuse a form that does not say where it is from.
            origin = origin_of(job.url)
            headers.update({"Content-Type": job.form[0], "Origin": origin, "Referer": origin + "/"})
        return headers

    def describe(self, reply: HttpResponse, job: Job) -> Response:
        status = reply.status
        keeps_cookies = status in REDIRECTS or job.is_test or (job.is_start and job.cookie)
        response = Response(
            200 if job.peek and status == 206 else status,
            timing=reply.timing,
            cookies=reply.fields.get("set-cookie", ()) if keeps_cookies else (),
            ready_made=is_ready_made(reply),
        )
        if status in REDIRECTS:
            return response._replace(location=location_of(reply, job.url))
        if is_challenge(reply):
            return response._replace(error="refused", detail="a bot challenge")
        # Some applications serve their sign-in form with 401 or 403.
        if status >= 300 and not (job.is_test and job.read == READ_TEXT):
            return response._replace(retry_after=retry_after(reply))
        kind, level = body_kind(job, reply.field("content-type"))
        is_whole = not job.peek or (status == 200 and not reply.is_bodiless)
        wanted = kind if job.read >= level and is_whole else None
        if status not in (200, 203):  # No other body is the whole file.
            job = job._replace(save=False)
        page, saved = self.take_body(reply, job, kind, wanted)
        return response._replace(
            page=page,
            covers=level - 1 if kind and not wanted else READ_TEXT,
            condition=condition_of(reply) if self.options.state or self.mirror else None,
            saved=saved,
        )

    def take_body(
        self, reply: HttpResponse, job: Job, kind: str | None, wanted: str | None
    ) -> tuple[Page | None, int | None]:
        """Return the page, if one is wanted, and the size of the file, if one is saved."""
        if not (wanted or job.save):
            return None, None
        content_type = reply.field("content-type")
        is_download = job.save and kind not in PAGE_KINDS
        is_archive = is_download and job.url.endswith((".gz", ".tgz", ".svgz"))
        patience = min(self.options.timeout, FOREVER) if is_download else 0
        chunks: Iterable[bytes] = unpacked(reply, patience, is_archive)
        if kind == "untyped":
            head, rest = split_head(chunks, 512)
            chunks = itertools.chain([head], rest)
            kind = "html" if looks_like_html(head) else None
            wanted = wanted and kind
        if job.save and (wanted or kind in PAGE_KINDS):  # It is gone through twice.
            chunks = list(limited(chunks, self.options.max_page_size))
        page = None
        if wanted:
            headers = {name: reply.field(name) for name in PAGE_HEADERS}
            is_made, is_secure = not is_ready_made(reply), job.url.startswith("https")
            body = Body(wanted, job.url, self.linker, headers, is_made, is_secure=is_secure)
            page = self.reader.read(body, chunks, job)
        if not (job.save and self.mirror):
            return page, None
        return page, self.mirror.save(job.url, kind, content_type, self.unless_aborted(chunks))

    def unless_aborted(self, body: Iterable[bytes]) -> Iterator[bytes]:
        """A body that ends with its connection looks whole when we are the ones who hung up."""
        yield from body
        if self.pool.dialer.aborted:
            raise Unreadable("connect", "aborted")


# == Workers =======================================================================================

# Jobs go out in batches, each for one host, and a thread makes a batch's requests one after the
# other. Extracting links is bound by the CPU, so a large run has helper processes, each with a
# thread pool of its own. They get their orders and send their answers as pickles through pipes.
# multiprocessing is no use here, because it would run the caller's main program again.

HELPER_FLAG = "--serve-as-helper"
MOST_HELPERS = 8
LONGEST_IDLE = 0.15  # Seconds for which a connection is kept unused, where it may hold up others.


class Progress(NamedTuple):
    batch: int
    answers: list[tuple[str, Response | None]]  # By job key. None hands a job back untried.
    finished: bool
    exhausted: bool = False  # The machine could not afford so many requests at once.
    waiting: Timing | None = None  # How long its current request has gone unanswered.


def drained(items: deque[Any]) -> Iterator[Any]:
    """Empty a deque that another thread may be taking from too."""
    with contextlib.suppress(IndexError):
        while True:
            yield items.popleft()


class Threads:
    """One process's thread pool."""

    def __init__(self, setup: Setup, send: Callable[[Progress | BaseException], None]) -> None:
        self.fetcher = Fetcher(setup)
        self.send = send
        self.for_web = ThreadPoolExecutor(setup.options.threads, "linkcheck")
        self.for_files = ThreadPoolExecutor(1, "linkcheck")  # More would only fight for the GIL.
        self.batches: dict[int, tuple[deque[Job], deque[tuple[str, Response]]]] = {}
        self.working: dict[int, int] = {}  # The thread that has each batch.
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
        self.working[batch] = threading.get_ident()
        try:
            for job in drained(jobs):
                response = self.fetcher.fetch(job)
                answers.append((job.key, response))
                may_be_overloaded = response.retryable or response.status == 403
                if may_be_overloaded or self.fetcher.pool.dialer.aborted:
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
            if batch not in self.batches:
                return
            jobs, answers = self.batches[batch]
            untried = [(job.key, None) for job in drained(jobs)]
            waiting = self.fetcher.pool.wait_of(self.working.get(batch, 0))
            if finished:
                del self.batches[batch], self.working[batch]
            self.send(Progress(batch, [*drained(answers), *untried], finished, exhausted, waiting))

    def unblock(self, batches: list[int], origins: set[str]) -> None:
        """Report on stalled batches, and hang up on the origins' idle connections.

        Many servers give each connection a worker, so an idle one keeps other requests waiting.
        """
        for batch in batches:
            self.report(batch)
        for origin in origins:
            self.fetcher.pool.drop_idle(origin, LONGEST_IDLE)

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
        # A new interpreter takes 0.1 s to start. Jobs wait for it only if --processes was given.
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
        """Pass on each message that follows the first, which says that the helper is ready."""

        def relay() -> None:
            for message in messages_from(self.answers):
                self.is_ready = True
                if message:
                    send(message)
            if self.is_ready:
                send(UsageError("a helper process has died; --processes 0 does without them"))

        relay_thread = threading.Thread(target=relay, daemon=True)
        relay_thread.start()
        self.relay = relay_thread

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


class Batch:
    """Jobs for one host that are out with a worker."""

    def __init__(self, jobs: list[Job]) -> None:
        self.origin = origin_of(jobs[0].url)
        self.jobs = {job.key: job for job in jobs}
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
        self.inbox: queue.SimpleQueue[Progress | BaseException] = queue.SimpleQueue()
        self.helpers: list[Helper] = []
        with contextlib.suppress(OSError, RuntimeError):  # With none to be had, threads will do.
            self.start_helpers(setup, helpers)
        self.threads = Threads(setup, self.inbox.put)
        self.batches: dict[int, tuple[Batch, Threads | Helper]] = {}
        self.numbers = itertools.count()
        self.loads: Counter[tuple[Threads | Helper, str]] = Counter()  # Batches, by origin.

    def start_helpers(self, setup: Setup, count: int) -> None:
        fork = self.owns_process and sys.platform == "linux"
        for _ in range(count):
            self.helpers.append(Helper(setup, self.helpers, fork))
        for helper in self.helpers:
            helper.listen(self.inbox.put)
        if sys.platform == "linux" and count == usable_cores():
            # A helper's threads take turns anyway, and do so faster on one core.
            for helper, core in zip(self.helpers, os.sched_getaffinity(0)):
                os.sched_setaffinity(helper.pid, {core})

    @property
    def ready(self) -> Sequence[Threads | Helper]:
        listened_to = (helper for helper in self.helpers if helper.relay)
        return [helper for helper in listened_to if helper.is_ready] or [self.threads]

    def submit(self, batch: Batch) -> None:
        """Each worker has its own connections, so spreading a host evenly keeps them few."""
        number, workers = next(self.numbers), deque(self.ready)
        workers.rotate(number)  # Those with equal loads take turns.
        worker = min(workers, key=lambda worker: self.loads[worker, batch.origin])
        self.batches[number] = batch, worker
        self.loads[worker, batch.origin] += 1
        worker.submit(number, list(batch.jobs.values()))

    def collect(self, timeout: float) -> Iterator[tuple[Batch, Progress]]:
        """Yield what has come in, waiting up to `timeout` for the first."""
        with contextlib.suppress(queue.Empty):
            message = self.inbox.get(timeout=timeout)
            while not isinstance(message, BaseException):
                batch, worker = self.batches[message.batch]
                if message.finished:
                    del self.batches[message.batch]
                    self.loads[worker, batch.origin] -= 1
                yield batch, message
                message = self.inbox.get_nowait()
            raise message

    def unblock(self, stalled: Collection[Batch], origins: set[str]) -> None:
        numbers = [number for number, (batch, _) in self.batches.items() if batch in stalled]
        for worker in {self.threads, *self.ready} if origins else ():
            worker.unblock(numbers, origins)

    def close(self) -> None:
        """The command leaves by os._exit, so only a caller of the API waits for the workers."""
        self.threads.close(wait=not self.owns_process)
        for helper in self.helpers:
            helper.close(wait=not self.owns_process)


# == Politeness ====================================================================================

# A site that is down may answer anything: a 500, a 404, a redirect, or a maintenance page with 200.
# So when several answers in a row look alike, the host is asked for a control: a page that it
# served earlier. If that now looks like them too, the site is down, and they are retracted.

SUSPICIOUS_STREAK = 4  # It doubles each time that the control proves the host sound.


def look_of(url: str, response: Response) -> Hashable:
    """Return what all the answers of an outage would have in common, or None if it is unknown."""
    page, status = response.page, response.status or 0
    if page and page.kind == "html":
        title = compiled(r"\d+").sub("", page.title)  # A notice's title may tell the time.
        return title, len(page.packed_places)
    if response.location:
        return response.location.partition("?")[0]
    may_be_notice = status == 200 and not (response.is_page or ending_of(url) in FILE_ENDINGS)
    return status if status >= 400 or may_be_notice else None


def is_live_page(job: Job, response: Response) -> bool:
    """Pictures and stylesheets may be served while the application is down."""
    return response.is_page and not is_asset(job.url)


def has_token(job: Job) -> bool:
    """A start URL's token may work only once, and then its refusal says nothing about the host."""
    return job.is_start and bool(secret_parameters(job.url))


class OutageWatch:
    """Watches one host's answers, and picks the control to test the host with."""

    def __init__(self) -> None:
        self.last: Job | None = None  # None until the host has answered.
        self.pages: list[tuple[Hashable, Job]] = []  # The last three that looked different.
        # Whether `pages` were made by an application. Ready-made ones do not show that it is up.
        self.has_dynamic_pages = False
        self.recent: deque[tuple[Hashable, Job]] = deque(maxlen=8192)  # More than are in flight.
        self.alike = 0  # How many of the latest answers look the same.
        self.doubted: Hashable = None  # The look that a control is being compared with.
        self.false_alarms: Counter[Hashable] = Counter()  # By look, or by None for failures.

    def note(self, job: Job, response: Response) -> bool:
        """Say whether too many answers in a row now look alike."""
        look = look_of(job.url, response)
        self.last = self.last if self.last and has_token(job) else job
        if job.is_test or not is_web(job.url):
            return False
        if is_live_page(job, response) and not (response.ready_made and self.has_dynamic_pages):
            # An application's first page displaces all the ready-made ones.
            keeps_others = self.has_dynamic_pages or response.ready_made
            others = [page for page in self.pages if page[0] != look and keeps_others]
            self.pages = [*others[-2:], (look, job)]
            self.has_dynamic_pages = not response.ready_made
        if look:
            self.alike = self.alike + 1 if self.recent and self.recent[-1][0] == look else 1
            self.recent.append((look, job))
        return bool(look) and self.alike >= SUSPICIOUS_STREAK * 2 ** self.false_alarms[look]

    def pages_unlike(self, look: Hashable) -> list[Job]:
        """Return the pages that lack this look, and are not the target of its redirects."""
        pages = ((job, (its_look, job.url.partition("?")[0])) for its_look, job in self.pages)
        return [job for job, looks in pages if not look or look not in looks]

    def doubt_latest(self) -> bool:
        """Begin to doubt the latest answer, if there is a page to compare it with."""
        look = self.recent[-1][0]
        if self.doubted or not self.pages_unlike(look):
            return False
        self.doubted = look
        return True

    def job(self) -> Job:
        pages = self.pages_unlike(self.doubted)
        job = pages[-1] if pages else self.last
        assert job
        read = min(job.read, READ_PAGE)
        return Job(job.url, read, "control", cookie=job.cookie, condition=job.condition)

    def take_turns(self) -> None:
        """A control that has failed may simply be gone, so another page is asked next."""
        turned = self.pages[-1:] + self.pages[:-1]
        self.pages = [(look, job) for look, job in turned if not has_token(job)]

    def shows_outage(self, job: Job, response: Response) -> bool:
        return bool(self.doubted) and look_of(job.url, response) == self.doubted

    def retract(self) -> list[Job]:
        return [job for look, job in drained(self.recent) if look == self.doubted]


# Each host has a window, which is how many requests it may have in flight, and a gap, which is the
# pause between them. A failure may be the fault of our own load, of its URL, or of the host:
#
# - It halves the window and is tried again at once. If that cures it, it was our load.
# - If not, it waits for a round of retries, in which the host is asked for one URL at a time.
# - After several failures in a row, and before any is reported, the host is asked for a control.
#   If that fails too, the host is down or is limiting our rate. It is then left alone for growing
#   pauses, and the URLs are pardoned: their count of tries starts again.

FIRST_WINDOW = 8  # Also the widest, for a host that is not the user's.
WINDOW_FOR_APPLICATIONS = 16
WINDOW_FOR_FILES = 64
MOST_OPENING = 16  # Connections that have yet to be served. More make a slow link drop packets.
NEARBY = 0.005  # With answers this quick, a wider window only makes more threads take turns.
FIRST_BACKOFF = 0.5  # Seconds before a round. It doubles with each try.
REFUSALS = 403, 429, 503  # What rate limiters usually answer.
SHORTEST_GAP = 0.02
LONGEST_GAP = 4.0
LONGEST_PAUSE = 60.0  # A longer Crawl-delay is cut to this; a longer Retry-After ends the wait.
PATIENCE = 30.0  # Seconds for which we wait for a host that has answered before,
FIRST_PATIENCE = 12.0  # and for one that has only refused.
MOST_SILENCES = 8  # Time-outs from a host that has never answered.
MOST_PARDONS = 4  # For one URL, which may be what brings its host down,
MOST_PARDONS_IF_REFUSED = 12  # and for one that only meets a rate limiter.
BATCH_SECONDS = 0.2  # A fast host's jobs go out in batches that take about this long,
SHORT_BATCH_SECONDS = 0.04  # or this long while its window waits for their answers to widen it.
LARGEST_BATCH = 64


def url_class(url: str) -> tuple[str, str, bool]:
    """URLs with the same top folder and extension, and a query or none, are served alike."""
    top_folder = path_of(directory_of(url))[1:].partition("/")[0]
    return top_folder, ending_of(url), "?" in url


class Window:
    """How many requests a host may have in flight. It widens while answers come quickly."""

    def __init__(self, size: int) -> None:
        self.first = self.size = size
        self.may_widen = False  # Beyond its first size.
        self.ceiling = sys.maxsize  # Above it, the host has been seen to suffer.
        # Ready-made answers raise this score, and other 200s lower it. From 1 the window may grow
        # by doubling, from 2 it may reach WINDOW_FOR_FILES, and below 0 the host is an application.
        self.static_score = 0.0
        self.average = 0.0  # Of the recent latencies of pages.
        self.usual = 0.0  # That average when we were not loading the host.
        self.answers = 0
        self.pages = 0  # How many of the answers were pages.
        self.connections = 0  # How many the host has served.
        self.unserved: set[Batch] = set()  # Batches that stalled on a new connection.
        self.steady = 0  # Answers since the size last changed.
        self.narrowed_at = 0.0
        self.ceiling_if_cured = sys.maxsize

    @property
    def widest(self) -> int:
        if not self.may_widen or self.usual < NEARBY:
            return min(self.first, self.ceiling)
        serves_files = self.static_score >= 2
        return min(WINDOW_FOR_FILES if serves_files else WINDOW_FOR_APPLICATIONS, self.ceiling)

    @property
    def longest_wait(self) -> float:
        """Seconds after which a request is taken to be queueing at the server."""
        return 0.3 + 4 * self.usual

    def note_answer(self, response: Response) -> None:
        latency, is_reused = response.timing
        self.answers += 1
        self.connections += not is_reused
        self.pages += response.is_page
        # Any answer will do until the first page, but a quick 404 is no measure for pages.
        if response.is_page or not self.usual:
            self.average += (latency - self.average) / min(self.pages or 1, 8)
            if self.size <= 2 or self.pages <= 1 or self.average < self.usual:
                self.usual = self.average
        if response.ready_made:  # Pictures say little about how the pages are served.
            self.static_score = min(16, self.static_score + (1 if response.is_page else 0.1))
        elif response.status == 200:
            self.static_score -= 16
        size = self.size
        if latency < 2 * self.usual + 0.02:
            size += size if self.static_score >= 1 and not self.narrowed_at else 1
        size = min(size, self.widest, max(self.first, self.connections + MOST_OPENING))
        self.steady = self.steady + 1 if size == self.size else 0
        self.size = size

    def narrow(self, batch: Batch) -> None:
        if batch.started > self.narrowed_at:  # Requests that were out together count as one.
            is_fluke = self.steady > 4 * self.size  # The host has long borne this size.
            self.size = max(1, self.size // 2)
            self.ceiling_if_cured = sys.maxsize if is_fluke else self.size
            self.narrowed_at = time.monotonic()
            self.steady = 0

    def note_cure(self) -> None:
        """A URL that failed now works, so stay at the size to which its failure narrowed us."""
        self.ceiling = min(self.ceiling, self.ceiling_if_cured)

    def note_waiting(self, batch: Batch, timing: Timing) -> None:
        if timing.latency < self.longest_wait:
            return
        self.narrow(batch)
        if self.answers > self.connections and not timing.is_reused and len(self.unserved) < 2:
            self.unserved.add(batch)
            # One may be a slow page. Two show that every worker of the server is tied to a kept
            # connection of ours, so half of them are left to other visitors from now on.
            if len(self.unserved) == 2:
                self.ceiling = max(1, min(self.widest, self.connections) // 2)


class Attempt:
    """A job, and how it has fared so far."""

    __slots__ = "added", "copies", "failed_alone", "failure", "job", "pardons", "tries", "url_class"

    def __init__(self, job: Job) -> None:
        self.job = job
        self.url_class = url_class(job.url)
        self.added = time.monotonic()
        self.copies = 1  # Queued or in flight. There are none once it is finished.
        self.failure = Response()  # The latest.
        self.tries = 0  # Failures that count against --retries.
        self.pardons = 0
        self.failed_alone = False  # Without our own load beside it.

    @property
    def may_be_pardoned(self) -> bool:
        is_refused = self.failure.status in REFUSALS
        return self.pardons < (MOST_PARDONS_IF_REFUSED if is_refused else MOST_PARDONS)


def asks_to_wait(response: Response) -> bool:
    return response.status == 429 or bool(response.retry_after)


class Host:
    """The jobs for one site. An attempt goes from `queue` into flight, and from there to `finished`
    or to `failed`. Once the queue is empty, the failed ones are finished or go into a `round`.
    """

    def __init__(self, options: Options, finished: deque[tuple[Job, Response | None]]) -> None:
        self.options = options
        self.finished = finished  # Shared by all hosts. None retracts an earlier answer.
        self.is_internal = False
        self.window = Window(options.per_host or FIRST_WINDOW)
        self.watch = OutageWatch()
        self.delay = options.delay
        self.gap = 0.0  # What its refusals have taught us.
        self.due = 0.0  # No request starts before then.
        self.batch_size = 1
        self.came_ready_made: dict[Hashable, bool] = {}  # By class of URL, when last served.
        self.queue: deque[Attempt] = deque()
        self.failed: deque[Attempt] = deque()
        self.round: deque[Attempt] | None = None  # The retries yet to go out, during a round.
        self.round_has_cured = False  # If so, the other failures get one more round.
        self.in_flight: dict[Batch, dict[str, Attempt]] = {}
        self.alone: Batch | None = None  # The batch in flight, if no other has been out beside it.
        self.last_start = 0.0
        self.streak: list[Attempt] = []  # The failures since the host last served a page.
        self.last_failure = Response()
        self.controls_due = 0  # Nothing else goes out until the host has passed so many.
        self.down_since: float | None = None

    @property
    def has_answered(self) -> bool:
        return self.watch.last is not None

    @property
    def silences(self) -> int:
        """How many time-outs in a row a host that has never answered has cost."""
        is_silent = not self.has_answered and self.last_failure.error == "timeout"
        return len(self.streak) if is_silent else 0

    @property
    def awaits_control(self) -> bool:
        return bool(self.controls_due or (self.watch.doubted and not self.down_since))

    def wait(self, seconds: float) -> None:
        self.due = max(self.due, time.monotonic() + seconds)

    def slow_down(self, seconds: float) -> None:
        seconds = min(seconds, LONGEST_PAUSE)
        self.delay = max(self.delay[0], seconds), max(self.delay[1], seconds)
        self.wait(seconds)

    # What goes out

    def add(self, job: Job) -> None:
        self.queue.append(Attempt(job))
        if self.down_since:
            self.controls_due = 1
        elif self.silences >= MOST_SILENCES and not self.in_flight:  # It was given up.
            self.streak.clear()

    @property
    def wants_turn(self) -> bool:
        flying = len(self.in_flight)
        if self.controls_due:
            return not flying
        if self.round is not None:
            # Retry singly, or up to 4 at once if that cures nothing or the host never answered.
            is_futile = len(self.failed) >= 3 and not self.round_has_cured
            most = min(4, self.window.widest) if is_futile or not self.has_answered else 1
            return bool(self.round) and flying < most
        if not self.queue or flying >= self.window.size or self.would_crowd_application():
            return False
        if self.has_answered or not flying or self.queue[0].copies > 1:
            return True
        # The host has yet to answer. Half the window is kept for the second tries of `send_copy`.
        half = min(self.window.size, FIRST_WINDOW) // 2
        return flying < half and self.silences + flying < MOST_SILENCES - 1

    def would_crowd_application(self) -> bool:
        """Files may have widened the window, but URLs of other classes may be an application's."""
        if len(self.in_flight) < WINDOW_FOR_APPLICATIONS or not self.window.may_widen:
            return False
        upcoming = itertools.islice(self.queue, self.batch_size)
        if self.are_files(upcoming):
            return False
        unproven = sum(not self.are_files(batch.values()) for batch in self.in_flight.values())
        return unproven >= WINDOW_FOR_APPLICATIONS

    def are_files(self, attempts: Iterable[Attempt]) -> bool:
        return all(self.came_ready_made.get(attempt.url_class) for attempt in attempts)

    def start_batch(self) -> Batch:
        pause = max(self.gap, self.delay[1] and random.SystemRandom().uniform(*self.delay))
        self.wait(pause)
        attempts = self.next_attempts(in_bulk=not (pause or self.streak))
        batch = Batch([attempt.job for attempt in attempts])
        self.alone = None if self.in_flight else batch
        self.in_flight[batch] = {attempt.job.key: attempt for attempt in attempts}
        self.last_start = batch.started
        return batch

    def next_attempts(self, in_bulk: bool) -> list[Attempt]:
        if self.controls_due:
            # A rate limiter may let the control page through, so test it with a real job.
            jobs = self.queue or self.round or self.failed
            is_refusing = self.down_since and asks_to_wait(self.last_failure)
            by_job = jobs and (is_refusing or not self.has_answered)
            return [jobs.popleft() if by_job else Attempt(self.watch.job())]
        if self.round:
            return [self.round.popleft()]
        if not self.has_answered:
            is_untried = self.queue[0].copies == 1 and not self.queue[0].tries
            if is_untried and (self.in_flight or self.streak):
                # Neighbouring links fail together. Golden-ratio steps sample the queue evenly.
                self.queue.rotate(int(len(self.queue) * 0.382))
            return [self.queue.popleft()]
        count = min(self.batch_size, 1 + len(self.queue) // (self.window.size + 1))
        return [self.queue.popleft() for _ in range(count if in_bulk else 1)]

    def send_copy(self, batch: Batch) -> None:
        """Give a host that has yet to answer its second try early, so that silence costs less."""
        for attempt in self.in_flight[batch].values():
            # Never duplicate a form or a token: it may work once, and the refusal may come first.
            is_repeatable = not (attempt.job.form or secret_parameters(attempt.job.url))
            may_retry = self.options.retries and self.window.first > 1 and not attempt.tries
            if is_repeatable and may_retry and attempt.copies == 1:
                attempt.copies = 2
                self.queue.appendleft(attempt)

    def doubt_latest(self) -> None:
        if self.watch.doubt_latest():  # Other requests go on meanwhile.
            self.queue.appendleft(Attempt(self.watch.job()))

    # What comes back

    def receive(self, batch: Batch, key: str, response: Response | None) -> None:
        attempt = self.in_flight[batch].pop(key)
        job = attempt.job
        if not attempt.copies:  # Its other copy has been answered.
            return
        if not response:
            self.queue.appendleft(attempt)
        elif job.purpose == "control":
            self.receive_control(batch, job, response)
        elif job.peek and needs_whole(job, response, self.options):
            attempt.job = job._replace(peek=False)
            self.queue.appendleft(attempt)
        elif self.is_failure(job, response) and not job.form:
            self.receive_failure(batch, attempt, response)
        else:
            self.finish(attempt, response)
            if response.status:
                self.learn_from(batch, attempt, response)

    def is_failure(self, job: Job, response: Response) -> bool:
        """Say whether load or an outage could have caused an answer."""
        if response.status and self.options.accepts(response.status):
            return False
        if response.error:
            return response.transient or (response.error == "connect" and self.has_answered)
        is_outage = bool(self.down_since) and self.watch.shows_outage(job, response)
        return is_outage or response.retryable or (response.status == 403 and self.is_internal)

    def finish(self, attempt: Attempt, response: Response) -> None:
        if attempt.copies > 1 and attempt in self.queue:
            self.queue.remove(attempt)
        if attempt.copies and attempt.job.purpose != "control":
            self.finished.append((attempt.job, response))
        attempt.copies = 0

    def learn_from(self, batch: Batch, attempt: Attempt, response: Response) -> None:
        self.window.note_answer(response)
        if response.status == 200:
            self.came_ready_made[attempt.url_class] = response.ready_made
        elif response.ready_made or response.timing.latency < 1.25 * self.window.usual:
            # A file server's 404s and redirects have no validators, but come as quickly as files.
            self.came_ready_made.setdefault(attempt.url_class, True)
        if attempt in self.streak:  # It failed, then worked after a wait: lengthen the gap.
            self.gap = min(1.4 * self.gap, LONGEST_GAP)
        else:
            self.gap = 0.94 * self.gap if self.gap > SHORTEST_GAP / 2 else 0.0
        if attempt.tries and self.has_answered:
            self.window.note_cure()
            self.round_has_cured = self.round is not None
        is_telling = is_live_page(attempt.job, response) or not self.watch.pages
        # A request from before the failures began shows nothing about the host now.
        is_recent = batch.started > self.window.narrowed_at or not self.has_answered
        if is_recent and (is_telling or asks_to_wait(self.last_failure)):
            self.resume()
        if self.watch.note(attempt.job, response):
            self.doubt_latest()

    def receive_failure(self, batch: Batch, attempt: Attempt, response: Response) -> None:
        """Narrow the window, choose when to retry, and suspect the host if failures pile up."""
        self.last_failure = attempt.failure = response
        self.streak.append(attempt)
        attempt.tries += 1
        attempt.failed_alone |= batch is self.alone or self.round is not None
        if batch is self.alone and self.window.size == 1:
            self.window.size = min(self.window.first, self.window.ceiling)  # Load is not the cause.
        elif self.round is None and not self.silences:
            self.window.narrow(batch)
        self.wait(response.retry_after if response.retry_after <= LONGEST_PAUSE else 0)
        is_first_failure = attempt.tries == 1 and not (attempt.pardons or self.down_since)
        if attempt.copies > 1:
            attempt.copies -= 1
        elif response.retry_after > LONGEST_PAUSE or (self.silences and attempt.tries > 1):
            self.finish(attempt, response)
        elif is_first_failure and self.options.retries and self.round is None:
            self.queue.appendleft(attempt)
        else:
            self.failed.append(attempt)
        is_long = len(self.streak) >= SUSPICIOUS_STREAK * 2 ** min(self.watch.false_alarms[None], 3)
        if self.down_since or (is_long and self.round is None and asks_to_wait(response)):
            self.back_off()
        elif is_long and self.has_answered:
            self.controls_due = 1

    def receive_control(self, batch: Batch, job: Job, response: Response) -> None:
        watch = self.watch
        look = look_of(job.url, response)
        if watch.doubted and response.location and look in dict(watch.recent):
            # The control now redirects to where other URLs did, so that target is an outage notice.
            watch.doubted = look
        is_outage, is_failure = watch.shows_outage(job, response), self.is_failure(job, response)
        if is_outage:
            self.finished += [(doubted, None) for doubted in watch.retract()]
        if is_outage or (is_failure and batch is self.alone):
            self.last_failure = response
            self.wait(min(response.retry_after, LONGEST_PAUSE))
            watch.take_turns()
            self.back_off()
        elif is_failure:
            self.controls_due = 1  # Our own load may have caused that, so ask again alone.
        elif self.controls_due > 1:
            self.controls_due -= 1
        else:
            if not self.down_since:  # The host was up all along.
                watch.false_alarms[watch.doubted] += 1
            watch.doubted = None
            self.resume()

    # When the host is at fault

    def back_off(self) -> None:
        """Pardon the failed URLs. Then pause, twice as long each time, or give the host up."""
        now = time.monotonic()
        self.down_since = self.down_since or now
        self.window.ceiling = min(self.window.ceiling, self.window.first)
        for attempt in self.streak:
            if attempt.tries and attempt.may_be_pardoned:
                attempt.pardons += 1
                attempt.tries = 0
        patience = PATIENCE if self.has_answered else FIRST_PATIENCE
        if now - self.down_since >= patience or self.last_failure.retry_after > LONGEST_PAUSE:
            self.give_up()
        else:
            self.wait(min(max(now - self.down_since, FIRST_BACKOFF / 8), LONGEST_GAP))
            self.controls_due = 1

    def resume(self) -> None:
        if self.down_since:
            self.watch.doubted = None
            self.widen_gap()
        self.streak.clear()
        self.down_since = None
        self.controls_due = 0

    def widen_gap(self) -> None:
        """Failures that waiting has cured may come from a rate limiter, whatever their status."""
        self.gap = min(max(2 * self.gap, SHORTEST_GAP), LONGEST_GAP)

    def blame_host(self, attempt: Attempt) -> Response:
        """Return the answer for a URL whose failure was its host's."""
        if asks_to_wait(attempt.failure):
            return attempt.failure
        is_refusing = self.gap > 0 and self.last_failure.status in REFUSALS
        is_limited = is_refusing or asks_to_wait(self.last_failure)
        return Response(error="rate-limit" if is_limited else "host-down")

    def give_up(self) -> None:
        self.controls_due = 0
        for attempts in self.queue, self.failed, self.round or deque():
            for attempt in drained(attempts):
                self.finish(attempt, self.blame_host(attempt)._replace(abandoned=True))

    # Rounds of retries

    def settle(self) -> None:
        """With nothing in flight, decide what becomes of the jobs that are left."""
        if not (self.has_answered or self.queue or self.round or self.failed):
            self.controls_due = 0  # There is nothing to test the host with.
        if self.in_flight or self.controls_due or self.round:
            return
        self.round = None
        # The control has given no clear answer yet, so ask for it again now that nothing is out.
        if self.awaits_control and not self.queue:
            self.controls_due = 1
            return
        if self.silences >= MOST_SILENCES:
            self.end_silence()
        if self.failed and not self.queue:
            self.judge_failed()

    def end_silence(self) -> None:
        """Give a silent host up, unless jobs have come since its last request. Those go first."""
        self.queue = deque(sorted(self.queue, key=lambda attempt: -attempt.added))
        if self.queue and self.queue[0].added > self.last_start:
            self.streak.clear()
        else:
            self.give_up()

    def judge_failed(self) -> None:
        """Finish the attempts that are out of tries, once a control has shown the host to be up."""
        spent = [] if self.round_has_cured else list(filter(self.is_out_of_tries, self.failed))
        if spent and self.streak and self.has_answered:
            # A rate limiter may let one control through by chance, but not two.
            self.controls_due = 2 if self.last_failure.status in REFUSALS else 1
            return
        for attempt in spent:
            is_limited = attempt.pardons and self.gap and attempt.failure.status in REFUSALS
            is_excused = is_limited or not attempt.may_be_pardoned
            self.finish(attempt, self.blame_host(attempt) if is_excused else attempt.failure)
        self.start_round()

    def start_round(self) -> None:
        self.round = deque(attempt for attempt in drained(self.failed) if attempt.copies) or None
        if self.round:
            tries = max(attempt.tries for attempt in self.round)
            self.wait(FIRST_BACKOFF * 2 ** min(tries - 1, 3))
        # Retrying cured some refusals, which suggests a rate limiter, so slow the next round down.
        if self.round_has_cured and self.last_failure.status in REFUSALS:
            self.widen_gap()
        self.round_has_cured = False

    def is_out_of_tries(self, attempt: Attempt) -> bool:
        is_confirmed = attempt.failed_alone or not self.has_answered
        return is_confirmed and attempt.tries > self.options.retries


class Scheduler:
    """Decides which jobs go out when. Nobody sleeps: a host that must wait has a timer."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.capacity = affordable(access.options.threads)
        self.finished: deque[tuple[Job, Response | None]] = deque()
        self.hosts: dict[str, Host] = {}
        self.in_flight: dict[Batch, Host] = {}
        self.turns: OrderedDict[Host, None] = OrderedDict()  # The hosts that may have work.
        self.timers: dict[Host, float] = {}  # When each waiting host is due.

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
        if internal and is_web(job.url):
            host.is_internal = True
            host.window.may_widen = not host.options.per_host
        host.add(job)
        self.turns[host] = None

    def doubt_last_pages(self, fewest: int) -> None:
        """A maintenance page has no links, so a single one can end a crawl as if it were done.

        That is looked for where an application made the pages, and gave at least `fewest`.
        """
        for host in self.hosts.values():
            is_application = host.is_internal and host.window.static_score < 0
            if is_application and len(host.watch.recent) >= fewest:
                host.doubt_latest()
                self.turns[host] = None

    def halve_load(self, urls: Iterable[str]) -> None:
        """Halve for good the windows of the hosts that these URLs have overloaded."""
        for window in {self.host(url).window for url in urls}:
            window.size = window.ceiling = max(1, window.size // 2)

    def check_stalls(self) -> set[Batch]:
        """Return the batches that have been out for far longer than their hosts usually take.

        Where a host has yet to answer at all, its requests get their second copies instead.
        """
        stalled = set()
        for batch, host in self.in_flight.items():
            age = time.monotonic() - batch.started
            if host.has_answered and age > host.window.longest_wait:
                stalled.add(batch)
            elif not host.has_answered and 0 < host.options.timeout / 5 < age:
                host.send_copy(batch)
                self.turns[host] = None
        return stalled

    def due_batches(self) -> Iterator[Batch]:
        for host in [host for host, due in self.timers.items() if due <= time.monotonic()]:
            del self.timers[host]
            self.turns[host] = None
        while self.turns and len(self.in_flight) < self.capacity:
            host, _ = self.turns.popitem(last=False)
            if host.wants_turn and host.due > time.monotonic():
                self.timers[host] = host.due
            elif host.wants_turn:
                batch = host.start_batch()
                self.in_flight[batch] = host
                self.turns[host] = None
                yield batch

    def receive(self, batch: Batch, progress: Progress) -> None:
        host = self.in_flight[batch]
        for key, response in progress.answers:
            host.receive(batch, key, response)
        if progress.waiting and not host.options.per_host:
            host.window.note_waiting(batch, progress.waiting)
        if progress.exhausted and self.capacity == 1:
            raise UsageError("this process cannot open one more file: raise `ulimit -n`")
        if progress.exhausted:
            self.capacity = max(1, min(self.capacity, len(self.in_flight)) * 3 // 4)
        if progress.finished:
            del self.in_flight[batch], host.in_flight[batch]
            is_growing = host.window.size < host.window.widest
            seconds = SHORT_BATCH_SECONDS if is_growing else BATCH_SECONDS
            fitting = len(batch.jobs) * seconds / (time.monotonic() - batch.started + 1e-4)
            host.batch_size = max(1, min(int(fitting), 4 * len(batch.jobs), LARGEST_BATCH))
        host.settle()
        self.turns[host] = None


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
    # Version 2 put a punctuation mark before some links, and read tags by other rules. The pages
    # for which that could matter are read again: those with a problem, and those that might load
    # http into https.
    """
    UPDATE problems SET link = substr(link, 2)
        WHERE substr(link, 1, 1) IN ('!', '~', '<', '{', '^');
    UPDATE facts SET asked = '' WHERE had_problem(key) OR key IN (
        SELECT key FROM pages WHERE instr(char(10) || links, char(10) || '!')
        OR (key LIKE 'https:%' AND instr(char(10) || links, char(10) || 'http:')));
    """,
)
RUNS_KEPT = 30
SECONDS_KEPT = 90 * 86400
STORED_FIELDS = "status", "location", "covers", "condition", "saved", "ready_made"
STORED_PAGE_FIELDS = (
    "kind", "anchors", "sheets", "padded", "assets", "refresh", "title", "traits", "fingerprints",
    "text", "controls", "words",
)  # fmt: skip
# Answers do not depend on our version number, so the default User-Agent always counts as this one.
ANY_VERSION = "linkcheck/2.0.0"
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
        # By job key, the stored answers whose server is being asked whether they have changed.
        self.stale: dict[str, Response] = {}
        # A database's size is a multiple of 512. This is checked here because SQLite would treat
        # a file of one byte as an empty database, and overwrite it.
        if os.path.exists(path) and os.path.getsize(path) % 512:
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
            rows = [] if is_empty else self.query("SELECT pages FROM problems")
            with_problems = {page for (pages,) in rows for page in pages.split("\n")}
            self.db.create_function("had_problem", 1, with_problems.__contains__)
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

    def asked_as(self, job: Job) -> str:
        """Digest who asks for a job, going by the user's own cookies and not by renewed ones."""
        cookie = self.setup.access.cookies.header_for(job.url)
        return self.describe_asking(origin_of(job.url), cookie)

    @memoised
    def describe_asking(self, origin: str, cookie: str) -> str:
        """Digest all that could change an origin's answers. Secrets cannot be read back from it."""
        options = self.setup.access.options_for(origin)
        headers = self.setup.access.headers_for(origin)
        del headers["Host"]
        if headers["User-Agent"] == DEFAULTS["user_agent"]:
            headers["User-Agent"] = ANY_VERSION
        settings = [getattr(options, name) for name in (*SHAPING_OPTIONS, *TRUST_OPTIONS)]
        if options.mirror and options.state:  # One state may serve several mirrors.
            settings.append(os.path.abspath(options.mirror))
        settings += filter(None, (options.site_url, options.convert_links))
        if options.login and cookie:  # Each sign-in gets new cookies, but is the same user.
            cookie = f"{options.login} {self.setup.options.username}"
        secret = bool(cookie or options.header or "Authorization" in headers)
        return self.slow_digest(repr((settings, headers, cookie)), secret)

    @memoised
    def slow_digest(self, text: str, secret: bool) -> str:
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
        is_lost = job.save and mirror and status < 300 and not mirror.find(job.url, response.saved)
        return response.answers(job) and status < 500 and not is_lost

    def was_with_login(self, job: Job, response: Response) -> bool:
        """Return False if, with --login, a stored answer looks as if we had been signed out."""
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
        self.forget(job.key)
        if response.error or response.retryable or response.cookies:
            return response
        fields = self.json.dumps({name: getattr(response, name) for name in STORED_FIELDS})
        row = job.key, self.asked_as(job), self.run, time.time(), fields
        self.query("REPLACE INTO facts VALUES (?, ?, ?, ?, ?)", *row)
        if page := response.page:
            values = {name: getattr(page, name) for name in STORED_PAGE_FIELDS}
            values["flagged"] = [(n, flag.name, link) for n, flag, link in page.flagged]
            rest = self.json.dumps(values, default=list)
            packed = page.packed_links, page.packed_places, page.packed_markup
            self.query("INSERT INTO pages VALUES (?, ?, ?, ?, ?)", job.key, *packed, rest)
        return response

    def forget(self, key: str) -> None:
        self.query("DELETE FROM pages WHERE key = ?", key)
        self.query("DELETE FROM facts WHERE key = ?", key)

    def load_page(self, key: str) -> Page | None:
        select = "SELECT links, places, markup, rest FROM pages WHERE key = ?"
        for links, places, markup, rest in self.query(select, key):
            fields = self.json.loads(rest)
            kind, anchors = fields.pop("kind"), frozenset(fields.pop("anchors"))
            flagged = [Flagged(n, Flag[name], link) for n, name, link in fields.pop("flagged", ())]
            return Page(kind, links, places, markup, anchors, flagged, **fields)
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
    """Files are read anew, and a key that holds a cookie is a secret."""
    return not (is_file(job.url) or job.is_test or job.has_new_cookie)


# == Scope =========================================================================================

FAR = sys.maxsize  # Deeper than any page.


class Prefixes:
    """Some `host/path`, `/path` or paths on disk, matched by whole hosts and segments."""

    def __init__(self, typed: Collection[str], option: str) -> None:
        self.files = tuple(file_link(prefix).removesuffix("/") + "/" for prefix in typed)
        self.paths: dict[str, tuple[str, ...]] = defaultdict(tuple)  # By host, or by "" for any.
        for prefix in typed:
            host, _, path = re.sub(r"(?i)^https?://", "", prefix).partition("/")
            path = comparable(path_of(resolve(f"http://host/{path}"))).removesuffix("/")
            is_no_host = not host or host.startswith(".") or os.path.exists(prefix)
            # /a covers /a/b but not /ab, whereas /a?x=1 covers /a?x=12 too.
            starts = (path,) if "?" in path else (path + "/", path + "?")
            self.paths[host if is_no_host else parse_host_name(host, option)] += starts

    def covers(self, link: str) -> bool:
        if is_file(link):
            return (link + "/").startswith(self.files)
        return self.covers_path(path_of(link), *host_names(link))

    def covers_path(self, path: str, *hosts: str) -> bool:
        path = comparable(path) + "/"
        return any(path.startswith(self.paths.get(host, ())) for host in ("", *hosts))


class Scope:
    """The user's policies, as questions about one URL."""

    def __init__(self, setup: Setup) -> None:
        options = self.options = setup.options
        self.tree = setup.tree
        self.access = setup.access
        self.display = Display(setup.tree, ())
        start_urls = [url.partition("#")[0] for url in setup.start_urls]
        self.start_folders = set(map(directory_of, start_urls))
        self.start_shapes = set(map(shape_of, start_urls))
        self.start_directories: dict[str, str] = {}  # By site, where its start URL led.
        self.sites = set(map(site_of, start_urls))
        self.ignored = Prefixes(options.ignore, "--ignore")
        self.within = Prefixes([options.within] if options.within else [], "--within")
        self.deepest = FAR if options.depth is None else options.depth
        self.is_internal = functools.lru_cache(maxsize=1024)(self.is_on_our_sites)

    def adopt_site(self, url: str) -> None:
        """Make internal the site that a start URL has led to."""
        site, directory = site_of(url), directory_of(url)
        self.sites.add(site)
        self.start_shapes.add(shape_of(url))
        self.start_directories[site] = min(directory, self.start_directories.get(site, directory))
        self.is_internal.cache_clear()

    def is_on_our_sites(self, url: str) -> bool:
        return is_file(url) or site_of(url) in self.sites or self.access.has_accepted_host(url)

    def is_internal_web(self, url: str) -> bool:
        return is_web(url) and self.is_internal(url)

    def policy(self, url: str) -> str:
        return self.options.internal if self.is_internal(url) else self.options.external

    def is_excluded(self, link: str) -> bool:
        if self.options.ignore and self.is_under(self.ignored, link):
            return True
        return self.matches(self.options.exclude, link)

    def is_left_out(self, link: str) -> bool:
        """Say whether --exclude, --ignore or --include leaves out a link."""
        include = self.options.include
        return self.is_excluded(link) or bool(include and not self.matches(include, link))

    def is_address_left_out(self, address: str) -> bool:
        """The same for an address as it was written, where it could not be resolved."""
        exclude, include = self.options.exclude, self.options.include
        if self.ignored.covers_path(address) or any(each.search(address) for each in exclude):
            return True
        return bool(include) and not any(each.search(address) for each in include)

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

    def matches(self, patterns: Sequence[re.Pattern[str]], link: str) -> bool:
        """A relative path matches with and without `./`, however its target was typed."""
        if not patterns:
            return False
        shown = self.display.link(link)
        if not is_file(link) or shown.startswith(("/", "../")):
            return any(pattern.search(shown) for pattern in patterns)
        path = shown.removeprefix("./")
        dotted = filter(None, (pattern.search("./" + path) for pattern in patterns))
        return any(p.search(path) for p in patterns) or any(match.end() > 2 for match in dotted)

    def skip_reason(self, url: str, is_link: bool = True) -> str | None:
        """Return why a URL is not to be requested, if it is not.

        --include narrows links, but not the robots.txt and sitemaps that we look for ourselves.
        """
        scheme = "" if is_web(url) or is_file(url) else url.partition(":")[0]
        if scheme and not (is_one_slip(scheme, "http") or is_one_slip(scheme, "https")):
            return "scheme"
        if self.is_left_out(url) if is_link else self.is_excluded(url):
            return "excluded"
        if scheme:
            return "bad-url"
        if self.policy(url) == "ignore":
            return "ignored"
        return "action" if self.is_action(url) else None

    def skip_reason_after_start(self, url: str) -> str | None:
        """The same for where a start URL redirects, which may be another site or have any query."""
        if not (is_web(url) or is_file(url)):
            return self.skip_reason(url)
        if self.is_excluded(url):
            return "excluded"
        return "action" if self.is_action(url) and path_acts(url, self.start_folders) else None

    def is_action(self, url: str) -> bool:
        if not is_web(url):
            return False
        if not self.access.sends_credentials(url):
            may_act = locks_page(url)
        elif shape_of(url) in self.start_shapes:
            may_act = False
        else:
            may_act = not query_reads(url) or path_acts(url, self.start_folders)
        return may_act and not self.matches(self.options.safe, url)

    def is_within(self, url: str) -> bool:
        return not self.options.within or self.is_under(self.within, url)

    def follows(self, url: str, depth: int) -> bool:
        return depth <= self.deepest and self.policy(url) == "follow" and self.is_within(url)

    def checks_anchors(self, url: str) -> bool:
        anchors = self.options.anchors
        in_scope = anchors == "all" or (anchors == "internal" and self.is_internal(url))
        return in_scope and self.policy(url) != "ignore"

    def obeys_robots(self, url: str, listed: bool = False) -> bool:
        """Say whether robots.txt applies to a URL. On an external host it does if we may read pages
        there: with --external follow, or because a sitemap lists the URL (`listed`).
        """
        if self.is_internal(url):
            return self.options.robots and is_web(url)
        return (listed or self.options.external == "follow") and is_web(url)


def is_trap(url: str) -> bool:
    """A relative link that nests in itself makes paths without end."""
    if url.count("/") < 5:
        return False
    segments = [segment for segment in path_of(url).partition("?")[0].split("/") if segment]
    return len(segments) - len(set(segments)) > 3 and max(Counter(segments).values()) > 4


def family_of(url: str) -> str:
    """Return the name of a URL's family, such as https://example.com/shop/*/list?*."""
    path, mark, _ = compiled(r";[^/?]*").sub("", path_of(url)).partition("?")
    return origin_of(url) + compiled(r"(?<!%)(?<!%\w)\d+").sub("*", path) + (mark and "?*")


# == Navigation ====================================================================================

TICK = 0.1  # Seconds between looks at the clock, the signals and the stalled requests.


class Pending(Exception):
    """An answer has been asked for and is not in yet. Whoever needs it starts again when it is."""

    def __init__(self, key: str) -> None:
        self.key = key


class Stopped(Exception):
    """A signal or --max-time has ended the crawl."""


class Watcher:
    """Is told how a crawl goes, and can stop it."""

    interrupted = False
    wants_sound_links = False

    def found(self, url: str, verdict: str, label: str) -> None:
        """Hear of a link whose verdict nothing later in the crawl can change."""

    def tick(self, done: int, queued: int) -> None:
        pass


class Answers:
    """The answer to each job so far. It gets them from the store, or has the workers ask."""

    def __init__(
        self,
        setup: Setup,
        store: Store | None,
        workers: WorkerPool,
        watcher: Watcher,
        log: logging.Logger,
    ) -> None:
        self.options = setup.options
        self.display = setup.display
        self.store = store
        self.workers = workers
        self.watcher = watcher
        self.log = log
        self.scheduler = Scheduler(setup.access)
        self.responses: dict[str, Response] = {}
        self.pending: set[str] = set()
        self.pending_pages: set[str] = set()  # Those of them that may bring links.
        self.arrived: deque[str] = deque()  # The keys of new answers, until the crawler takes them.
        # The URLs whose answers were dropped as due to an outage, until the crawler revisits them.
        self.retracted: set[str] = set()
        self.invalidated: set[str] = set()
        self.room = self.options.max_urls
        self.overflowed = False
        self.began = self.last_tick = time.monotonic()

    def get(self, job: Job, internal: bool) -> Response:
        """Return the answer to a job, or ask for it and raise Pending."""
        key = job.key
        known = self.responses.get(key)
        if known and known.answers(job):
            return known
        if key in self.pending:
            raise Pending(key)
        is_counted = not (known or job.is_test or key in self.invalidated)
        if is_counted and self.room <= 0:
            self.overflowed = True
            raise Pending(key)
        may_be_cached = not internal and key not in self.invalidated
        recalled = self.store.recall(job, may_be_cached) if self.store else job
        # What a resumed run replays is free, so that the same limit lets it go further.
        if is_counted and (isinstance(recalled, Job) or not self.options.resume):
            self.room -= 1
        if isinstance(recalled, Response):
            self.responses[key] = recalled
            # The run being resumed got this answer, so its URL can be used to test for an outage.
            if not recalled.cached:
                self.offer_as_control(job, recalled)
            return recalled
        self.pending.add(key)
        if internal or job.read:
            self.pending_pages.add(key)
        self.scheduler.add(recalled, internal)
        raise Pending(key)

    def offer_as_control(self, job: Job, response: Response) -> None:
        """Tell the host's OutageWatch of an answer, so that it may use the job as a control."""
        self.scheduler.host(job.url).watch.note(job, response)

    def invalidate(self, keys: Iterable[str]) -> None:
        """Drop these answers, so that they are asked for anew."""
        for key in keys:
            self.invalidated.add(key)
            self.responses.pop(key, None)

    @property
    def is_busy(self) -> bool:
        """Whether an answer is awaited, be it only that of a control."""
        hosts = self.scheduler.hosts.values()
        return bool(self.pending) or any(host.awaits_control for host in hosts)

    def exchange(self, may_wait: bool) -> None:
        """Send the jobs that are due, and file the answers that have come."""
        scheduler = self.scheduler
        for batch in scheduler.due_batches():
            self.workers.submit(batch)
        next_timer = min(scheduler.timers.values(), default=FAR) - time.monotonic()
        timeout = max(0, min(TICK, next_timer)) if may_wait and not scheduler.finished else 0
        for batch, progress in self.workers.collect(timeout):
            for key, response in progress.answers if self.options.verbose > 1 else ():
                self.log_request(batch.jobs[key], response)
            scheduler.receive(batch, progress)
        for job, answer in drained(scheduler.finished):
            if answer:
                self.file(job, answer)
            else:
                self.retract(job.url, [job.key])
        self.tick()

    def log_request(self, job: Job, response: Response | None) -> None:
        if response:
            method, url = method_for(job, self.options), self.display.link(job.url)
            self.log.debug("%s %s: %s", method, url, response.status or response.error)

    def file(self, job: Job, answer: Response) -> None:
        self.responses[job.key] = self.store.remember(job, answer) if self.store else answer
        if answer.status == 304:
            self.offer_as_control(job, self.responses[job.key])
        self.pending.remove(job.key)
        self.pending_pages.discard(job.key)
        self.arrived.append(job.key)

    def retract(self, url: str, keys: Sequence[str]) -> None:
        self.invalidate(keys)
        self.retracted.add(url)
        if self.store:
            for key in keys:
                self.store.forget(key)

    def tick(self) -> None:
        now = time.monotonic()
        if self.watcher.interrupted:
            raise Stopped("interrupted")
        if 0 < self.options.max_time < now - self.began:
            raise Stopped(f"stopped after {self.options.max_time:g} seconds, the --max-time")
        if now - self.last_tick > TICK:
            self.last_tick = now
            stalled, batches = self.scheduler.check_stalls(), self.scheduler.in_flight.items()
            crowded = {b.origin for b, host in batches if b in stalled or host.window.unserved}
            self.workers.unblock(stalled, crowded)
            if self.store:
                self.store.commit_now_and_then()
            self.watcher.tick(len(self.responses), len(self.pending))


# A link is followed hop by hop through the answers that are known, until its end or until one is
# Pending. It is then followed again from its start, which is cheap and needs no saved state.


class Chain(NamedTuple):
    """Where a link leads."""

    end: str
    response: Response  # At the end.
    redirects: Sequence[Redirect] = ()
    cached: Sequence[str] = ()  # The keys of the hops that only an earlier run has asked.
    fragment: str | None = None  # A Location's own, which replaces the link's.
    cookies: Sequence[Cookie] = ()  # Those that were set on the way.
    keys: Sequence[str] = ()  # Of its answers.

    def has_trait(self, trait: str) -> bool:
        return bool(self.response.page and trait in self.response.page.traits)


# Given the URL of a hop and the redirects that led there, a planner returns the job for that hop,
# or the reason for not requesting it.
Planner = Callable[[str, Sequence[Redirect]], Union[Job, str]]


class Navigator:
    """Follows URLs to their ends, and knows each site's robots.txt."""

    def __init__(self, scope: Scope, answers: Answers) -> None:
        self.options = scope.options
        self.cookies = scope.access.cookies
        self.scope = scope
        self.answers = answers
        self.robots: dict[str, Robots] = {}  # By origin.
        self.robots_failure: str | None = None

    def follow(self, url: str, plan: Planner, once: bool = False) -> Chain:
        """Return where a URL leads, or raise Pending. With `once`, a redirect is the end."""
        redirects: list[Redirect] = []
        keys: list[str] = []
        cached: list[str] = []
        cookies: list[Cookie] = []
        fragment = None
        while True:
            job = plan(url, redirects)
            if isinstance(job, str):
                answer = Response(error=job)
                break
            job = self.cookies.added_to(job, cookies)
            if job.key in keys or len(redirects) > self.options.max_redirects:
                detail = "" if job.key in keys else "more hops than --max-redirects"
                answer = Response(error="redirect-loop", detail=detail)
                break
            answer = self.answers.get(job, job.is_start or self.scope.is_internal(url))
            keys.append(job.key)
            if answer.cached:
                cached.append(job.key)
            if answer.cookies:
                cookies += cookies_set(answer.cookies, url)
            # The disk also names a location, with no redirect, when it serves a folder's index.
            is_redirect = answer.status in REDIRECTS
            if not answer.location or (is_redirect and once):
                break
            url, mark, own_fragment = answer.location.partition("#")
            fragment = own_fragment if mark else fragment
            if is_redirect and answer.status:
                redirects.append(Redirect(answer.status, url))
        return Chain(url, answer, redirects or (), cached or (), fragment, cookies or (), (*keys,))

    def wait_for(self, urls: Iterable[str], follow: Callable[[str], Chain]) -> dict[str, Chain]:
        """Follow some URLs side by side, and return when they have all come to their ends."""
        chains: dict[str, Chain] = {}
        waiting = dict.fromkeys(urls, "")  # For each URL, the key of the answer that it lacks.
        while True:
            for url in [url for url, key in waiting.items() if key not in self.answers.pending]:
                try:
                    chains[url] = follow(url)
                    del waiting[url]
                except Pending as pending:
                    waiting[url] = pending.key
            if self.answers.pending.isdisjoint(waiting.values()):  # Any left are past --max-urls.
                return dict(sorted(chains.items()))
            self.answers.exchange(may_wait=True)

    def follow_own(self, url: str, job_for: Callable[[str], Job]) -> Chain:
        """Follow a URL that no page links to, such as a sitemap's, within the user's policies."""

        def plan(hop: str, _: object) -> Job | str:
            if hop in self.answers.responses:  # It has been allowed already.
                return job_for(hop)
            reason = self.scope.skip_reason(hop, is_link=False)
            if not reason and self.scope.obeys_robots(hop) and not self.robots_for(hop).allows(hop):
                reason = "robots"
            return reason or job_for(hop)

        return self.follow(url, plan)

    def follow_test(self, purpose: str, url: str) -> Chain:
        """Ask for a page afresh, and survey it."""
        return self.follow_own(url, lambda hop: Job(hop, READ_PAGE, purpose, survey=True))

    def follow_robots(self, origin: str) -> Chain:
        def plan(url: str, redirects: Sequence[Redirect]) -> Job | str:
            reason = self.scope.skip_reason(url, is_link=False) if redirects else None
            return reason or Job(url, READ_TEXT, "robots")

        return self.follow(origin + "/robots.txt", plan)

    def robots_for(self, url: str) -> Robots:
        """Return the site's rules. By RFC 9309, a server or network error forbids everything."""
        origin = origin_of(url)
        if origin not in self.robots:
            response = self.follow_robots(origin).response
            text = response.page.text if response.page else ""
            if is_trouble(response) and response.error != "redirect-loop":
                text = "User-agent: *\nDisallow: /"
                if self.scope.is_internal(url):
                    answer = response.status or response.error
                    cause = f"{origin}/robots.txt gave {answer}"
                    self.robots_failure = f"{cause}, which forbids the whole site"
            agent = dict(self.options.header).get("User-Agent", self.options.user_agent)
            self.robots[origin] = Robots(text, agent)
            self.answers.scheduler.host(url).slow_down(self.robots[origin].delay)
        return self.robots[origin]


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


class Verdict(NamedTuple):
    verdict: str
    reason: str | None


OK = Verdict("ok", None)

NOWHERE = Chain("", Response())


class Role:
    """Why a URL is visited. A visit only gains roles and only gets less deep, so the order in which
    answers come cannot change the outcome.
    """

    START = "it is a target, or a file in one"
    IN_SITEMAP = "a sitemap lists it"
    SITEMAP = "it is expected to be a sitemap"
    SHEET = "a page loads it as a stylesheet"
    ASSET = "a page loads it as a script, a style or an image"
    ANCHORED = "a link to it has a fragment"
    FROM_INSIDE = "an internal page links to it"


@functools.cache
def with_role(roles: frozenset[str], role: str) -> frozenset[str]:
    """This is cached so that a million visits share a dozen sets."""
    return roles | {role}


class Visit:
    """A URL that is linked to, and what the crawl has made of it so far."""

    __slots__ = "chain", "depth", "is_queued", "roles", "url", "verdict"

    def __init__(self, url: str) -> None:
        self.url = url
        self.depth = FAR  # The fewest clicks from a start page.
        self.roles: frozenset[str] = frozenset()
        self.is_queued = False
        self.chain = NOWHERE
        self.verdict: Verdict | None = None  # None until it has been judged.


@functools.cache
def verdict_for(reason: str) -> Verdict:
    return Verdict(REASONS[reason].verdict, reason)


def judge(link: str, chain: Chain, scope: Scope) -> Verdict:
    """Judge a link by the answers that it got."""
    response = chain.response
    status, error = response.status or 0, response.error
    is_fault = error not in (None, "redirect-loop") and is_trouble(response)
    if chain.redirects and status < 404 and not is_fault and ends_at_sign_in(link, chain):
        return verdict_for("login")
    is_rejected = status >= 400 or error == "refused"
    if is_rejected and scope.access.options_for(origin_of(chain.end)).accepts(status):
        return OK
    if error == "issuer" and scope.is_internal(chain.end):
        # A browser may fetch a missing intermediate certificate, but other clients do not, and on
        # their own site the user can mend it.
        return verdict_for("tls")
    if error:
        return verdict_for(error)
    if status < 400:
        is_lost = chain.redirects and not scope.is_internal(chain.end) and falls_home(link, chain)
        return verdict_for("soft-404") if is_lost else OK
    if status == 429 or (status == 503 and response.retry_after):
        return verdict_for("rate-limit")
    if status == 401 and signs_in(chain.end):
        return verdict_for("login")
    if status in (401, 403, 999) and not scope.is_internal(chain.end):
        return verdict_for("refused")
    return verdict_for("status")


def falls_home(link: str, chain: Chain) -> bool:
    """Say whether a site sends a deep link to its home page, as many do once a page is gone."""
    if not is_home_page(chain.end) or "?" in chain.end or chain.fragment or is_home_page(link):
        return False
    site, home = site_of(chain.end).removeprefix("www."), page_name(chain.end)
    hops = [link, *(hop.url for hop in chain.redirects)]
    paths = [page_name(url) for url in hops if site_of(url).removeprefix("www.") == site]
    # Any two letters pass for a language's home, as /en is, but /go may be an ordinary page. So the
    # chain must have passed through /, or the link must be below that home.
    return paths[0] not in ("", home) and ("" in paths or paths[0].startswith(home + "/"))


def needs_target(fragment: str) -> bool:
    name = fragment.partition(":~:")[0]
    return name[:1] not in "/!" and name.lower() != "top"


def label_for(reason: str | None, status: int | None) -> str:
    """Return the status, or the reason if a status is missing or would look too good."""
    is_told_by_status = (status or 0) >= 400 and reason in ("status", "refused", "rate-limit")
    return str(status if is_told_by_status or not reason else reason)


def moved_to(chain: Chain) -> str | None:
    """Return where the permanent redirects at the head of a chain lead."""
    if not chain.redirects:
        return chain.response.location if chain.response.status in (301, 308) else None
    permanent = list(itertools.takewhile(lambda hop: hop.status in (301, 308), chain.redirects))
    fragment = f"#{chain.fragment}" if chain.fragment and permanent == chain.redirects else ""
    return permanent[-1].url + fragment if permanent else None


def is_example(chain: Chain) -> bool:
    """Say whether a dead link in a document may stand for an address of the reader's own."""
    host = endpoint_of(chain.end)[0]
    is_reserved = compiled(r"(.+\.)?(localhost|example\.(com|net|org))").fullmatch(host)
    is_this_machine = is_loopback(host) or host == "0.0.0.0"
    return bool(is_reserved) or (is_this_machine and chain.response.error == "connect")


# A stand-in is the page that a site gives, with status 200, for an address that does not exist.
# It is found by a probe: a request for a name that cannot exist. A link that leads to a page like
# the stand-in is a soft 404.


class StandIns:
    def __init__(self, navigator: Navigator) -> None:
        self.navigator = navigator
        self.scope = navigator.scope
        self.probe_name = f"linkcheck-probe-{os.urandom(6).hex()}"
        self.probes: dict[str, Chain] = {}  # By site.

    def probe(self, folder: str) -> Chain:
        return self.navigator.follow_test("probe", folder + self.probe_name)

    def is_stand_in(self, probe: Chain) -> bool:
        page = probe.response.page
        return bool(page and page.fingerprints) and not ends_at_sign_in(self.probe_name, probe)

    def folder_for(self, url: str) -> str:
        return self.scope.start_directories.get(site_of(url)) or origin_of(url) + "/"

    def of_site(self, url: str) -> Chain | None:
        """Return the stand-in of a URL's site, if it has one."""
        site = site_of(url)
        if site not in self.probes:
            self.probes[site] = self.probe(self.folder_for(url))
        return self.probes[site] if self.is_stand_in(self.probes[site]) else None

    def matches(self, url: str, chain: Chain, probe: Chain) -> bool:
        page = chain.response.page
        if not (page and page.resembles(probe.response.page)):
            return False
        # If unknown names redirect to some page, that page's own address is still sound.
        is_redirected = self.probe_name not in probe.end.partition("?")[0]
        return not (is_redirected and page_name(url) == page_name(chain.end))

    def says_error(self, probe: Chain) -> bool:
        address = path_of(probe.end.partition("?")[0])
        is_named_so = self.probe_name not in address and compiled(SAYS_ERROR).search(address)
        return probe.has_trait(Trait.ERROR) or bool(is_named_so)

    def verdict_on(self, visit: Visit, chain: Chain) -> Verdict:
        """Judge an internal page that its status calls sound."""
        probe = self.of_site(chain.end)
        if not (probe and self.matches(visit.url, chain, probe)):
            return OK
        folder = self.folder_for(chain.end)
        if page_name(visit.url) in ("", page_name(folder)):
            return OK  # Many sites use their front page as the stand-in.
        if self.says_error(probe):
            front = self.navigator.follow_own(folder, lambda url: Job(url, READ_PAGE, survey=True))
            if front.redirects or not self.matches(visit.url, front, probe):
                return Verdict("broken", "soft-404")
        if Role.START in visit.roles:
            return OK
        is_no_page = Role.ASSET in visit.roles or is_asset(visit.url)
        return Verdict("broken" if is_no_page else "unverified", "soft-404")

    def in_folders(self, visits: Iterable[Visit]) -> Iterator[Visit]:
        """Yield the visits that led to the stand-in of a single folder, such as /products/.

        Only folders whose pages an application made are probed. Of those that differ just in a
        number, the first is taken for all.
        """
        pages = (v for v in visits if v.verdict is OK and self.may_be_in_folder(v.chain))
        folders = {
            min(parent_of(visit.chain.end) for visit in group): group
            for group in grouped(pages, lambda v: family_of(parent_of(v.chain.end))).values()
            if len(group) > 1 or group[0].chain.has_trait(Trait.ERROR)
        }
        for folder, probe in self.navigator.wait_for(folders, self.probe).items():
            group = folders[folder] if self.is_stand_in(probe) else []
            alike = {visit for visit in group if self.matches(visit.url, visit.chain, probe)}
            # A folder that gives one page for every name may simply ignore names, as it does in
            # /questions/12/any-title.
            beside = {visit for visit in group if parent_of(visit.chain.end) == folder}
            if self.says_error(probe) or not beside <= alike:
                # The stand-in may be the folder's index page, whose own address is sound.
                others = (v for v in alike if page_name(v.url) != page_name(folder))
                yield from (visit for visit in others if Role.START not in visit.roles)

    def may_be_in_folder(self, chain: Chain) -> bool:
        end, response = chain.end, chain.response
        if response.ready_made or not (response.page and response.page.fingerprints) or "?" in end:
            return False
        is_ours = self.scope.is_internal_web(end) and len(segments_of(end)) > 0
        return is_ours and parent_of(end) != self.folder_for(end)


# == Families ======================================================================================

# Filters, calendars and session ids make URLs without end. A URL that could be one of those is a
# member of a family, which holds all that differ from it only in their query or in numbers.
#
# A site's vocabulary is finite, and that tells an endless family from a large one. A member's page
# is news if it has a word that no member has shown yet, or a new link that is no member. What such
# a page links to is always requested. Members that only other members link to are requested until
# --max-variants of them have been spent since the family's last news.
#
# This is decided in rounds, each when all the pages of the last are in, and in sorted order. So
# the timing of answers cannot change which pages are read.

DEEP = 10  # Clicks. In an endless series of numbered paths, each is a click further than the last.


def is_member(url: str, depth: int) -> bool:
    if not is_web(url):
        return False
    return "?" in url or ";" in url or (depth > DEEP and bool(compiled(r"\d").search(path_of(url))))


def leads_on(url: str, depth: int, scope: Scope) -> bool:
    """Say whether a URL is a member whose page will be read, and so may lead to more members."""
    return is_member(url, depth) and scope.follows(url, depth)


class Families:
    """Holds back the links that may lead on without end, and says when to request them."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.unweighed: dict[str, tuple[Page, int, list[str]]] = {}  # With their depth and links.
        self.is_news: dict[str, bool] = {}  # For each page that has been weighed.
        self.seen: set[str] = set()  # The words and the other links of those pages.
        self.spent: Counter[str] = Counter()
        self.held: dict[str, dict[str, int]] = defaultdict(dict)  # Links and depths, by family.
        # Links with a query that were found on nofollow pages. They are never given an allowance.
        self.nofollow = self.held[""]
        # Sites whose start page is itself nofollow, as on a staging copy. We ignore it there.
        self.staging_sites: set[str] = set()

    def take_page(self, url: str, page: Page, depth: int) -> list[str]:
        """Return the links of a page that are to be checked at once, and hold the others."""
        links = page.links
        self.unweighed.pop(url, None)  # Reached by a shorter route, it may be a member no more.
        if Trait.NOFOLLOW in page.traits and is_web(url) and site_of(url) not in self.staging_sites:
            barred = {link for link in links if "?" in link and self.scope.is_internal(link)}
            for link in barred:
                self.nofollow[link] = min(depth + 1, self.nofollow.get(link, FAR))
            links = [link for link in links if link not in barred]
        if page.kind != "html" or not is_member(url, depth):
            return links
        urls = ((link, link.partition("#")[0]) for link in links)
        members = {link for link, target in urls if leads_on(target, depth + 1, self.scope)}
        members.difference_update(page.assets)
        self.unweighed[url] = page, depth + 1, list(members)
        return [link for link in links if link not in members]

    def weigh(self, url: str, page: Page, depth: int) -> None:
        """Record whether a page shows a new word, non-member link, or asset without a query."""
        known = len(self.seen)
        urls = (link.partition("#")[0] for link in page.links if is_web(link))
        self.seen.update(other for other in urls if not is_member(other, depth))
        self.seen.update(other for other in page.assets if is_web(other) and "?" not in other)
        self.seen.update((page.words or "").split())
        self.is_news[url] = len(self.seen) > known
        if self.is_news[url]:
            self.spent[family_of(url)] = 0

    def next_round(self, visited: Collection[str]) -> list[tuple[str, int]]:
        """Weigh the pages that have come, and return the links to request, with their depths."""
        chosen = []
        for url, (page, depth, members) in sorted(self.unweighed.items()):
            if url not in self.is_news:
                self.weigh(url, page, depth)
            for link in members:
                target = link.partition("#")[0]
                if self.is_news[url] or target in visited or self.scope.skip_reason(target):
                    chosen.append((link, depth))
                else:
                    held = self.held[family_of(target)]
                    held[link] = min(depth, held.get(link, FAR))
        self.unweighed.clear()
        chosen += self.allowed(visited, {link.partition("#")[0] for link, _ in chosen})
        # With nothing else to request, release the held links whose URLs have been visited anyway.
        for held in () if chosen else self.held.values():
            reached = [link for link in held if link.partition("#")[0] in visited]
            chosen += [(link, held.pop(link)) for link in reached]
        return chosen

    def allowed(self, visited: Collection[str], chosen: set[str]) -> Iterator[tuple[str, int]]:
        """Spend each family's allowance, first on the simplest and then on the nearest links."""
        for family, held in self.held.items():
            allowance = self.scope.options.max_variants - self.spent[family] if family else 0
            ranked = ((link.count("&"), depth, link) for link, depth in held.items())
            for _, _, link in heapq.nsmallest(allowance, ranked):
                url = link.partition("#")[0]
                self.spent[family] += url not in visited and url not in chosen
                chosen.add(url)
                yield link, held.pop(link)

    def left(self) -> dict[str, dict[str, int]]:
        """Return the links of each family whose allowance ran out."""
        most = self.scope.options.max_variants
        return {name: held for name, held in self.held.items() if held and self.spent[name] >= most}


# == Logins ========================================================================================

# --login does what a browser would: it gets the page, fills in the form that asks for a password,
# sends it, and keeps the cookies that are set on the way. A login can end without a word, so it
# counts as holding only if a page offers a way to sign out, and still does at the end of the run.

UNTYPED_INPUTS = word_set("hidden checkbox radio submit image button reset file select textarea")


class Field(NamedTuple):
    """An input, a button, a select or a textarea."""

    type: str
    attributes: dict[str, str]
    values: list[str]  # What it sends if nobody touches it.

    @property
    def is_for_typing(self) -> bool:
        """Forms catch robots with fields that a person cannot see or reach."""
        attributes = self.attributes
        is_undisplayed = re.search("display: *none", attributes.get("style", ""))
        is_decoy = "hidden" in attributes or is_undisplayed or attributes.get("tabindex") == "-1"
        return not (is_decoy or self.type in UNTYPED_INPUTS)


class Form(NamedTuple):
    attributes: dict[str, str]
    fields: list[Field]

    def of_type(self, *types: str) -> list[Field]:
        return [field for field in self.fields if field.type in types]

    @property
    def passwords(self) -> list[Field]:
        """A form that shows its password field only in a second step still has one."""
        found = self.of_type("password")
        return [field for field in found if field.is_for_typing] or found

    def setting(self, name: str) -> str:
        """Return the action, method or enctype. The button that is pressed may override it."""
        overrides = next((button.attributes for button in self.of_type("submit", "image")), {})
        return overrides.get(f"form{name}", self.attributes.get(name, ""))

    def filled_in(self, username: str, password: str) -> Iterator[tuple[str, str]]:
        """Type the name into the nearest empty field, and press the first button."""
        secret = self.passwords[0]
        n = self.fields.index(secret)
        nearest = [*reversed(self.fields[:n]), *self.fields[n + 1 :]]
        names = [field for field in nearest if field.is_for_typing and field.type != "password"]
        names.sort(key=lambda field: any(field.values))
        typed = {id(field): username for field in names[:1]}
        typed[id(secret)] = password
        pressed = self.of_type("submit", "image")[:1]
        for field in self.fields:
            name = field.attributes.get("name", "")
            if field.type == "image" and field is pressed[0]:
                yield from ((f"{name}.{axis}".lstrip("."), "0") for axis in "xy")
            elif name and (field.type not in ("submit", "image") or field is pressed[0]):
                values = [typed[id(field)]] if id(field) in typed else field.values
                yield from ((name, value) for value in values)


def selected_options(markup: str, is_multiple: bool) -> list[str]:
    """Return what a select sends, given its content: the selected options, or else the first."""
    options = {}
    for tag, text in compiled(r"(?i)(<option\b[^<>]*>)([^<]*)").findall(markup):
        attributes = element_of(tag).attributes
        if "disabled" not in attributes:
            options[attributes.get("value", visible_text(text))] = "selected" in attributes
    selected = [value for value, is_selected in options.items() if is_selected]
    return selected if selected or is_multiple else list(options)[:1]


def field_at(markup: Markup, text: str) -> Field:
    attributes = element_of(text[markup.start : markup.end]).attributes
    if markup.name == "select":
        content = text[markup.end : raw_text_end("select", text, markup.end)]
        return Field("select", attributes, selected_options(content, "multiple" in attributes))
    if markup.name == "textarea":
        content = html.unescape(text[markup.end : markup.content_end]).removeprefix("\n")
        return Field("textarea", attributes, [content.replace("\n", "\r\n")])
    kind = attributes.get("type", "submit" if markup.name == "button" else "text").lower()
    if kind in ("checkbox", "radio"):
        values = [attributes.get("value", "on")] if "checked" in attributes else []
    else:
        values = [] if kind in ("button", "reset") else [attributes.get("value", "")]
    return Field(kind, attributes, values)


def login_form(text: str) -> Form | None:
    """Return the first form with one password field. One that asks for a new one comes last."""
    forms: list[Form] = []
    fields: list[tuple[Field, Form | None]] = []  # Each with the form that it stands in.
    open_form = None
    for markup in Scanner().markup_in(text):
        if markup.end > len(text):
            break
        if markup.name == "form" and not open_form:
            open_form = Form(element_of(text[markup.start : markup.end]).attributes, [])
            forms.append(open_form)
        elif markup.name == "/form":
            open_form = None
        elif markup.name in ("input", "button", "select", "textarea"):
            fields.append((field_at(markup, text), open_form))
    by_id = {form.attributes.get("id"): form for form in reversed(forms)}
    for field, form in fields:
        owner = by_id.get(field.attributes["form"]) if "form" in field.attributes else form
        if owner and "disabled" not in field.attributes:
            owner.fields.append(field)
    fitting = (form for form in forms if len(form.passwords) == 1)
    return min(fitting, key=lambda f: changes_password(f.passwords[0].attributes), default=None)


def encode_form(form: Form, fields: Iterable[tuple[str, str]], charset: str) -> tuple[str, bytes]:
    """Return the Content-Type and the body that a browser would send from a page in `charset`."""
    labels = form.attributes.get("accept-charset", "").replace(",", " ").split()
    codec = next(filter(None, map(web_codec, labels)), charset)
    codec = "utf-8" if codec.startswith("utf") else codec
    errors = "surrogateescape" if codec == "utf-8" else "xmlcharrefreplace"
    if form.setting("enctype").lower() != "multipart/form-data":
        body = urlencode(list(fields), encoding=codec, errors=errors)
        return "application/x-www-form-urlencoded", body.encode()
    boundary = os.urandom(16).hex()
    part = '--{}\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
    parts = [part.format(boundary, name.replace('"', "%22"), value) for name, value in fields]
    body = "".join([*parts, f"--{boundary}--\r\n"])
    return f"multipart/form-data; boundary={boundary}", body.encode(codec, errors)


class CannotSignIn(Exception):
    """The form could not be found or sent."""


class Login:
    """Signs in, and gathers the evidence on whether the login holds."""

    def __init__(self, navigator: Navigator) -> None:
        self.navigator = navigator
        self.options = navigator.options
        self.scope = navigator.scope
        self.access = navigator.scope.access
        self.was_refused = False  # The form came back, or gave an error.
        # The answer when a page that had offered a way to sign out was asked for again at the end.
        self.last_look: Chain | None = None

    def sign_in(self, login_url: str) -> None:
        """Put a session's cookies into the jar. The start page will tell if they are good."""
        chain = self.visit(login_url)
        page, status = chain.response.page, chain.response.status or 0
        form = login_form(page.text) if page else None
        if status >= 400 and not form:
            advice = "; for Basic authentication, leave out --login" if status == 401 else ""
            raise CannotSignIn(f"the page gave {status}{advice}")
        if not (page and form and form.setting("method").lower() == "post"):
            raise CannotSignIn("the page has no form that posts a password (JavaScript is not run)")
        action, base = trim(form.setting("action")), html_links([page.text]).base
        (target,), _ = Linker().join([action], chain.end, base if action else None, page.charset)
        fields = form.filled_in(self.options.username or "", self.options.password or "")
        body = encode_form(form, fields, page.charset)
        answer = self.visit(target.partition("#")[0], body).response
        has_come_back = answer.page and login_form(answer.page.text)
        self.was_refused = bool(has_come_back) or (answer.status or 0) >= 400

    def visit(self, url: str, form: tuple[str, bytes] | None = None) -> Chain:
        def plan(hop: str, redirects: Sequence[Redirect]) -> Job | str:
            if not is_web(hop):
                raise CannotSignIn("it leads to an address that is not http or https")
            if not form:
                return Job(hop, READ_TEXT, "login page")
            if any(redirect.status not in (307, 308) for redirect in redirects):
                # Allow queries, which single sign-on needs, but stop at a path that may act.
                is_past_sign_in = path_acts(hop.partition("?")[0]) and not signs_in(hop)
                return "action" if is_past_sign_in else Job(hop, READ_TEXT, "after login")
            if not self.access.is_named(origin_of(hop)):
                advice = "name that host with --accepted-hosts if you trust it"
                raise CannotSignIn(f"the password would go to {origin_of(hop)}; {advice}")
            return Job(hop, READ_TEXT, "login", form=form)

        follow = functools.partial(self.navigator.follow, plan=plan)
        chain = self.navigator.wait_for([url], follow)[url]
        if chain.response.error not in (None, "action"):
            raise CannotSignIn(f"{chain.end.partition('?')[0]} gave {chain.response.error}")
        self.access.cookies.add(chain.cookies)
        return chain

    def look_again(self, visits: Iterable[Visit]) -> None:
        """Ask once more for the nearest page that offered a way to sign out."""
        offers = [(v.depth, v.chain.end) for v in visits if self.offers(v.chain, Trait.SIGN_OUT)]
        for _, url in sorted(offers)[:1]:
            follow = functools.partial(self.navigator.follow_test, "last look")
            self.last_look = self.navigator.wait_for([url], follow).get(url)

    def offers(self, chain: Chain, trait: str) -> bool:
        return chain.has_trait(trait) and self.scope.is_internal(chain.end)

    def failure(self, visits: Collection[Visit], was_signed_in: bool) -> str | None:
        """Return why the login does not hold, unless it does or there is no sign either way."""
        if self.options.no_login_check and not self.was_refused:
            return None
        if self.last_look and is_trouble(last := self.last_look.response):
            return f"the login could not be confirmed at the end ({last.status or last.error})"
        sign = self.sign_of_no_login(visits, was_signed_in)
        new_cookies = "get new cookies; if they are no login, give --no-login-check"
        advice = "check the name and the password" if self.options.login else new_cookies
        return sign and f"the login does not hold ({sign}): {advice}"

    def sign_of_no_login(self, visits: Collection[Visit], was_signed_in: bool) -> str | None:
        ours = [visit for visit in visits if visit.verdict and self.scope.is_internal(visit.url)]
        if self.last_look and not self.last_look.has_trait(Trait.SIGN_OUT):
            return "it ended during the run"
        if not ours or any(self.offers(visit.chain, Trait.SIGN_OUT) for visit in ours):
            return None
        if self.was_refused:
            return "the form was not accepted"
        if any(v.verdict == verdict_for("login") or v.chain.response.status == 401 for v in ours):
            return "links ask for a login, and no page offers to sign out"
        if any(self.offers(visit.chain, Trait.SIGN_IN) for visit in ours):
            return "the pages offer to sign in, and none to sign out"
        if was_signed_in and not all(is_trouble(visit.chain.response) for visit in ours):
            return "the last complete run saw a way to sign out, and this one did not"
        return None


def held_back(visits: Iterable[Visit]) -> list[str]:
    """Return the URLs skipped as actions, less sign-out links: candidates for --safe."""
    urls = {visit.chain.end for visit in visits if visit.verdict == verdict_for("action")}
    return sorted(url for url in urls if not any(map(says_sign_out, names_in(url))))


# == Crawl =========================================================================================

# One thread owns all the state of a crawl, and workers only answer jobs. The Visitor takes one URL
# to a Chain and a verdict, and the Crawler goes on from the pages that it may follow. What that
# returns is plain data, from which the later sections make the report.

MOST_HALVINGS = 6  # They take the widest window down to one request.
SETTLING_TIME = 1.0  # Seconds for which a verdict is kept from the watcher, as an outage may show.


class Crawl:
    """All that a crawl has found out."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.options = setup.options
        self.scope = Scope(setup)
        self.began = time.monotonic()
        self.visits: dict[str, Visit] = {}  # By URL.
        self.links: dict[str, int] = {}  # The depth of each link on the pages, fragment and all.
        self.pages: dict[str, Page] = {}  # Those whose links were taken.
        self.page_depths: dict[str, int] = {}
        self.families_left: dict[str, dict[str, int]] = {}  # The links of each, and their depths.
        self.stand_ins: dict[str, Chain] = {}  # By site, what its probe led to.
        self.missing_sitemaps: list[str] = []
        self.is_signed_in = False  # A page still offered a way to sign out at the end.
        self.is_offline = False
        # Whether any answers were retracted. If so, some links may be only from an outage's pages.
        self.has_retractions = False
        self.stopped: str | None = None  # Why it ended early.
        self.login_failure: str | None = None
        self.robots_failure: str | None = None

    def sound_chains(self, *roles: str) -> list[Chain]:
        """Return the chains of the links that work, or of those with one of these roles."""
        visits = (v for v in self.visits.values() if not roles or not v.roles.isdisjoint(roles))
        return [visit.chain for visit in visits if visit.verdict is OK]


# Some answers look sound or dead one by one, and otherwise only when the whole crawl is in view.


def overloaded_visits(crawl: Crawl, navigator: Navigator) -> Iterator[list[Visit]]:
    """Yield visits to ask again under less load, for as long as the crawl still has any.

    An overloaded application may give many URLs one error page, with status 200, and serve the
    scheduler's control all the same. So two URLs of each such group are asked again, with no load
    beside them. If either page is then another, the group's page was an error.
    """
    errors: set[str] = set()  # By fingerprint.
    for attempt in range(MOST_HALVINGS):
        follow = functools.partial(navigator.follow_test, f"second look {attempt}")
        overloaded: list[Visit] = []
        for fingerprint, group in lookalikes(crawl).items():
            urls, ends = [visit.url for visit in group], {visit.chain.end for visit in group}
            doubted = [min(urls), max(urls)] if len(urls) > 1 and fingerprint not in errors else []
            for chain in navigator.wait_for(doubted, follow).values():
                page = chain.response.page
                is_one_page = ends == {chain.end}  # Its text may simply change with each request.
                if page and fingerprint not in page.fingerprints and not is_one_page:
                    errors.add(fingerprint)
            overloaded += group if fingerprint in errors else ()
        if not overloaded:
            return
        yield overloaded


def lookalikes(crawl: Crawl) -> dict[str, list[Visit]]:
    """Group by fingerprint the application's pages that lead nowhere or speak of an error."""
    groups = defaultdict(list)
    for visit in crawl.visits.values():
        chain, page = visit.chain, visit.chain.response.page
        if visit.verdict is not OK or chain.response.ready_made or not (page and page.fingerprints):
            continue
        is_ours = crawl.scope.is_internal_web(chain.end)
        if is_ours and (not page.packed_links or Trait.ERROR in page.traits):
            groups[min(page.fingerprints)].append(visit)
    return groups


def is_unreached(response: Response) -> bool:
    """Say whether a request never got to its host. A refusal without a status is a proxy's."""
    reasons = "dns", "connect", "timeout", "host-down", "refused"
    return response.error in reasons and not response.status


def is_offline(crawl: Crawl, navigator: Navigator) -> bool:
    """Say whether three or more other hosts were tried, and not one was reached.

    Answers from the cache show nothing either way, so a few of those are asked for anew.
    """
    chains = (visit.chain for visit in crawl.visits.values())
    answered = (chain for chain in chains if chain.response.status or is_trouble(chain.response))
    asked = [chain for chain in answered if not crawl.scope.is_internal(chain.end)]
    fresh = [chain for chain in asked if not chain.response.cached]
    hosts = {endpoint_of(chain.end)[0] for chain in fresh}
    if len(hosts) < 3 or not all(is_unreached(chain.response) for chain in fresh):
        return False
    cached = {site_of(chain.end): chain.end for chain in asked if chain.response.cached}
    follow = functools.partial(navigator.follow_test, "network")
    tests = navigator.wait_for(list(cached.values())[:3], follow).values()
    return all(is_unreached(chain.response) for chain in tests)


class Visitor:
    """Decides what to ask for one Visit, and what the answers mean. It changes no visit."""

    def __init__(self, navigator: Navigator, stand_ins: StandIns) -> None:
        self.navigator = navigator
        self.stand_ins = stand_ins
        self.scope = navigator.scope
        self.options = navigator.options

    def follow(self, visit: Visit) -> Chain:
        plan = functools.partial(self.plan_hop, visit)
        return self.navigator.follow(visit.url, plan, once=self.options.no_redirects)

    def plan_hop(self, visit: Visit, url: str, redirects: Sequence[Redirect]) -> Job | str:
        """The gate that every hop of every link passes. Return its job, or why it is skipped."""
        scope, is_start = self.scope, Role.START in visit.roles
        if is_start:
            reason = scope.skip_reason_after_start(url) if redirects else None
        else:
            reason = scope.skip_reason(url, is_link=Role.SITEMAP not in visit.roles)
        if reason or not is_web(url):
            return reason or Job(url, self.read_level(visit, url))
        internal = scope.is_internal(url)
        # Another site's robots.txt keeps us from reading it, but not from checking our own links.
        if not self.robots_allow(visit, url) and (internal or Role.FROM_INSIDE not in visit.roles):
            return "robots"
        survey = is_start or (internal and self.stand_ins.of_site(url) is not None)
        read = max(self.read_level(visit, url), READ_PAGE if survey else READ_NOTHING)
        save = bool(self.options.mirror) and (is_start or (internal and scope.is_within(url)))
        by_head = self.options.method == "head"
        may_peek = (is_opaque_file(url) and (internal or by_head)) or (by_head and not read)
        peek = may_peek and not save and read <= READ_PAGE
        wants_words = leads_on(url, visit.depth, scope)
        return Job(url, read, "", survey, wants_words, peek, save, is_start)

    def read_level(self, visit: Visit, url: str) -> int:
        if Role.START in visit.roles or Role.SITEMAP in visit.roles:
            return READ_SITEMAP
        is_wanted = self.wants_links(visit, url, "css") or self.needs_anchors(visit, url)
        return READ_PAGE if is_wanted and not is_trap(url) else READ_NOTHING

    def wants_links(self, visit: Visit, url: str, kind: str | None) -> bool:
        """Say whether the links at a URL are to be checked, if it has a document of this kind."""
        roles = visit.roles
        if kind in SITEMAP_KINDS or Role.START in roles:
            return Role.START in roles or Role.SITEMAP in roles
        is_listed = Role.IN_SITEMAP in roles and self.scope.is_within(url)
        is_sheet = Role.SHEET in roles and kind == "css"
        is_wanted = self.scope.follows(url, visit.depth) or is_listed or is_sheet
        return is_wanted and self.robots_allow(visit, url)

    def needs_anchors(self, visit: Visit, url: str) -> bool:
        return Role.ANCHORED in visit.roles and self.scope.checks_anchors(url)

    def robots_allow(self, visit: Visit, url: str) -> bool:
        """A start URL is always allowed, but waits to learn the Crawl-delay."""
        if not self.scope.obeys_robots(url, Role.IN_SITEMAP in visit.roles):
            return True
        return self.navigator.robots_for(url).allows(url) or Role.START in visit.roles

    def verdict_on(self, visit: Visit, chain: Chain) -> Verdict:
        verdict, end = judge(visit.url, chain, self.scope), chain.end
        if verdict is not OK or not chain.response.is_page:
            return verdict
        if is_trap(end) and Role.START not in visit.roles and self.wants_links(visit, end, None):
            return verdict_for("trap")
        return self.stand_ins.verdict_on(visit, chain) if self.scope.is_internal_web(end) else OK

    def must_be_fresh(self, visit: Visit, chain: Chain, verdict: Verdict) -> bool:
        """No problem, missing anchor or patch may rest on what only an earlier run was told."""
        if verdict is not OK:
            return verdict.verdict != "skipped"
        minds_moves = self.options.fail_on == "redirect" or format_of(self.options) == "patch"
        return self.needs_anchors(visit, chain.end) or (minds_moves and bool(moved_to(chain)))

    def is_settled(self, visit: Visit, verdict: Verdict) -> bool:
        """Say whether a verdict stands, whatever the rest of the crawl and the Judge may find."""
        chain = visit.chain
        if verdict.verdict == "ok":
            may_be_stand_in = chain.redirects or self.stand_ins.may_be_in_folder(chain)
            return not (may_be_stand_in or is_file(visit.url))
        # These are the cases that `Judge.reconsider` may make offline, script or example.
        may_be_reconsidered = chain.response.status in (None, 406) or is_example(chain)
        return verdict.verdict == "broken" and not may_be_reconsidered


class Crawler:
    """Keeps the frontier: it turns the links of pages into visits, and has each visited."""

    def __init__(self, setup: Setup, answers: Answers) -> None:
        self.setup = setup
        self.options = setup.options
        self.answers = answers
        self.crawl = Crawl(setup)
        self.scope = self.crawl.scope
        self.visits = self.crawl.visits
        self.navigator = Navigator(self.scope, answers)
        self.stand_ins = StandIns(self.navigator)
        self.visitor = Visitor(self.navigator, self.stand_ins)
        self.families = Families(self.scope)
        self.frontier: deque[Visit] = deque()
        self.waiting: dict[str, list[Visit]] = {}  # For the answer with each key.
        self.too_deep: dict[Visit, None] = {}  # They wait until no shorter route can turn up.
        self.unannounced: deque[tuple[float, Visit]] = deque()
        self.outside_links: dict[str, int] = {}  # On other sites' pages. They join `crawl.links`.

    # The phases

    def run(self, was_signed_in: bool) -> Crawl:
        crawl, login, login_url = self.crawl, Login(self.navigator), self.setup.access.login_url
        try:
            if login_url:
                login.sign_in(login_url)
            self.run_phases()
            login.look_again(self.visits.values())
        except Stopped as stop:
            crawl.stopped = str(stop)
        except CannotSignIn as cause:
            crawl.login_failure = f"cannot sign in at {login_url.partition('?')[0]}: {cause}"
        if self.answers.overflowed and not crawl.stopped:
            crawl.stopped = f"stopped at {self.options.max_urls:,} URLs, the --max-urls"
        if self.options.has_session and not crawl.login_failure:
            crawl.login_failure = login.failure(self.visits.values(), was_signed_in)
        crawl.is_signed_in = bool(login.last_look)
        crawl.robots_failure = self.navigator.robots_failure
        crawl.stand_ins = self.stand_ins.probes
        crawl.families_left = self.families.left()
        self.record_held_links()
        return crawl

    def run_phases(self) -> None:
        self.open_starts()
        if self.options.sitemap:
            self.find_sitemaps()
        self.visit_all()
        # Test whether the last page was a maintenance notice. Small sites are spared that request,
        # unless earlier runs found problems, which an unnoticed outage would make look fixed.
        had_problems = self.answers.store and self.answers.store.past_problems()
        self.answers.scheduler.doubt_last_pages(fewest=2 if had_problems else 20)
        self.visit_all()
        for visits in overloaded_visits(self.crawl, self.navigator):
            self.answers.scheduler.halve_load(visit.chain.end for visit in visits)
            for visit in visits:
                self.answers.retract(visit.chain.end, visit.chain.keys)
            self.revisit_retracted()
            self.visit_all()
        for visit in list(self.stand_ins.in_folders(self.visits.values())):
            visit.verdict = verdict_for("soft-404")
        self.crawl.is_offline = is_offline(self.crawl, self.navigator)

    def open_starts(self) -> None:
        """The start URLs decide what is internal, so all are opened before any link is taken."""
        scope, start_urls, files = self.scope, self.setup.start_urls, self.setup.start_files
        chosen = {file for file in files if scope.is_within(file) and not scope.is_excluded(file)}
        chosen.update(self.setup.tree.targets.keys() & files)
        if files and not (chosen or start_urls):
            raise UsageError("nothing to check: every file is excluded")
        for link in start_urls:
            self.crawl.links[link] = 0
            self.add(link, 0, Role.START)
        self.advance(self.open_start)
        # Probing beside the start page saves a round trip, but must not race a login's renewal.
        if len(start_urls) == 1 and not self.setup.access.sends_credentials(start_urls[0]):
            with contextlib.suppress(Pending):
                self.stand_ins.probe(directory_of(start_urls[0].partition("#")[0]))
        while self.frontier or not self.answers.pending.isdisjoint(self.waiting):
            self.work(self.open_start)
        self.waiting.clear()
        self.frontier += self.visits.values()  # The starts again, this time for their links.
        for link in files:
            self.add(link, 0, Role.START if link in chosen else Role.FROM_INSIDE)

    def find_sitemaps(self) -> None:
        """A site names its sitemaps in robots.txt, or else may have one at the usual address."""
        navigator = self.navigator
        guesses = [top + "sitemap.xml" for top in self.setup.tree.directories]
        origins = set(map(origin_of, self.scope.start_directories.values()))
        for origin, chain in navigator.wait_for(origins, navigator.follow_robots).items():
            if chain.response.page and chain.response.page.links:
                self.expand(chain.end, chain.response.page, 0)
            else:
                guesses.append(origin + "/sitemap.xml")
        follow = functools.partial(navigator.follow_own, job_for=lambda url: Job(url, READ_SITEMAP))
        for url, chain in navigator.wait_for(guesses, follow).items():
            page = chain.response.page
            if is_trouble(chain.response) or (page and page.kind in SITEMAP_KINDS):
                self.add(url, 0, Role.SITEMAP)
            else:
                self.crawl.missing_sitemaps.append(url)

    def visit_all(self) -> None:
        while True:
            # Once all pages are in, the families have their round. Links past --depth come last.
            while not (self.frontier or self.answers.pending_pages):
                links = self.families.next_round(self.visits)
                for link, depth in links:
                    self.add_links([link], depth, self.scope.is_internal(link))
                if not links:
                    self.frontier += self.too_deep
                    self.too_deep.clear()
                    break
            if not (self.frontier or self.answers.is_busy):
                return
            self.work(self.visit)

    def record_held_links(self) -> None:
        for links in self.outside_links, *self.families.held.values():
            for link, depth in links.items():
                self.crawl.links[link] = min(depth, self.crawl.links.get(link, FAR))
        for link, depth in self.families.nofollow.items():
            if (url := link.partition("#")[0]) not in self.visits:
                reason = self.scope.skip_reason(url) or "nofollow"
                visit = self.visits[url] = Visit(url)
                visit.depth = depth
                self.record(visit, Chain(url, Response(error=reason)), verdict_for(reason))

    # The loop

    def work(self, step: Callable[[Visit], None]) -> None:
        """Advance some visits, make the requests that are due, and take the answers."""
        answers = self.answers
        self.advance(step)
        is_round_due = self.families.unweighed and not answers.pending_pages
        answers.exchange(may_wait=answers.is_busy and not (self.frontier or is_round_due))
        for key in drained(answers.arrived):
            self.frontier += self.waiting.get(key, ())
            # If the body was not read, a later job may fetch it and fail. These visits then need a
            # new verdict, so they stay in `waiting` until an answer is complete.
            if answers.responses.get(key, Response()).covers == READ_TEXT:
                self.waiting.pop(key, None)
        self.revisit_retracted()
        while self.unannounced and self.unannounced[0][0] < time.monotonic() - SETTLING_TIME:
            self.announce(self.unannounced.popleft()[1])

    def advance(self, step: Callable[[Visit], None]) -> None:
        """Take only so many visits at a time that the workers stay fed and Ctrl-C is heard."""
        for visit in itertools.islice(drained(self.frontier), 256):
            try:
                step(visit)
            except Pending as pending:
                self.waiting.setdefault(pending.key, []).append(visit)

    def revisit_retracted(self) -> None:
        """Start again on each link that has passed through a URL whose answer was retracted."""
        urls = self.answers.retracted
        for visit in self.visits.values() if urls else ():
            hops = visit.url, *(hop.url for hop in visit.chain.redirects)
            if visit.verdict and not urls.isdisjoint(hops):
                visit.chain, visit.verdict = NOWHERE, None
                self.enqueue(visit)
                self.crawl.has_retractions = True
        for url in urls:
            for table in self.crawl.pages, self.crawl.page_depths, self.families.is_news:
                table.pop(url, None)
        urls.clear()

    # From a page to visits

    def expand(self, url: str, page: Page, depth: int) -> None:
        """Take the links of a page."""
        if url not in self.crawl.pages and not self.answers.log.disabled:
            self.answers.log.info("read %s (depth %d)", self.setup.display.link(url), depth)
        self.crawl.pages[url] = page
        self.crawl.page_depths[url] = depth
        if page.kind in (*SITEMAP_KINDS, "text"):
            for link in filter(None, page.links):
                self.add_links([link], 0, from_inside=True)
                self.add(link, 0, Role.IN_SITEMAP if page.kind == "urlset" else Role.SITEMAP)
            return
        links = self.families.take_page(url, page, depth)
        self.add_links(links, depth + 1, self.scope.is_internal(url))
        for loaded, role in (page.sheets, Role.SHEET), (page.assets, Role.ASSET):
            for link in loaded:
                if link.partition("#")[0] in self.visits:
                    self.add(link, depth + 1, role)

    def add_links(self, links: Iterable[str], depth: int, from_inside: bool) -> None:
        depths = self.crawl.links if from_inside else self.outside_links
        role = Role.FROM_INSIDE if from_inside else None
        for link in links:
            if depth < depths.get(link, FAR) and link:
                depths[link] = depth
                self.add(link, depth, role)

    def add(self, link: str, depth: int, role: str | None) -> None:
        url, _, fragment = link.partition("#")
        visit = self.visits.get(url) or self.visits.setdefault(url, Visit(url))
        roles = visit.roles
        if role and role not in roles:
            roles = with_role(roles, role)
        if fragment and Role.ANCHORED not in roles and needs_target(fragment):
            roles = with_role(roles, Role.ANCHORED)
        if depth < visit.depth or roles is not visit.roles:
            visit.depth = min(depth, visit.depth)
            visit.roles = roles
            self.enqueue(visit)

    def enqueue(self, visit: Visit) -> None:
        if visit.depth > self.scope.deepest and Role.SHEET not in visit.roles:
            self.too_deep[visit] = None
        elif not visit.is_queued:
            visit.is_queued = True
            self.frontier.append(visit)

    # From a visit to a verdict

    def open_start(self, visit: Visit) -> None:
        """Make internal the site that a start URL leads to. Its page waits for the other starts."""
        chain = self.visitor.follow(visit)
        verdict = judge(visit.url, chain, self.scope)
        if verdict.verdict != "skipped" and verdict.reason != "login" and is_web(chain.end):
            self.scope.adopt_site(chain.end)
        jar = self.setup.access.cookies
        if chain.cookies and jar.header_for(chain.end):
            jar.renew(chain.cookies)
            renewed = jar.added_to(Job(chain.end, READ_PAGE), ())
            self.answers.offer_as_control(renewed, chain.response)
        if chain.response.page:
            # The page may have needed cookies that its redirects set. File it under its plain URL
            # too, so that links to it use this answer instead of asking without those cookies.
            self.answers.responses.setdefault(chain.end, chain.response)
        if chain.has_trait(Trait.NOFOLLOW):
            self.families.staging_sites.add(site_of(chain.end))
        if verdict is not OK:
            self.record(visit, chain, verdict)

    def visit(self, visit: Visit) -> None:
        """Judge a visit, and go on from its page."""
        chain = self.visitor.follow(visit)
        verdict, end, page = self.visitor.verdict_on(visit, chain), chain.end, chain.response.page
        if chain.cached and self.visitor.must_be_fresh(visit, chain, verdict):
            self.answers.invalidate(chain.cached)
            self.frontier.append(visit)
            return
        visit.is_queued = False
        self.record(visit, chain, verdict)
        if verdict is not OK or not page:
            return
        is_nearer = visit.depth < self.crawl.page_depths.get(end, FAR)
        if is_nearer and self.visitor.wants_links(visit, end, page.kind):
            self.expand(end, page, visit.depth)
        # This page sends its readers on to another, so the wanted anchors may be on that one.
        if page.refresh and self.visitor.needs_anchors(visit, end):
            self.add(page.refresh, visit.depth + 1, Role.ANCHORED)

    def record(self, visit: Visit, chain: Chain, verdict: Verdict) -> None:
        is_wanted = verdict.verdict == "broken" or self.answers.watcher.wants_sound_links
        if is_wanted and verdict != visit.verdict:
            self.unannounced.append((time.monotonic(), visit))
        visit.chain = chain
        visit.verdict = verdict

    def announce(self, visit: Visit) -> None:
        may_be_left_over = self.crawl.has_retractions
        if visit.verdict and self.visitor.is_settled(visit, visit.verdict) and not may_be_left_over:
            verdict, reason = visit.verdict
            label = label_for(reason, visit.chain.response.status)
            self.answers.watcher.found(self.setup.display.link(visit.url), verdict, label)


# == Results =======================================================================================

# A link's fragment needs a target on the page that it leads to. What counts as one depends on who
# turns the document into a page: a browser, GitHub, or a site generator.


def letters_and_breaks(name: str, separators: str) -> tuple[str, set[int]]:
    """Return a name's letters and digits, and after how many of them each separator stands."""
    words = compiled(separators).split(unicodedata.normalize("NFKD", name.lower()))
    bare = ["".join(filter(str.isalnum, word)) for word in words]
    letters = "".join(bare)
    return letters, set(itertools.accumulate(map(len, bare))) - {0, len(letters)}


def slug_variants(anchor: str) -> set[str]:
    """Return what generators make of a heading, apart from how they treat its punctuation."""
    unaccented = unicodedata.normalize("NFKD", anchor)
    variants = {anchor, *(each.encode("ascii", "ignore").decode() for each in (anchor, unaccented))}
    variants |= {each.replace("--", "-and-") for each in variants}
    return variants | {each.lstrip("0123456789-") for each in variants}


@functools.lru_cache(maxsize=256)
def slug_index(anchors: frozenset[str]) -> dict[str, list[set[int]]]:
    index = defaultdict(list)
    for anchor in anchors:
        for variant in slug_variants(anchor):
            letters, breaks = letters_and_breaks(variant, "[- ]")
            index[letters].append(breaks)
    return index


def has_slug(anchors: frozenset[str], name: str) -> bool:
    """Say whether some slug style makes this name. All of them keep a heading's words apart."""
    index = slug_index(anchors)
    if "" in index and compiled(r"(?:id|section)?[-_]?\d*").fullmatch(name):
        return True  # A heading with no letters left gets a number.
    letters, breaks = letters_and_breaks(name, r"[-_.:/ ]")
    return any(needed <= breaks for needed in index.get(letters, ()))


def may_transliterate(anchor: str, name: str) -> bool:
    """Say whether a name could be an anchor with its other letters spelled out in ASCII ones."""
    letters = [letter for letter in anchor.lower() if letter.isalnum()]
    plain = [letter for letter in letters if letter.isascii()]
    spelled = [letter for letter in name.lower() if letter.isalnum()]
    others, spare = len(letters) - len(plain), len(spelled) - len(plain)
    # A soft sign becomes nothing, and a Chinese character up to six letters.
    has_room = name.isascii() and 0 < 0.8 * others <= spare <= 6 * others
    rest = iter(spelled)  # Each search goes on where the last ended, so the order must hold.
    return has_room and all(letter in rest for letter in plain)


def lacks_anchor(page: Page, fragment: str) -> bool:
    if page.kind not in ("html", *MARKDOWN_KINDS):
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
    if page.kind != "notebook" and Trait.SOURCE not in page.traits:
        spellings |= {s.lower() for s in spellings} | {unquote(name).removeprefix("user-content-")}
        return page.anchors.isdisjoint(spellings)  # GitHub ignores case here.
    is_automatic = re.match(r"_top$|(?:user-content-)?(?:fn|footnote)(?:ref)?[-:\d]", name)
    return not (is_automatic or has_slug(page.anchors, unquote(name)))


def anchor_page(crawl: Crawl, link: str) -> Page | None:
    """Return the page that must define a link's fragment, if it is to be checked and was read.

    That is the last of any stubs that refresh to another page.
    """
    url, _, fragment = link.partition("#")
    for _hop in range(crawl.options.max_redirects + 1):
        visit = crawl.visits.get(url)
        if not (visit and visit.verdict is OK and visit.chain.fragment is None):
            return None
        page = visit.chain.response.page if crawl.scope.checks_anchors(visit.chain.end) else None
        if not (page and page.refresh and page.refresh != url and lacks_anchor(page, fragment)):
            return page
        # If the refresh URL has its own fragment, it is not in `visits`, so None is returned.
        url = page.refresh
    return None


def anchor_reason(page: Page, fragment: str) -> str:
    """An anchor that a page lacks may yet be made by a generator or a script."""
    if Trait.DRAWN in page.traits:
        return "script"
    if Trait.SOURCE not in page.traits:
        return "anchor"
    foreign = itertools.filterfalse(str.isascii, page.anchors)
    may_be_spelled = any(may_transliterate(each, unquote(fragment)) for each in foreign)
    is_no_slug = re.search("[#^]", unquote(fragment))  # Note-taking programs name blocks so.
    is_open = Trait.DYNAMIC in page.traits or page.kind == "html"
    return "unbuilt" if may_be_spelled or is_no_slug or is_open else "anchor"


class Places:
    """Finds where links occur. Each call of `prepare` is one pass over all the pages."""

    def __init__(self, crawl: Crawl) -> None:
        self.crawl = crawl
        self.display = crawl.setup.display
        self.found: dict[str, list[Source]] = {}
        self.fragments: dict[Source, str] = {}  # Those of the occurrences found that have one.

    def of(self, link: str) -> list[Source]:
        if link not in self.found:
            self.prepare([link, *self.crawl.visits])
        return self.found[link]

    def prepare(self, links: Iterable[str]) -> None:
        """Find where links occur. One without a fragment also gets its occurrences with one."""
        wanted: dict[str, list[Source]] = {link: [] for link in links if link not in self.found}
        owners: dict[str, list[list[Source]]] = {}
        for link in self.crawl.links if wanted else ():
            url = link.partition("#")[0]
            if url in wanted or link in wanted:
                owners[link] = [wanted[key] for key in {link, url} if key in wanted]
        for url, page in self.crawl.pages.items() if owners else ():
            used = page.links
            hits = list(itertools.compress(range(len(used)), map(owners.get, used)))
            for n, source in zip(hits, self.on_page(url, hits)):
                for sources in owners[used[n]]:
                    sources.append(source)
                if "#" in used[n]:
                    self.fragments[source] = used[n][used[n].find("#") :]
        self.found.update((link, sorted(sources)) for link, sources in wanted.items())

    def on_page(self, url: str, occurrences: Sequence[int]) -> Iterator[Source]:
        name = self.display.page(url) if occurrences else ""
        sources = sources_on(self.crawl.pages[url], name, occurrences)
        return map(self.display.source, sources)


class Result(NamedTuple):
    """The verdict on one link, with the fields of the JSON report."""

    link: str  # As the crawl spells it.
    url: str  # As it is shown.
    verdict: str
    reason: str | None
    status: int | None
    internal: bool
    depth: int
    fails: bool
    places: Places
    detail: str | None = None
    redirects: Sequence[Redirect] = ()
    moved_to: str | None = None  # The address to use instead, after a permanent redirect.
    start: bool = False  # The user named it.
    flag: Flag | None = None
    own_sources: list[Source] | None = None  # Where only some of the occurrences are meant.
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
        return self.places.of(self.link) if self.own_sources is None else self.own_sources

    @property
    def is_problem(self) -> bool:
        return self.verdict in ("broken", "unverified")

    @property
    def needs_attention(self) -> bool:
        """A permanent redirect is no problem, but can fail a run."""
        return self.fails or self.is_problem

    @property
    def label(self) -> str:
        return label_for(self.reason, self.status)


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


SEVERITY = {"skipped": 0, "ok": 1, "unverified": 2, "broken": 3}


class Judge:
    """Makes a crawl's results: one for each URL, each missing anchor and each family left."""

    def __init__(self, crawl: Crawl) -> None:
        self.crawl = crawl
        self.scope = crawl.scope
        self.tree = crawl.setup.tree
        self.display = crawl.setup.display
        self.places = Places(crawl)

    def results(self) -> list[Result]:
        """If the occurrences of one URL fare differently, the worst speak for it."""
        worst: dict[str, Result] = {}
        for kind in self.visits, self.anchors, self.flagged, self.families, self.padded:
            for result in kind():
                known = worst.setdefault(result.url, result)
                if SEVERITY[result.verdict] > SEVERITY[known.verdict]:
                    worst[result.url] = result
        results = [worst[url] for url in sorted(worst)]
        self.places.prepare(r.link for r in results if r.needs_attention and r.own_sources is None)
        if self.crawl.has_retractions:
            return [result for result in results if not self.is_left_over(result)]
        return results

    def is_left_over(self, result: Result) -> bool:
        """Say whether a problem was linked only from a page that was retracted, as an outage's."""
        is_linked = result.is_problem and result.depth > 0 and result.link in self.crawl.links
        return is_linked and not result.sources

    def result(
        self, link: str, chain: Chain, verdict: Verdict, depth: int, url: str = ""
    ) -> Result:
        status, shown = chain.response.status, self.display.link
        new_address = moved_to(chain) if verdict is OK else None
        name, reason = verdict
        if reason and name != "skipped":
            options = self.scope.access.options_for(origin_of(chain.end))
            name = "ok" if options.accepts(reason) else name
        return Result(
            link=link,
            url=url or shown(link),
            verdict=name,
            reason=reason,
            status=status,
            internal=self.scope.is_internal(link),
            depth=depth,
            fails=fails(name, status, bool(new_address), self.crawl.options.fail_on),
            places=self.places,
            detail=self.display.redact(chain.response.detail) or None,
            redirects=chain.redirects and [Redirect(n, shown(url)) for n, url in chain.redirects],
            moved_to=new_address and shown(new_address),
        )

    def visits(self) -> Iterator[Result]:
        named = {url.partition("#")[0] for url in self.crawl.setup.start_urls}
        named.update(self.tree.targets)
        for url, visit in self.crawl.visits.items():
            if visit.verdict:
                verdict = self.reconsider(visit, visit.verdict)
                result = self.result(url, visit.chain, verdict, visit.depth)
                yield result._replace(start=True) if url in named else result

    def reconsider(self, visit: Visit, verdict: Verdict) -> Verdict:
        """Return a link's final verdict, revised by what only the finished crawl can tell."""
        chain, response = visit.chain, visit.chain.response
        if verdict is OK:
            is_ignored = Role.START not in visit.roles and self.tree.git_ignores(chain.end)
            return verdict_for("git-ignored") if is_ignored and visit.url in self.shared else OK
        if verdict.verdict != "skipped" and not self.scope.is_internal(chain.end):
            if self.crawl.is_offline and is_unreached(response):
                return verdict_for("offline")
            if verdict.verdict == "broken" and self.tree.targets and is_example(chain):
                return verdict_for("example")
        is_for_script = response.status == 406 and visit.url in self.controls
        return verdict_for("script") if is_for_script else verdict

    @functools.cached_property
    def shared(self) -> set[str]:
        """The links on the pages that other checkouts have too."""
        pages = [page for url, page in self.crawl.pages.items() if not self.tree.git_ignores(url)]
        flagged = {each.link for page in pages for each in page.flagged}
        return flagged | {link.partition("#")[0] for page in pages for link in page.links}

    @functools.cached_property
    def controls(self) -> set[str]:
        """The links that are a control for a script wherever they occur."""
        pages = self.crawl.pages.values()
        controls = {link for page in pages for link in page.controls}
        for page in pages if controls else ():
            controls -= controls.intersection(page.links).difference(page.controls)
        return controls

    def anchors(self) -> Iterator[Result]:
        crawl = self.crawl
        for link, depth in crawl.links.items():
            url, _, fragment = link.partition("#")
            is_there = not fragment or (url in crawl.pages and fragment in crawl.pages[url].anchors)
            if not is_there and (page := anchor_page(crawl, link)) and lacks_anchor(page, fragment):
                reason = "script" if link in self.controls else anchor_reason(page, fragment)
                verdict = verdict_for("excluded" if self.scope.is_excluded(link) else reason)
                yield self.result(link, crawl.visits[url].chain, verdict, depth)

    def flagged(self) -> Iterator[Result]:
        found: dict[tuple[Flag, str], list[tuple[int, Source]]] = defaultdict(list)
        for url, page in self.crawl.pages.items():
            sources = self.places.on_page(url, [each.occurrence for each in page.flagged])
            for (_, flag, link), source in zip(page.flagged, sources):
                found[flag, link].append((self.crawl.page_depths[url] + 1, source))
        for (flag, link), places in found.items():
            is_local = flag not in (Flag.MALFORMED, Flag.MIXED, Flag.UNCHANGED)
            response = self.answer_for(flag, link, is_local)
            verdict = verdict_for(response.error) if response.error else OK
            url = self.display.link(link) if flag.is_resolved else self.display.redact(link)
            result = self.result(link, Chain(link, response), verdict, min(places)[0], url)
            yield result._replace(
                internal=is_local or (is_web(link) and result.internal),
                flag=flag,
                own_sources=sorted(source for _, source in places),
            )

    def answer_for(self, flag: Flag, link: str, is_local: bool) -> Response:
        scope, status = self.scope, flag.response.status
        if scope.is_left_out(link) if flag.is_resolved else scope.is_address_left_out(link):
            return Response(error="excluded")
        if is_local and scope.options.internal == "ignore":
            return Response(error="ignored")
        is_ignored = flag is Flag.FOLDER and self.tree.git_ignores(link.rstrip("/") + "/")
        if is_ignored and link in self.shared:
            return Response(200, error="git-ignored")
        return Response(status) if status and scope.options.accepts(status) else flag.response

    def families(self) -> Iterator[Result]:
        """Yield a result for each family cut short, placed at a link to its first skipped URL."""
        firsts = {family: min(links) for family, links in self.crawl.families_left.items()}
        self.places.prepare(firsts.values())
        for family, first in firsts.items():
            count = len({link.partition("#")[0] for link in self.crawl.families_left[family]})
            detail = f"{counted(count, 'more address', 'more addresses')} not requested"
            chain = Chain(first, Response(detail=detail))
            result = self.result(family, chain, verdict_for("variant"), self.crawl.links[first])
            yield result._replace(own_sources=self.places.of(first)[:1])

    def padded(self) -> Iterator[Result]:
        """--strict blames the occurrences that have white space around them."""
        padded: dict[str, list[Source]] = defaultdict(list)
        for url, page in self.crawl.pages.items():
            links = page.links if page.padded else []
            for n, source in zip(page.padded, self.places.on_page(url, page.padded)):
                padded[links[n].partition("#")[0]].append(source)
        for url, sources in padded.items():
            visit = self.crawl.visits.get(url)
            if visit and visit.verdict and visit.verdict.verdict != "skipped":
                result = self.result(url, visit.chain, verdict_for("whitespace"), visit.depth)
                yield result._replace(own_sources=sorted(sources))


def orphans(crawl: Crawl) -> list[str]:
    """Return the pages that a sitemap lists and no other page links to."""
    if crawl.stopped:  # Their links may be on the pages that were not reached.
        return []
    ends = {url: visit.chain.end for url, visit in crawl.visits.items()}
    starts = (chain.end for chain in crawl.sound_chains(Role.START))
    fronts = {folder + "index.html" for folder in crawl.setup.tree.directories}
    linked: set[str | None] = {*filter(is_web, starts), *fronts}
    for url, page in crawl.pages.items():
        if page.kind not in SITEMAP_KINDS:
            linked |= {ends.get(link.partition("#")[0]) for link in page.links} - {url}
    visits = (v for v in crawl.visits.values() if Role.IN_SITEMAP in v.roles and v.verdict is OK)
    return sorted(crawl.setup.display.link(v.url) for v in visits if ends[v.url] not in linked)


# == Completeness ==================================================================================


class Shortfall(NamedTuple):
    """Why a run did not do its job in full. The exit status, the baseline, the history and the
    mirror all go by this one value.
    """

    cause: str  # login, stopped, offline, start, host, robots or actions
    message: str


def find_shortfall(crawl: Crawl, results: list[Result]) -> Shortfall | None:
    causes = {
        "login": crawl.login_failure,
        "stopped": early_stop(crawl),
        "offline": no_network(crawl, results),
        "start": failed_start(crawl, results),
        "host": abandoned_host(crawl),
        "robots": crawl.robots_failure,
        "actions": hidden_by_actions(crawl),
    }
    return next((Shortfall(cause, message) for cause, message in causes.items() if message), None)


def early_stop(crawl: Crawl) -> str | None:
    if not crawl.stopped:
        return None
    unchecked = sum(not visit.verdict for visit in crawl.visits.values())
    message = f"{crawl.stopped}; {counted(unchecked, 'link')} left unchecked"
    # A URL's area is its first folder, or else its script.
    paths = (site_of(url) + path_of(url) for url in crawl.visits if is_web(url))
    areas = Counter(compiled(r"[^/]*/(?:[^/?]*(?=[/?]))?").findall(path)[0] for path in paths)
    if crawl.stopped == "interrupted" or not areas:
        return message
    largest = ", ".join(f"{area} ({count:,})" for area, count in areas.most_common(3))
    return f"{message}; most URLs are under {largest}, which --exclude can leave out"


def no_network(crawl: Crawl, results: list[Result]) -> str | None:
    cut_off = [result for result in results if result.reason == "offline" and result.is_problem]
    if not cut_off:
        return None
    cause = "no outside host could be reached" if crawl.is_offline else cut_off[0].detail
    advice = "--external ignore checks without the internet"
    return f"{cause}, so {counted(len(cut_off), 'link')} went unchecked; {advice}"


def failed_start(crawl: Crawl, results: list[Result]) -> str | None:
    for result in results:
        if result.start and result.verdict in ("unverified", "skipped"):
            url = result.url.partition("?")[0]
            return f"the start URL {url} is {result.verdict} ({result.reason})"
    if crawl.options.internal != "follow":
        return None
    starts = (v for v in crawl.visits.values() if Role.START in v.roles and is_web(v.url))
    faults = {v.chain.end: start_fault(crawl, v) for v in starts if v.verdict}
    sites_read = {site_of(url) for url, fault in faults.items() if not fault}
    for url, fault in faults.items():
        if site_of(url) not in sites_read:
            return f"nothing was crawled: {url.partition('?')[0]} {fault}"
    return None


def start_fault(crawl: Crawl, visit: Visit) -> str | None:
    """Return why a start URL gave a crawl nothing to go on with."""
    site, response, page = site_of(visit.chain.end), visit.chain.response, visit.chain.response.page
    if not page or visit.verdict is not OK:
        answer = "soft-404" if page else response.error or response.status
        return None if response.saved and not page else f"gave no page ({answer})"
    if Trait.DRAWN in page.traits:
        return "is drawn by scripts, and JavaScript is not run"
    if Trait.BLANK in page.traits and not page.links:
        return "is an empty page"
    if page.resembles(crawl.stand_ins.get(site, NOWHERE).response.page):
        ours = (other for url, other in crawl.pages.items() if site_of(url) == site)
        if all(other.kind != "html" or other.resembles(page) for other in ours):
            return "and every other address give the same page, as in an outage"
    return None


def abandoned_host(crawl: Crawl) -> str | None:
    for visit in crawl.visits.values():
        end, response = visit.chain.end, visit.chain.response
        if (response.abandoned or response.error == "host-down") and crawl.scope.is_internal(end):
            reason = response.error or "rate-limit"
            return f"gave up on {site_of(end)} ({reason}: {REASONS[reason].remedy})"
    return None


def hidden_by_actions(crawl: Crawl) -> str | None:
    """A manual that is served as files does not count as the application having been read."""
    held = len(held_back(crawl.visits.values())) if crawl.options.internal == "follow" else 0
    chains = crawl.sound_chains() if held else []
    made = {c.end for c in chains if c.end in crawl.pages and not c.response.ready_made}
    if not (0 < len(made) <= 5 and held >= 5 * len(made)):
        return None
    found = f"only {counted(len(made), 'page')} could be read, and {held} links were held back"
    return f"{found}; vouch with --safe for those that only read"


def omissions(crawl: Crawl) -> Iterator[str]:
    """Say what a crawl did not read, and which option changes that."""
    options, shown = crawl.options, crawl.setup.display.link
    pages = {chain.end for chain in crawl.sound_chains() if chain.response.is_page}
    if unfollowed := sum(map(crawl.scope.is_internal, pages - crawl.pages.keys())):
        limits = {"--depth": options.depth is not None, "--within": options.within}
        remedy = ", ".join(name for name, given in limits.items() if given) or "-r"
        yield f"{counted(unfollowed, 'page')} not followed ({remedy})"
    seeds = (chain.end for chain in crawl.sound_chains(Role.START, Role.SITEMAP))
    if unread := sorted(shown(url) for url in seeds if url not in crawl.pages):
        yield f"no page or XML sitemap to read at {first_of(unread)}"
    if prose := sum(page.kind == "prose" for page in crawl.pages.values()):
        yield f"{counted(prose, 'document')} read for web addresses only, not for local links"
    is_checked = options.has_session and not options.no_login_check
    if is_checked and not (crawl.is_signed_in or crawl.stopped):
        yield "no page showed that the login holds"
    if failed := [site for site, probe in crawl.stand_ins.items() if is_trouble(probe.response)]:
        yield f"soft 404s could not be looked for on {first_of(failed)}"
    if crawl.families_left:
        yield f"--max-variants ended {first_of(sorted(crawl.families_left), 3)}"
    yield from (f"no sitemap at {shown(url)}" for url in crawl.missing_sitemaps)
    yield from crawl.setup.tree.git_troubles


def pages_read(crawl: Crawl) -> dict[str, set[str]]:
    """Map the shown name of each page whose links were taken to the last path segments of its
    excused and unchanged links, which were not checked. Stand-ins and script-drawn shells are
    left out, since the real page may still have its links.
    """
    chains = (chain for chain in crawl.sound_chains() if not chain.has_trait(Trait.DRAWN))
    read = {}
    for url in {chain.end for chain in chains} & crawl.pages.keys():
        unasked = (f for f in crawl.pages[url].flagged if f.flag in (Flag.EXCUSED, Flag.UNCHANGED))
        read[crawl.setup.display.page(url)] = {name_of(f.link.strip("#") or url) for f in unasked}
    return read


def would_see(link: str, page: str, read: Mapping[str, set[str]], crawl: Crawl) -> bool:
    """Say whether a run would have met a link on a page: it read it, or it is a file that is gone.

    Only then is the link's absence proof that it was removed.
    """
    if page in read:
        return name_of(link.partition("#")[0]) not in read[page]
    return bool(crawl.setup.tree.targets) and not is_web(page) and not os.path.exists(page)


# == Earlier runs ==================================================================================

BASELINE_HEADER = "# Known link problems, as PAGE LINK. Delete a line to have it fail again."
BASELINE_LINE = r"(?=[^\s/.]*[/.])(\S+)\s+([^\s#]\S*)(?:\s+((?i:unverified|redirect)))?(\s+#.*)?"
Entry = tuple[str, str]


class Remarks(NamedTuple):
    """What a baseline says beside an entry."""

    mark: str = ""  # It was only unverified or a redirect, which does not excuse its death.
    above: tuple[str, ...] = ()
    beside: str = ""


class Baseline:
    """A list of known problems. A comment belongs to the entry beside or below it."""

    def __init__(self, path: str, display: Display, must_exist: bool = True) -> None:
        self.path = path
        self.entries: dict[Entry, Remarks] = {}
        self.header: list[str] = []
        self.comments: list[str] = []  # Those that no entry has followed yet.
        if must_exist or os.path.isfile(path):
            text = display.redact(read_text(path, "baseline"))
            for number, line in enumerate(text.split("\n"), 1):
                self.take_line(line.strip(), number)
        self.by_page = grouped(self.entries, lambda entry: entry[0])

    def take_line(self, line: str, number: int) -> None:
        if line.startswith("#") and line != BASELINE_HEADER:
            self.comments.append(line)
        elif not line or line == BASELINE_HEADER:
            if not self.entries:  # Comments that stand apart at the top are about the whole file.
                self.header += self.comments
                self.comments = []
        elif match := re.fullmatch(BASELINE_LINE, line):
            page, link, mark, beside = match.groups("")
            before = self.entries.get((page, link), Remarks())
            above = (*before.above, *self.comments)
            self.entries[page, link] = Remarks(mark.lower(), above, before.beside + beside)
            self.comments = []
        else:
            raise UsageError(f"{self.path}:{number}: expected a page and a link, as in a baseline")

    def excuse(self, result: Result, keys: BaselineKeys) -> Result:
        """Return a result without its known occurrences."""
        entries = keys.entries_for(result)
        if not entries:
            return result
        left = []
        for source, entry in zip(result.sources, entries):
            known = self.entries.get(entry) or self.entries.get(self.older_entry(entry, result))
            if not known or (known.mark and result.verdict == "broken"):
                left.append(source)
        if left:
            return result._replace(own_sources=left)
        return result._replace(
            verdict="skipped", reason="baseline", fails=False, moved_to=None, own_sources=[]
        )

    def older_entry(self, entry: Entry, result: Result) -> Entry:
        """Return the entry as linkcheck 1.0 and 2.0 wrote it. They wrote docs/#x for
        docs/README.md#x, and a file's path where we now keep the address as it was written.
        """
        page, link = entry
        if not result.flag or result.flag.is_resolved:
            return page, re.sub(r"(?i)readme\.md#", "#", link)
        ending = "/" + compiled(r"^(?:\.{0,2}/)+").sub("", link)
        files = (old for old in self.by_page.get(page, ()) if not old[1].startswith(("/", *WEB)))
        return next((old for old in files if f"/{old[1]}".endswith(ending)), entry)

    def obsolete(self, results: list[Result], keys: BaselineKeys) -> set[Entry]:
        """Return the entries whose problem this run would have seen, and did not."""
        current = {entry for result in results for entry in keys.entries_for(result)}
        unasked = {keys.link_key(result) for result in results if result.verdict == "skipped"}
        return {
            (page, link)
            for page, link in self.entries.keys() - current
            if keys.would_see(link, page) and link.partition("#")[0] not in unasked
        }

    def advice(self, results: list[Result], keys: BaselineKeys) -> list[str]:
        count = len(self.obsolete(results, keys))
        phrases = "baseline entry no longer applies", "baseline entries no longer apply"
        return [f"{counted(count, *phrases)} (--write-baseline)"] if count else []

    def write(self, results: list[Result], keys: BaselineKeys) -> tuple[list[Result], str]:
        """List the problems. Return the results, in which they fail no more, and a note."""
        obsolete = self.obsolete(results, keys)
        entries = {entry: listed for entry, listed in self.entries.items() if entry not in obsolete}
        for result in results:
            mark = {"ok": "redirect", "unverified": "unverified"}.get(result.verdict, "")
            for entry in keys.entries_for(result):
                entries[entry] = entries.get(entry, Remarks())._replace(mark=mark)
        lines = [BASELINE_HEADER, *self.header, ""]
        for entry, (mark, above, beside) in sorted(entries.items()):
            lines += [*above, " ".join([*entry, mark]).rstrip() + beside]
        write_whole(self.path, "\n".join([*lines, *self.comments, ""]).encode())
        passing = [r._replace(fails=False) if keys.entries_for(r) else r for r in results]
        return passing, f"wrote {counted(len(entries), 'entry', 'entries')} to {self.path}"


class BaselineKeys:
    """Spells pages and links the same, wherever the site is served and however it was typed."""

    def __init__(self, crawl: Crawl) -> None:
        self.crawl = crawl
        first = next(iter(crawl.visits.values()), Visit(""))
        self.home = {site_of(first.url), site_of(first.chain.end)} - {""}
        self.here = one_word(os.getcwd().replace(os.sep, "/"))
        self.read = {self.page_key(page): names for page, names in pages_read(crawl).items()}

    def web_key(self, url: str) -> str:
        return path_of(url) if site_of(url) in self.home else url

    def file_key(self, shown: str) -> str:
        path, mark, fragment = shown.partition("#")
        absolute = path if os.path.isabs(path) else f"{self.here}/{path}"
        relative = posixpath.relpath("/" + absolute, "/" + self.here)
        return relative + ("/" if path.endswith("/") else "") + mark + fragment

    @memoised
    def page_key(self, page: str) -> str:
        key = self.web_key(page) if is_web(page) else self.file_key(one_word(page))
        return key if "/" in key or "." in key else f"./{key}"

    def link_key(self, result: Result) -> str:
        if result.flag and not result.flag.is_resolved:
            return result.url
        return self.file_key(result.url) if is_file(result.link) else self.web_key(result.url)

    def entries_for(self, result: Result) -> list[Entry]:
        """Return an entry for each source of a result that a baseline can excuse."""
        if not result.needs_attention or result.start:
            return []
        link = self.link_key(result)
        return [(self.page_key(source.page), link) for source in result.sources]

    def would_see(self, link: str, page: str) -> bool:
        if page in self.read:
            return would_see(link, page, self.read, self.crawl)
        is_on_site = page.startswith("/")  # The key of a file is a relative path.
        return not is_on_site and would_see(link, unquote(page), {}, self.crawl)


# With the patterns, these options decide which links a run meets.
REACH_OPTIONS = (
    "internal", "external", "depth", "accepted_hosts", "within", "ignore", "types",
    "anchors", "strict", "sitemap", "robots", "no_redirects", "root", "site_url",
)  # fmt: skip


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def without_parameters(page: str) -> str:
    return re.split("[?;]", page)[0]


def full_name(page: str) -> str:
    """A file is shown as its target was typed, which may differ from one run to the next."""
    return page if is_web(page) else os.path.abspath(page)


def pages_of(problem: Problem) -> set[str]:
    return {full_name(page) for page in problem.pages.split("\n") if page}


def summary_of(results: list[Result]) -> dict[str, int]:
    counts = Counter(result.verdict for result in results)
    return {"total": len(results), **{verdict: counts[verdict] for verdict in VERDICTS}}


class History:
    """Compares a run's results with the problems that earlier runs have reported."""

    def __init__(self, store: Store, crawl: Crawl, is_complete: bool) -> None:
        self.store = store
        self.crawl = crawl
        self.is_complete = is_complete
        options = crawl.options
        settings = [getattr(options, name) for name in REACH_OPTIONS]
        patterns = [list(map(as_text, given)) for given in (options.exclude, options.include)]
        self.reach = digest(repr((settings, patterns)))
        self.now = time.time()
        self.read = {full_name(page): names for page, names in pages_read(crawl).items()}
        self.past = {problem.link: problem for problem in store.past_problems()}
        # The problems not yet fixed. They are saved for the next run once the report is delivered.
        self.open: dict[str, Problem] = {}

    def dated(self, result: Result) -> Result:
        """Return a result marked as new or old."""
        is_cut_off = result.reason == "host-down" and not self.is_complete
        if is_cut_off or not result.needs_attention:
            return result
        before = self.past.get(result.link)
        if before and before.verdict != "broken" and result.verdict == "broken":
            before = None  # It was only in doubt, so its death is news.
        since = before.since if before else timestamp(self.now)
        verdict = before.verdict if before else result.verdict
        known = pages_of(before) if before else set()
        pages = {full_name(source.page) for source in result.sources}
        unseen = {page for page in known if not would_see(result.link, page, self.read, self.crawl)}
        # A page with a session's id in its address has another address in every run.
        renamed = set(map(without_parameters, unseen)) & set(map(without_parameters, pages - known))
        added = {page for page in pages - known if without_parameters(page) not in renamed}
        pages |= {page for page in unseen if without_parameters(page) not in renamed}
        self.open[result.link] = Problem(
            result.url, result.link, verdict, since, self.now, self.reach, "\n".join(pages)
        )
        has_spread = result.verdict == "broken" and bool(added)
        return result._replace(new=not before or has_spread, since=since)

    def conclude(self, results: list[Result]) -> list[str]:
        """Record the run, and return what was fixed. A problem out of sight is not forgotten."""
        by_link = {result.link: result for result in results}
        fixed = []
        for link in self.past.keys() - self.open.keys():
            problem = self.past[link]
            if self.is_complete and self.is_fixed(problem, by_link.get(link)):
                fixed.append(self.crawl.setup.display.redact(problem.url))
            else:
                self.open[link] = problem
        if self.is_complete:
            summary = summary_of(results)
            run = PastRun(self.now, summary["total"], summary["broken"], summary["unverified"])
            # A run that read no page cannot tell if the login holds, so keep the earlier finding.
            is_blind = not self.crawl.pages and self.store.was_signed_in()
            self.store.finish_run(run, signed_in=is_blind or self.crawl.is_signed_in)
        return sorted(fixed)

    def is_fixed(self, problem: Problem, result: Result | None) -> bool:
        """That needs proof: the link was asked for and works, or its pages no longer have it."""
        if result:
            still_moves = problem.verdict == "ok" and result.moved_to
            return result.verdict == "ok" and not (result.reason or still_moves)
        if problem.link in self.crawl.links:
            page, fragment = anchor_page(self.crawl, problem.link), problem.link.partition("#")[2]
            return bool(fragment and page)
        seen = [would_see(problem.link, page, self.read, self.crawl) for page in pages_of(problem)]
        return problem.reach == self.reach and bool(seen) and all(seen)

    def save(self) -> None:
        self.store.save_problems(self.open.values())


# == Reports =======================================================================================

MOST_SHAPES = 30  # Of held-back links in the statistics, unless -v asks for all.


class Report:
    """The outcome of a run. Every format is a function of this, and it alone says pass or fail."""

    def __init__(
        self,
        crawl: Crawl,
        results: list[Result],
        shortfall: Shortfall | None,
        notes: list[str],
        fixed: list[str] | None = None,  # This and `trend` are known only with a state file.
        trend: Sequence[PastRun] = (),
    ) -> None:
        setup = crawl.setup
        self.crawl = crawl
        self.options = setup.options
        self.results = results
        self.problems = [result for result in results if result.needs_attention]
        self.shortfall = shortfall and setup.display.redact(shortfall.message)
        self.notes = notes
        self.fixed = fixed
        self.trend = trend[-RUNS_KEPT:]
        self.orphans = orphans(crawl) if self.options.sitemap else None
        self.targets = [*map(setup.display.link, setup.start_urls), *setup.tree.targets.values()]
        self.ended = time.time()
        self.seconds = time.monotonic() - crawl.began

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
        """Look up the places of only these results; `Result.sources` would look up everyone's."""
        if results:
            results[0].places.prepare(r.link for r in results if r.own_sources is None)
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
        return [*lines, *self.advice_on_actions()]

    def advice_on_actions(self) -> Iterator[str]:
        """List the shapes of the links that were held back, ready to be pasted into a command."""
        urls = map(self.crawl.setup.display.redact, held_back(self.crawl.visits.values()))
        shapes = Counter(map(safe_pattern, urls)).most_common()
        if not shapes:
            return
        import shlex

        shown = shapes if self.options.verbose else shapes[:MOST_SHAPES]
        yield "These links were held back. Add the option for each kind that only reads:"
        yield from (f"{count:7}  --safe {shlex.quote(pattern)}" for pattern, count in shown)
        if len(shown) < len(shapes):
            yield f"and {len(shapes) - len(shown)} rarer kinds, which -v lists."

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
        unread = (r for r in self.problems if r.internal and r.status not in (200, 404, 410))
        if self.orphans and any(unread):
            yield "the orphans may be linked from pages that were not read"
        yield from self.notes


def remedy_for(result: Result) -> str:
    if result.reason == "ignored" and result.flag in (Flag.UNROOTED, Flag.GITHUB):
        return result.detail or "--root"
    if result.reason == "ignored" and result.internal and not result.redirects:
        return "--internal"
    reason = REASONS[result.reason or ""]
    return reason.remedy or reason.advice[0].lower() + reason.advice[1:-1]


FEW_PLACES = 5


def line_label(result: Result) -> str:
    """Return what stands before a result's URL in the `lines` format."""
    return "redirect" if result.fails and result.moved_to else result.label


def is_dead_url(result: Result) -> bool:
    """Say whether a result has a line on stdout by default."""
    if result.reason in ("anchor", "soft-404"):
        return result.verdict == "broken"
    return result.is_problem and result.label.isdigit()


def remarks(result: Result) -> list[str]:
    """Return what a person should know beside a result's label and URL."""
    said = [result.detail] if result.detail else []
    if result.verdict == "unverified":
        is_told = result.label == result.reason
        said.append("unverified" if is_told else f"unverified: {result.reason}")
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
    by_name = grouped(results, group_of)
    names = "broken", "unverified", "redirected", "skipped", "ok"
    return {name: by_name[name] for name in names if name in by_name}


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
    return {result: [] for result in report.listed()} | {r: r.sources for r in placed}


def as_lines(report: Report) -> Iterator[str]:
    """Unlike stdout, this also lists dead links with no status, which would go to stderr."""
    lists_all = report.options.report_type == "all"
    for result in report.listed():
        is_wanted = lists_all or result.fails or result.verdict == "broken" or is_dead_url(result)
        if is_wanted and result.verdict != "skipped":
            yield f"{line_label(result)}: {result.url}"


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
            file, line, column, *_ = source
            yield annotate(f"{place(source)}: {text}", file=file, line=line, col=column)


def as_github(report: Report) -> Iterator[str]:
    for result in listed_places(report):
        if result.is_problem or result.moved_to:
            yield from annotations_for(result, report.crawl.setup.tree)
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


# == Hints and patches =============================================================================

# A patch acts on hints, so a doubtful one is worse than none. There are three: a name beside the
# dead one that is spelled almost the same, the only file of that name, and an option that would
# make the link work. There is none where two would fit.

SHORTEST_TYPO = 5  # Among shorter words, one letter makes another word.
SHORTEST_WRONG_LETTER = 8  # As `expert` is no typo for `export`.
MOST_RIVALS = 300  # Among more names that are this alike, a guess is slow and poor.
# A redirect that adds such a key leads to a search, a consent page or one visitor's session.
PASSING_KEY = r"(?i)^[qs]$|sid$|sess|token|continue|return|next|redirect|search"


def only(candidates: Iterable[str]) -> str | None:
    distinct = set(candidates)
    return distinct.pop() if len(distinct) == 1 else None


def spelling(name: str) -> str:
    """Return a name without what people get wrong most: case, separators and a page's ending."""
    bare = compiled(r"\.(?:html?|md)$|/$").sub("", unquote(name).lower())
    return compiled("[-_ ]+").sub("-", bare)


def is_typo(name: str, other: str) -> bool:
    """Say whether two spellings differ by one slip within a long word, after its first letter."""
    words, others = (compiled(r"([^\W\d_]+)").split(each) for each in (name, other))
    differing = [pair for pair in zip(words, others) if pair[0] != pair[1]]
    if len(words) != len(others) or len(differing) != 1:
        return False
    ((word, right),) = differing
    has_wrong_letter = len(word) == len(right) and sorted(word) != sorted(right)
    is_long = len(word) >= (SHORTEST_WRONG_LETTER if has_wrong_letter else SHORTEST_TYPO)
    return is_long and word.isalpha() and word[:1] == right[:1] and is_one_slip(word, right)


class Speller:
    """Finds the one name that differs from a given one in its spelling, or by a typo."""

    def __init__(self, names: Collection[str]) -> None:
        self.by_spelling = grouped(names, spelling)
        self.by_kind = grouped(self.by_spelling, self.kind)

    def kind(self, spelled: str) -> str:
        """Return what a typo leaves alone: the first letter, and all numbers."""
        return spelled[:1] + "".join(filter(str.isdecimal, spelled))

    def suggest(self, name: str) -> str | None:
        spelled = spelling(name)
        if respellings := self.by_spelling.get(spelled):
            return only(other for other in respellings if other.rstrip("/") != name.rstrip("/"))
        rivals = self.by_kind.get(self.kind(spelled), [])
        typos = (r for r in rivals if is_typo(spelled, r)) if len(rivals) <= MOST_RIVALS else ()
        return only(other for typo in typos for other in self.by_spelling[typo])


def may_replace(link: str, url: str) -> bool:
    """Say whether a redirect leads to a link's new address, and not to a stand-in for it."""
    old, new = page_name(link), page_name(url)
    leads_up = (old and old != new and is_home_page(url)) or old.startswith(new + "/")
    added = dict(parameters_of(url)).keys() - dict(parameters_of(link))
    is_passing = any(map(compiled(PASSING_KEY).search, added)) or signs_in(url)
    return not (leads_up or is_passing or compiled(SAYS_ERROR).fullmatch(name_of(new)))


def new_address(link: str, chain: Chain) -> str | None:
    """Return where a link has moved, unless that or its chain's end only stands in for it."""
    moved = moved_to(chain)
    if not (moved and chain.redirects):
        return None
    urls = moved.partition("#")[0], chain.end
    return moved if all(may_replace(link, url) for url in urls) else None


class Hinter:
    """Names what a dead link probably meant, from what is known to be alive."""

    def __init__(self, crawl: Crawl, results: list[Result]) -> None:
        self.crawl = crawl
        self.tree = crawl.setup.tree
        self.display = crawl.setup.display
        self.speller = functools.cache(Speller)
        self.speller_in = functools.cache(lambda folder: Speller(self.names_in(folder)))
        self.dead = {r.link for r in results if r.verdict == "broken" and not r.flag}

    def with_hint(self, result: Result) -> Result:
        link = result.link
        if result.moved_to:
            return result._replace(fix=new_address(link, self.crawl.visits[link].chain))
        if result.verdict != "broken":
            return result
        if result.reason == "anchor":
            return self.with_anchor_hint(result)
        if result.flag is Flag.OUTSIDE and is_web(link):  # It forgot the site's prefix.
            file = respelled(f"{self.tree.published_root()}{path_of(link)[1:]}")
            return result._replace(hint=self.tree.published_url(file), fix=file)
        is_missing = result.status in (404, 410) or result.reason == "soft-404"
        if not (is_missing and result.internal) or result.redirects or "?" in link or result.flag:
            return result
        if is_file(link) and (advice := self.advice(link)):
            return result._replace(hint=advice)
        fix = self.respelling(link) or self.moved_file(link)
        if not fix or (self.tree.git_ignores(fix) and not self.tree.git_ignores(parent_of(link))):
            return result
        may_be_route = file_kind(fix) in MARKDOWN_KINDS and file_kind(link) not in MARKDOWN_KINDS
        return result._replace(hint=self.display.link(fix), fix=None if may_be_route else fix)

    def with_anchor_hint(self, result: Result) -> Result:
        url, _, fragment = result.link.partition("#")
        page = anchor_page(self.crawl, result.link)
        if not (page and (anchor := self.speller(page.anchors).suggest(fragment))):
            return result
        hint = "#" + one_word(anchor)
        # We know GitHub's spelling of a heading, and a generator may have another.
        is_slug = page.kind != "html" and has_slug(page.anchors, unquote(fragment))
        is_other_style = is_slug and fragment.islower() and "--" in anchor
        may_be_right = Trait.SOURCE in page.traits or is_other_style
        return result._replace(hint=hint, fix=None if may_be_right else url + hint)

    @functools.cached_property
    def alive(self) -> set[str]:
        ends = {chain.end for chain in self.crawl.sound_chains() if "?" not in chain.end}
        files = (file for folder in self.tree.directories for file in self.tree.files_in(folder))
        return {*filter(self.crawl.scope.is_internal, ends), *files} - self.dead

    @functools.cached_property
    def by_folder(self) -> dict[str, list[str]]:
        return grouped(self.alive, parent_of)

    def names_in(self, folder: str) -> Collection[str]:
        if is_file(folder):
            return self.tree.names_in(folder)
        return list(map(name_of, self.by_folder.get(folder, ())))

    @functools.cached_property
    def by_name(self) -> dict[str, list[str]]:
        return grouped(self.alive, lambda link: site_of(link) + name_of(link))

    def respelling(self, link: str) -> str | None:
        """Look for the same path in other letter case, and then for a like name beside it."""
        folder, name = parent_of(link), name_of(link)
        namesakes = self.by_name.get(site_of(link) + name, [])[:MOST_RIVALS]
        if found := only(other for other in namesakes if other.lower() == link.lower()):
            return found
        sibling = self.speller_in(folder).suggest(name)
        if not sibling or (namesakes and spelling(sibling) != spelling(name)):
            return None  # With a typo and a moved file to choose from, neither is sure.
        return folder + sibling if is_web(link) or self.tree.serves(folder + sibling) else None

    def moved_file(self, link: str) -> str | None:
        """Find the only file of this name on the link's site, in a folder above or below its own.

        A page in a folder beside it is as likely to be another version's or another language's.
        """
        root = self.tree.site_root(link) or origin_of(link)
        inside = [folder for folder in folders_above(link) if folder.startswith(root)]
        # Within a repository, a site begins at its outermost index page.
        root = next((f for f in reversed(inside) if self.tree.has_file(f + "index.html")), root)
        found = only(self.by_name.get(site_of(link) + name_of(link), ()))
        if not (root and found and found.startswith(root)):
            return None
        if link in self.rooted and found.endswith(link[len(root) - 1 :]):
            return None  # Then the link may be right, and the site's root another folder.
        old, new = (set(parent_of(each).split("/")) for each in (link, found))
        is_near = old <= new or new <= old or (len(old - new) == 1 and is_asset(link))
        return found if is_near and spelling(name_of(link)) not in ("index", "readme") else None

    def advice(self, link: str) -> str | None:
        """Name the option that would make a link to a file work as it stands."""
        pretty = link.removesuffix("/") + ".html"
        if self.tree.has_file(pretty) and not self.tree.pretty_urls:
            return f"{self.display.link(pretty)}, with --pretty-urls"
        root = self.tree.site_root(link)
        if not root or link not in self.rooted or not link.startswith(root) or self.has_right_root:
            return None
        path = link[len(root) :]
        namesakes = self.by_name.get(name_of(link), [])[:MOST_RIVALS]
        below = only(other for other in namesakes if other.endswith("/" + path))
        if self.tree.serves(found := below or parent_of(root) + path):
            other_root = found.removesuffix(path)
            return f"{self.display.link(found)}, with --root {self.display.link(other_root)}"
        for slash in itertools.islice(re.finditer("/", path), 3):
            prefix, rest = path[: slash.end()], path[slash.end() :]
            if self.tree.serves(root + rest):
                return f"{self.display.link(root + rest)}, with --site-url https://HOST/{prefix}"
        return None

    @functools.cached_property
    def rooted(self) -> set[str]:
        """The links in files that were written from the root."""
        pages = self.crawl.pages.values()
        return {link.partition("#")[0] for page in pages for link in page.rooted}

    @functools.cached_property
    def has_right_root(self) -> bool:
        return any(link not in self.dead for link in self.rooted if not link.endswith("/"))


def is_linked_from_afar(path: str) -> bool:
    """Say whether a path is a symbolic link to a file in another folder. It is not patched, since
    relative addresses mended for the link's folder would be wrong in the real file's.
    """
    return os.path.dirname(os.path.realpath(path)) != os.path.realpath(os.path.dirname(path))


class Patcher:
    """Writes the fixes of a report into copies of its files."""

    def __init__(self, report: Report) -> None:
        self.tree = report.crawl.setup.tree
        self.pages = report.crawl.pages
        self.fixes = {result.link: result.fix for result in report.results if result.fix}
        self.files = FileServer(self.tree, PageReader(report.options))

    def files_to_fix(self) -> Iterator[str]:
        for url, page in sorted(self.pages.items()):
            links = page.links if is_file(url) and page.kind in EXTRACTORS else []
            links += [flagged.link for flagged in page.flagged if is_file(url)]
            has_fix = any(
                link.partition("#")[0] in self.fixes or link in self.fixes for link in links
            )
            if has_fix and not is_linked_from_afar(file_path(url)):
                yield url

    def fixed(self, file: str, data: bytes) -> bytes:
        body = self.files.body_of(file)
        mark, codec = byte_order_mark(data), charset_of(data[:CHUNK], "", body.kind)
        content, encoding = data[len(mark) :], codec or "utf-8"
        text = text_of(data, codec)
        links = EXTRACTORS[body.kind]([text], body)

        def link_of(value: str) -> str:
            return body.linker.join([value], file, links.base, encoding)[0][0]

        # A link that is excused, or is a template, stays as it is.
        left = {n for n, flag, _ in self.pages[file].flagged if flag is not Flag.OUTSIDE}
        new_values = (
            None if n in left else self.new_value(value, link_of, body.linker.has_routes)
            for n, value in enumerate(links.values)
        )
        if not encoding.startswith("utf"):
            new_values = (new and escape(new, UNSAFE) for new in new_values)
        with contextlib.suppress(UnicodeError):
            original = content.decode(encoding, "surrogateescape")
            # Only a text that goes back to its very bytes can be changed in one place alone.
            is_faithful = original.encode(encoding, "surrogateescape") == content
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
        if not is_source:  # We cannot know that a generator would publish a file in another folder.
            steps = target.split("/")
            tails = ["/".join(steps[n:]) for n in range(1, len(steps))]
            if compiled(ABSOLUTE).match(path) or path.startswith("/"):
                heads = [origin_of(path) + path_of(self.tree.site_url or "/")]
            else:
                heads = ["./" * path.startswith("./"), *("../" * n for n in range(1, len(steps)))]
            candidates += sorted((head + tail for head in heads for tail in tails), key=len)
        new = next((each for each in candidates if each and link_of(each) == target), "")
        return new and (new if old.isascii() else readable(new)) + mark + query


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
        diff = difflib.unified_diff(diff_lines(old), diff_lines(new), before + tab, after + tab)
        for line in diff:
            yield line if line.endswith("\n") else line + "\n\\ No newline at end of file\n"


# == Review page ===================================================================================

# The page holds every row as plain HTML, folded by the browser's own <details>, so it can be read
# with scripts off. Its script only hides the rows that the filters in the address leave out.

# The commonest statuses are explained by themselves, and so is a permanent redirect.
EXPLANATIONS = {
    **REASONS,
    "404": Broken("Not found", "There is nothing at this address. Correct the link, or remove it."),
    "410": Broken("Removed", "There is nothing at this address. Correct the link, or remove it."),
    "401": Broken("Needs a password", "Remove the link unless your readers have one."),
    "403": Broken("Forbidden", "Have it opened to visitors, or remove the link."),
    "moved": Reason("ok", "Moved", ""),
    "": Reason("ok", "Working", ""),
}
TAG_WORDS = {
    "a": "link without text",
    "img": "image",
    "link": "stylesheet or icon",
    "meta": "preview image or refresh",
    "style": "in a style",
    "loc": "sitemap entry",
}
LIST_TITLES = {
    "fixed": "Fixed since the last run",
    "broken": "Broken",
    "unverified": "Unverified",
    "redirected": "Working, but moved",
    "orphan": "Pages that nothing links to",
    "skipped": "Skipped",
    "ok": "Working",
}
TO_FIX = "broken", "unverified", "redirected"  # The most pressing first.
MOST_SOUND_ROWS = 5000  # Of working or skipped links, unless all are asked for.

REVIEW_STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1c2128; --dim: #59636e;
  --line: #d8dee4; --link: #0b5cad; --broken: #c4262e; --unverified: #946200; --ok: #1a7f37 }
@media screen and (prefers-color-scheme: dark) { :root { --page: #0f1318; --card: #181d24;
  --ink: #e6eaf0; --dim: #9aa4b0; --line: #303842; --link: #79b8ff; --broken: #ff7b72;
  --unverified: #e3b341; --ok: #56d364 } }
* { box-sizing: border-box }
[hidden] { display: none !important }
body { margin: 0 auto; max-width: 72rem; padding: 1rem; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1, h3, p, ul { margin: .2rem 0 }
h2 { display: inline; font-size: 1.2rem }
a { color: var(--link) }
small, code, .dim { color: var(--dim) }
code { display: block }
.broken, .new { --tone: var(--broken) }
.unverified { --tone: var(--unverified) }
.ok, .fixed { --tone: var(--ok) }
.redirected { --tone: var(--link) }
.skipped, .orphan { --tone: var(--dim) }
nav, .panels, form { display: flex; flex-wrap: wrap; gap: .6rem; margin: 1rem 0 }
nav a, select, input[type=search] { flex: 1 1 7rem; width: 7rem }
.panel { flex: 1 1 16rem }
nav a, .panel, article, #filtered { background: var(--card); border: 1px solid var(--line);
  border-radius: 6px; padding: .6rem .8rem; color: inherit; text-decoration: none }
nav b { display: block; font-size: 1.6rem }
nav b, article b { color: var(--tone) }
.panel a { display: block; color: inherit; text-decoration: none }
.panel a b { float: right }
.panel i { display: block; height: 5px; min-width: 3px; background: var(--tone) }
.trend { display: flex; align-items: end; gap: 2px; height: 6rem }
.trend i { flex: 1; max-width: 1.5rem; min-height: 2px }
input, select { font: inherit; padding: .4rem .6rem }
article { margin: .4rem 0; border-left: 4px solid var(--tone); break-inside: avoid }
mark { padding: 0 .4rem; border-radius: 4px; background: var(--tone); color: var(--card) }
summary { cursor: pointer; margin: .4rem 0 }
@media print {
  form, #filtered a, body:not([data-show]) :is(#ok, #skipped) { display: none }
  .group::details-content { content-visibility: visible }
}
"""
REVIEW_SCRIPT = """
const all = (selector, node = document) => [...node.querySelectorAll(selector)];
const form = document.querySelector("form"), fields = [...form.elements];
const folds = all("details[data-key]");

function readFilters() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const field of fields) {
    const value = given.get(field.name) ?? "";
    // A filter that this report no longer offers still holds, and matches nothing.
    if (field.options && ![...field.options].some(option => option.value === value)) {
      field.add(new Option(value, value));
    }
    field.value = value;
  }
  return Object.fromEntries(new FormData(form));
}
function show() {
  const { by, q, ...facts } = readFilters(), words = q.toLowerCase().split(" ").filter(Boolean);
  const byPage = Boolean(by || facts.page), chosen = Object.entries(facts).filter(([, v]) => v);
  let shown = 0;
  for (const row of all("article")) {
    const text = words.length ? `${row.dataset.page} ${row.textContent}`.toLowerCase() : "";
    row.hidden = byPage !== "page" in row.dataset || !words.every(word => text.includes(word))
      || chosen.some(([name, value]) => row.dataset[name] !== value);
    shown += !row.hidden;
  }
  const filters = fields.filter(field => field.value && field.name !== "by").map(field =>
    `${field.ariaLabel}: ${field.selectedOptions?.[0].text ?? field.value}`);
  for (const group of all(".group")) {
    const count = all("article:not([hidden])", group).length;
    group.hidden = !count && Boolean(filters.length || byPage || group.closest("#pages"));
    all(":scope > summary > output", group)[0].value = filters.length ? `(${count} shown)` : "";
    if (count && (facts.page || (facts.show && facts.show === group.id))) group.open = true;
  }
  const notice = document.getElementById("filtered");
  notice.hidden = !filters.length;
  notice.firstChild.textContent = `Filtered. ${filters.join("; ")}. ${shown || "Nothing"} found. `;
  document.body.toggleAttribute("data-show", Boolean(facts.show));
}
// What is folded is kept in the history, so that a reload or Back finds the same place.
function remember(address) {
  const open = Object.fromEntries(folds.map(fold => [fold.dataset.key, fold.open]));
  history.replaceState(open, "", address);
}
document.onclick = ({ target }) => target.closest("summary") && setTimeout(remember);
form.oninput = () => {
  remember("#" + new URLSearchParams([...new FormData(form)].filter(([, value]) => value)));
  show();
};
form.onsubmit = event => event.preventDefault();
all("a[data-view]").forEach(link => link.href = "#" + link.dataset.view);
onhashchange = () => {
  show();
  remember();
};
form.hidden = false;
show();
folds.forEach(fold => fold.open = history.state?.[fold.dataset.key] ?? fold.open);
"""


def hyperlink(url: str) -> str:
    """A link opens in a new tab, which leaves the report where it is."""
    text = html.escape(readable(url))
    return f'<a href="{html.escape(url)}" target="_blank">{text}</a>' if is_web(url) else text


def host_shown(result: Result) -> str:
    return readable(f"/{site_of(result.url)}/").strip("/")


def explanation_key(result: Result) -> str:
    if result.moved_to:
        return "moved"
    is_plain_status = result.reason == "status" and result.label in EXPLANATIONS
    return result.label if is_plain_status else result.reason or ""


def title_for(key: str) -> str:
    return EXPLANATIONS[key].title


def advice_for(result: Result, fragment: str) -> str:
    """Return, as HTML, what a result means and what to do. `fragment` is the link's own."""
    if result.moved_to and result.redirects and not result.fix:
        where = hyperlink(result.redirects[-1].url)
        return f"This now leads to {where}, so the page itself may be gone. {LOOK}"
    if result.moved_to:
        address = result.moved_to.partition("#")[0] + fragment if fragment else result.moved_to
        return f"Use {hyperlink(address)} instead."
    said = [html.escape(EXPLANATIONS[explanation_key(result)].advice)]
    if result.hint:
        said.append(f"Did you mean {hyperlink(result.hint)}?")
    if result.redirects:
        said.append(f"It leads on to {hyperlink(result.redirects[-1].url)}.")
    asides = result.detail, result.since and not result.new and f"since {result.since[:10]}"
    return " ".join(said + [f"<small>({html.escape(aside)})</small>" for aside in asides if aside])


def occurrences_line(sources: list[Source]) -> str:
    """Describe all the occurrences of a link on one page, by the first of them."""
    first, numbers = sources[0], list(dict.fromkeys(str(source.line) for source in sources))
    kind = f"<em>{html.escape(TAG_WORDS.get(first.tag, first.tag))}</em>"
    text = f"<q>{html.escape(first.text)}</q>" if first.text else ""
    written = f"<code>{html.escape(first.html)}</code>" if first.html else ""
    lines = f"<small>line {first_of(numbers, FEW_PLACES)}</small>"
    return f"{'' if first.tag == 'a' and text else kind} {text} {lines}{written}"


def by_page(sources: Iterable[Source]) -> dict[str, list[Source]]:
    return grouped(sources, lambda source: source.page)


def review_row(result: Result, sources: list[Source], content: str, page: str = "") -> str:
    name, key = group_of(result), explanation_key(result)
    facts = {"show": name, "reason": key, "host": host_shown(result), "page": page}
    facts["new"] = "1" if result.new else ""
    data = "".join(f' data-{field}="{html.escape(fact)}"' for field, fact in facts.items() if fact)
    fragments = {result.places.fragments.get(source, "") for source in sources} or {""}
    advice = dict.fromkeys(advice_for(result, each) for each in sorted(fragments)[:FEW_PLACES])
    status = result.redirects[0].status if result.moved_to and result.redirects else result.label
    mark = "<mark>New</mark> " if result.new else ""
    title = f"{mark}<b>{title_for(key)}</b> {hyperlink(result.url)} <small>{status}</small>"
    head = f'<p>{title}<p class="dim">{" ".join(advice)}</p>'
    return f'<article class="{name}"{data}>{head}{content}</article>'


def fold(key: str, title: str, content: Iterable[str], attributes: str = "") -> str:
    inner = f"<summary>{title} <output></output></summary>{''.join(content)}"
    return f'<details data-key="{html.escape(key)}" {attributes}>{inner}</details>'


def link_row(result: Result) -> str:
    """Return a link's row, with a line for each page that has it."""
    name = group_of(result)
    sources = [] if name == "ok" else result.sources[: None if name in TO_FIX else 1]
    pages = by_page(sources).items()
    lines = [f"<li>{hyperlink(page)} {occurrences_line(here)}" for page, here in pages]
    content = f"<ul>{''.join(lines[:FEW_PLACES])}</ul>"
    if rest := lines[FEW_PLACES:]:
        title = f"and {counted(len(rest), 'more page')}"
        content += fold(result.url, title, ["<ul>", *rest, "</ul>"])
    return review_row(result, sources, content)


def page_folds(results: Iterable[Result]) -> dict[str, str]:
    """Return a fold for each page that has links to fix, those with the most broken ones first."""
    rows: dict[str, list[str]] = defaultdict(list)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        for page, sources in by_page(result.sources).items():
            counts[page][group_of(result)] += 1
            row = review_row(result, sources, occurrences_line(sources), readable(page))
            rows[page].append(row)
    folds = {}
    for page in sorted(rows, key=lambda page: ([-counts[page][name] for name in TO_FIX], page)):
        tally = ", ".join(f"{count} {name}" for name, count in counts[page].items())
        title = f"{hyperlink(page)} <small>{tally}</small>"
        folds[readable(page)] = fold(f"page {page}", title, rows[page], 'class="group"')
    return folds


def view_link(section: str, content: str, **filters: str) -> str:
    """Return a link to a filtered view. Without scripts it leads to a whole section."""
    view = html.escape(urlencode(filters or {"show": section}))
    return f'<a class="{section}" href="#{section}" data-view="{view}">{content}</a>'


def bar_chart(
    title: str, field: str, values: Iterable[str], label: Callable[[str], str] = str
) -> str:
    """Chart the commonest values that a field has among the broken links."""
    top = Counter(values).most_common(8)
    bars = []
    for value, count in top:
        share = count / top[0][1]
        bar = f'<b>{count}</b>{html.escape(label(value))}<i style="width:{share:.0%}"></i>'
        bars.append(view_link("broken", bar, show="broken", **{field: value}))
    return f'<div class="panel"><h3>{title}</h3>{"".join(bars)}</div>' if bars else ""


def trend_chart(runs: Sequence[PastRun]) -> str:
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


def dashboard(report: Report, counts: Mapping[str, int]) -> str:
    tiles = [view_link(name, f"<b>{count}</b>{name}") for name, count in counts.items()]
    news = news_of(report) if len(report.trend) > 1 else []  # At first, all are new.
    if news:
        tiles.insert(0, view_link(group_of(news[0]), f"<b>{len(news)}</b>new", new="1"))
    broken = [result for result in report.listed() if result.verdict == "broken"]
    pages = (readable(page) for result in broken for page in by_page(result.sources))
    panels = [
        bar_chart("Why links are broken", "reason", map(explanation_key, broken), title_for),
        bar_chart("Pages with most broken links", "page", pages, path_of),
        bar_chart("Sites with most broken links", "host", filter(None, map(host_shown, broken))),
        trend_chart(report.trend),
    ]
    return f'<nav>{"".join(tiles)}</nav><div class="panels">{"".join(panels)}</div>'


def filter_form(lists: Iterable[str], pages: Iterable[str], results: list[Result]) -> Iterator[str]:
    reasons, hosts = set(map(explanation_key, results)), set(map(host_shown, results))
    menus = {
        ("by", "View", "By link"): {"page": "By page"},
        ("show", "List", "All lists"): {name: LIST_TITLES[name] for name in lists},
        ("page", "Page", "Any page"): {page: page for page in sorted(pages)},
        ("host", "Site", "Any site"): {host: host for host in sorted(hosts - {""})},
        ("reason", "Reason", "Any reason"): {key: title_for(key) for key in sorted(reasons - {""})},
        ("new", "Age", "Any age"): {"1": "New only"},
    }
    yield '<form hidden autocomplete="off">'
    for (name, label, anything), choices in menus.items():
        yield f'<select name="{name}" aria-label="{label}"><option value="">{anything}'
        for value, text in choices.items():
            yield f'<option value="{html.escape(value)}">{html.escape(text)}'
        yield "</select>"
    yield '<input name="q" type="search" placeholder="Search" aria-label="Search"></form>'
    yield '<p id="filtered" hidden><b></b><a href="#">Show everything</a></p>'


def review_head(report: Report) -> str:
    script_hash = base64.b64encode(hashlib.sha256(REVIEW_SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'"
    title, subject = outcome(report), html.escape(readable(first_of(report.targets)))
    date = time.strftime("%d %B %Y, %H:%M %Z", time.localtime(report.ended))
    statistics = html.escape(" ".join(report.statistics()))
    shortfall = html.escape(report.shortfall or "")
    warning = f"<p><b>Incomplete: {shortfall}.</b></p>" if shortfall else ""
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{title}: {subject}</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="referrer" content="no-referrer">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<style>{REVIEW_STYLE}</style>
<h1>{title}</h1><p>{subject}, checked on {html.escape(date)}</p>{warning}
<details><summary>Statistics</summary><p class="dim">{statistics}</p></details>"""


def as_html(report: Report, most_sound_rows: int = MOST_SOUND_ROWS) -> Iterator[str]:
    report_type = report.options.report_type
    lists = groups(sorted(report.results, key=lambda result: not result.new))
    urls = {"fixed": report.fixed or [], "orphan": report.orphans or []}
    counts = {name: len(lists.get(name) or urls.get(name, ())) for name in LIST_TITLES}
    counts = {name: count for name, count in counts.items() if count}
    most = FAR if report_type == "all" and most_sound_rows else most_sound_rows
    if report_type == "summary":
        lists, urls = {}, {}
    lists = {name: each for name, each in lists.items() if name in TO_FIX or len(each) <= most}
    report.with_sources([result for name in lists if name != "ok" for result in lists[name]])
    pages = page_folds(result for name in TO_FIX for result in lists.get(name, ()))
    yield review_head(report)
    yield dashboard(report, counts)
    yield from filter_form(counts, pages, list(itertools.chain(*lists.values())))
    for name, count in counts.items():
        rows = list(map(link_row, lists.get(name, ())))
        for url in urls.get(name, ()):
            rows.append(f'<article data-show="{name}">{hyperlink(url)}</article>')
        rows = rows or ['<p class="dim">These are listed by a run with -E all -o FILE.</p>']
        state = "" if name in ("ok", "skipped") else " open"
        attributes = f'id="{name}" class="group {name}"{state}'
        yield fold(name, f"<h2>{LIST_TITLES[name]}: {count}</h2>", rows, attributes)
    yield fold("pages", "<h2>By page</h2>", pages.values(), 'id="pages" class="group" open')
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
        kept = [here[0] for here in by_page(result.sources).values()][:MOST_IN_MAIL]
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
        cause = mail_trouble(error)
        raise UsageError(f"cannot mail through {options.smtp}:{port}: {cause}") from None


def mail_trouble(error: Exception) -> str:
    if isinstance(error, UnicodeError):  # Its message would quote a part of the password.
        return "the server's name and the login must be ASCII"
    if refused := getattr(error, "recipients", None):
        return f"it refused {', '.join(refused)}"
    said = getattr(error, "smtp_error", None)
    return printable(said.decode(errors="replace") if isinstance(said, bytes) else str(error))


# == Runs ==========================================================================================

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


# How each kind of file that we write begins. Only such a file may be replaced within a target.
OUR_OUTPUT = rf"""(?mx) \Z | \#[ ]Known[ ]link[ ]problems | diff[ ]--git
    | (?:\#[ ]|<!doctype[ ]html>\s+<html.*<title>)(?:No|\d+)[ ]broken[ ]links?
      (?:,[ ]\d+[ ]unverified)?(?:[ ]\(incomplete\))?:
    | \{{"version":[ ]1,[ ]"complete" | url,verdict,reason
    | <\?xml.*\s+<testsuites.*\s+.*"linkcheck"
    | ::(?:error|warning|notice)[ ]title= | [A-Z][a-z ]+\(\d+\)\n[ ][ ] | Checked[ ]\d+[ ]total
    | (?:\d{{3}}|redirect|{"|".join(REASONS)}):[ ]\S+$ | [-\d]{{10}}[ ][\d:,]{{12}}[ ][A-Z]+[ ]"""


def is_same_file(path: str, other: str) -> bool:
    if os.path.exists(path) and os.path.exists(other):
        return os.path.samefile(path, other)
    return os.path.realpath(path) == os.path.realpath(other)


def is_in_folder(path: str, folder: str) -> bool:
    above = [*folders_above(file_link(path)), *folders_above(file_link(os.path.realpath(path)))]
    return any(is_same_file(file_path(each), folder) for each in above)


def is_ours_or_empty(path: str) -> bool:
    return is_special(path) or bool(re.match(OUR_OUTPUT, text_in(file_link(path), 2000)))


def check_unread(path: str, crawl: Crawl) -> None:
    """Which files the links lead to is known only after the crawl."""
    files = (file_path(chain.end) for chain in crawl.sound_chains() if is_file(chain.end))
    if not is_ours_or_empty(path) and any(is_same_file(path, file) for file in files):
        raise UsageError(f"cannot write {path}: it is one of the files that this run checks")


def check_outputs(setup: Setup) -> None:
    """Refuse any output that cannot be written, or would change something that the run reads."""
    options, mirror = setup.options, setup.mirror
    taken = [*setup.tree.targets.values(), netrc_path(), options.config, options.cookies]
    taken += [options.ca_file, options.client_cert, "/dev/stdin"]
    if mirror and not options.state:
        taken.append(mirror.state)
    folders = list(map(file_path, setup.tree.directories))
    folders += filter(None, (options.root, options.mirror))
    outputs = [options.write_baseline, options.output, options.state, options.log]
    outputs += [f"{options.log}.{n + 1}" for n in range(options.log_rotate)]
    for path in filter(None, outputs):
        check_writable(path)
        if is_special(path):
            continue
        is_rewrite = path is options.write_baseline
        inputs = filter(None, taken if is_rewrite else [*taken, options.baseline])
        if any(is_same_file(path, other) for other in inputs):
            raise UsageError(f"cannot write {path}: this run uses it for something else")
        # A state and a baseline are read first, which shows whether they are ours.
        is_read_first = path is options.state or (is_rewrite and not file_kind(path))
        is_ours = is_read_first or is_ours_or_empty(path)
        if not is_ours and any(is_in_folder(path, folder) for folder in folders):
            raise UsageError(f"cannot write {path}: it is one of the files that this run checks")
        taken.append(path)


def helpers_for(setup: Setup, is_command: bool) -> int:
    """Helper processes pay for themselves on a crawl, or on more than a few files."""
    options = setup.options
    if options.processes is not None:
        return options.processes
    is_crawl = options.sitemap or "follow" in (options.internal, options.external)
    has_many_starts = max(len(setup.start_files), len(setup.start_urls)) >= 48
    is_large = has_many_starts or (is_crawl and setup.start_urls)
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
        files = [file for target in tree.targets for file in tree.documents(target)]
        display = Display(tree, targets.secrets)
        self.setup = Setup(
            options, access, tree, display, targets.links, files, mirror, not only_places
        )
        if not set(options.types).issubset(LINK_TAGS):
            raise UsageError(f"--types: expected some of {', '.join(LINK_TAGS)}")
        if options.ca_file or options.client_cert or options.tls:
            tls_context(options.ca_file, options.client_cert, insecure=True)
        if options.mirror and not targets.links:
            raise UsageError("--mirror needs a URL as a target")
        if format_of(options) == "patch" and not targets.paths:
            raise UsageError("a patch needs files or a directory as a target")
        check_outputs(self.setup)
        self.baseline = Baseline(options.baseline, display) if options.baseline else None
        self.new_baseline = None
        if options.write_baseline:
            self.new_baseline = Baseline(options.write_baseline, display, must_exist=False)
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
        self.callback(store.db.close)
        if mirror:  # Now that the state is locked, no other run is writing there.
            mirror.discard(mirror.scratch)
        return store

    def check(self, watcher: Watcher) -> Report:
        if self.options.log:
            self.enter_context(self.log.writing_to(self.options.log, self.options.log_rotate))
        store = self.open_store()
        crawl = self.crawl(store, watcher)
        results = Judge(crawl).results()
        shortfall = find_shortfall(crawl, results)
        if store and shortfall and shortfall.cause in ("login", "start"):
            store.forget_answers()  # They are not the site's, so a resumed run must ask again.
        if self.setup.mirror:
            finish_mirror(self.setup.mirror, crawl, shortfall, may_convert=not watcher.interrupted)
        if not watcher.interrupted:
            results = list(map(Hinter(crawl, results).with_hint, results))
        report = self.report(crawl, results, shortfall, store)
        if store:
            store.commit()
        if self.options.log:
            for result in report.problems:
                self.log.warning("%s %s", result.label, result.url)
            self.log.info("%s", " ".join(closing_lines(report)), extra={"summary": True})
        return report

    def crawl(self, store: Store | None, watcher: Watcher) -> Crawl:
        setup = self.setup
        workers = WorkerPool(setup, helpers_for(setup, self.is_command), self.is_command)
        with contextlib.closing(workers):
            crawler = Crawler(setup, Answers(setup, store, workers, watcher, self.log))
            return crawler.run(was_signed_in=bool(store and store.was_signed_in()))

    def report(
        self, crawl: Crawl, results: list[Result], shortfall: Shortfall | None, store: Store | None
    ) -> Report:
        """Pass the results through the baselines and the history."""
        notes = list(omissions(crawl))
        if self.new_baseline and shortfall:
            notes.append("the baseline was not written")
        elif self.new_baseline:
            results, note = self.new_baseline.write(results, BaselineKeys(crawl))
            notes.append(note)
        if self.baseline:
            keys = BaselineKeys(crawl)
            notes += [] if shortfall else self.baseline.advice(results, keys)
            results = [self.baseline.excuse(result, keys) for result in results]
        if not store:
            return Report(crawl, results, shortfall, notes)
        fixed = []
        # After a failed login the results are a signed-out visitor's, so they stay out of history.
        if not (shortfall and shortfall.cause == "login"):
            self.history = History(store, crawl, is_complete=not shortfall)
            results = list(map(self.history.dated, results))
            fixed = self.history.conclude(results)
        return Report(crawl, results, shortfall, notes, fixed, store.past_runs())

    def deliver(self, report: Report) -> list[str]:
        """Write and mail the report if it is due, and say where it went."""
        options, went = self.options, []
        if report.is_due and options.output:
            check_unread(options.output, report.crawl)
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


def finish_mirror(
    mirror: Mirror, crawl: Crawl, shortfall: Shortfall | None, may_convert: bool
) -> None:
    """Put in place the files that proved sound. What a stopped run staged waits for the next."""
    if shortfall and shortfall.cause == "login":
        mirror.discard(mirror.staging)
        return
    if crawl.stopped and crawl.options.has_session and not crawl.is_signed_in:
        return
    sizes = ((chain.end, chain.response.saved) for chain in crawl.sound_chains())
    mirror.commit({(url, size) for url, size in sizes if size is not None})
    if not crawl.stopped:
        mirror.discard(mirror.staging)
    if mirror.converts and may_convert:
        chains = {url: visit.chain for url, visit in crawl.visits.items() if is_web(url)}
        ends = {
            url: f"{chain.end}#{chain.fragment}" if chain.fragment else chain.end
            for url, chain in chains.items()
            if is_web(chain.end)
        }
        Converter(mirror, ends, web_linker(crawl.setup)).run(is_complete=not shortfall)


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
        self.printed: set[tuple[str, str]] = set()
        self.broken = 0
        self.signal = 0
        self.signalled_at = 0.0
        self.is_mailing = False
        self.began = self.next_progress = time.monotonic()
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

    def found(self, url: str, verdict: str, label: str) -> None:
        """Print a line at once, unless an option may still change it."""
        options = self.options
        self.broken += verdict == "broken"
        may_change = options.strict if verdict == "ok" else options.baseline or options.accept
        is_wanted = options.when == "always" and options.report_type != "summary"
        if self.prints_lines and is_wanted and not may_change:
            self.print_line(label, url, verdict)

    def print_line(self, label: str, url: str, verdict: str) -> None:
        if (label, url) not in self.printed:
            self.printed.add((label, url))
            label = painted(label, verdict) if self.terminal.colours_stdout else label
            self.terminal.data(encoded([f"{label}: {url}"], self.options))

    def show(self, result: Result) -> None:
        """A dead link that has no line on stdout gets an error message on stderr."""
        report_type = self.options.report_type
        has_line = result.verdict != "skipped" if report_type == "all" else is_dead_url(result)
        if self.prints_lines and has_line and report_type != "summary":
            self.print_line(line_label(result), result.url, result.verdict)
        is_error = (result.verdict == "broken" or result.fails) and not is_dead_url(result)
        if is_error and not self.is_sent_elsewhere:
            detail = f" ({result.detail})" if result.detail else ""
            self.terminal.error(f"{result.url} - {result.reason or 'redirect'}{detail}")

    def tick(self, done: int, queued: int) -> None:
        now, live = time.monotonic(), self.terminal.live
        if self.options.quiet or not (live or self.options.progress):
            return
        if live or now >= self.next_progress:
            self.next_progress = now + 2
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
    if sys.version_info >= (3, 15):
        sys.set_lazy_imports("normal")  # What only some runs need is imported late in any case.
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
