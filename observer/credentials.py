"""Hides the credentials in a run's settings, by the names that they are kept under and by their shapes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

MASK = "***"
MAX_DEPTH = 100  # What is nested deeper is not searched, and is hidden whole.

# Names. Each pattern is matched against a name's words in lower case, joined by "_", so any spelling matches.

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ISSUER = (
    "access|account|admin|anthropic|api|app|auth|aws|azure|bearer|bot|client|comet|consumer|databricks|db|deploy"
    "|discord|encryption|ftp|gcp|gemini|gh|git|github|gitlab|google|hf|hub|hugging_?face|jwt|kaggle|licen[cs]e|login"
    "|master|mlflow|mysql|neptune|oauth|openai|private|proxy|redis|refresh|secret|security|service|session|signing"
    "|slack|smtp|ssh|storage|subscription|telegram|user|wandb"
)
# A password may consist of digits, so a number under such a name is hidden too.
_PASSWORD = re.compile(r"(pass_?(word|wd|phrase|code)s?|secret|api_?key|(^|_)pwd?)$")
_CREDENTIAL = re.compile(
    r"pass_?(word|wd|phrase)|(^|_)secrets?(_|$)|credential"
    rf"|(^|_)({_ISSUER})_?(tokens?|keys?|pass|pat)(_|$)|(api|access|secret|private)_?key"
    r"|(^|_)(auth|authorization|bearer|cookies?|creds|jwt|sas|connection_?string|webhook(_url)?)$"
)
# These say where a credential is, or what kind it is.
_ABOUT_A_CREDENTIAL = re.compile(r"_(dir|env|file|format|length|method|mode|name|path|type|var)$")
_TOKEN = re.compile(r"token(_(value|str|string))?$")
_VOCABULARY_TOKEN = re.compile(
    r"(^|_)(assistant|audio|begin|blank|bos|class|cls|delimiter|end|eod|eol|eos|eot|first|image|img|initializer"
    r"|instance|last|mask|middle|next|oov|pad|padding|per|placeholder|prefix|sep|separator|sos|special|start|stop"
    r"|suffix|think|unk|unknown|video|vision)_?token"
)
_SPECIAL_TOKEN = re.compile(r"<[^<>]{0,30}>|\[[^\[\]]{0,30}\]")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z\d]{16})[\w+/=-]{20,4096}")

# Shapes. In each pattern, the group "secret" is the part to hide.

_PREFIXED = (
    r"(hf|api_org|gh[pousr]|gsk|npm|r8|[sr]k_live|[sr]k_test)_[A-Za-z\d]{16,}",
    r"(github_pat_|wandb_v1_|glpat-|xox[a-z]-|pypi-AgE|AIza|ya29\.|sk-(ant|proj|or|admin|svcacct)-)[\w.-]{16,}",
    r"(sk|xai|nvapi|pplx)-[A-Za-z\d]{16}[\w-]*",
    r"(AKIA|ASIA)[A-Z\d]{16}",
    r"(dapi|local-)[a-f\d]{32,}",
    r"(?<![_-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",  # a JSON web token
)
_SHAPES = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?s)(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY.*?(-----END [A-Z ]*-----|\Z))",
        rf"(?<![A-Za-z\d])(?P<secret>{'|'.join(_PREFIXED)})",
        # A URL's user and password, also once a `Path` has dropped a slash. A colon, digits and a slash are a port.
        r":/{1,2}(?P<secret>[^\s:/]{0,256}:(?!\d+/)((?!://)\S){1,512})@",
        r"https?://(?P<secret>[^\s:/@]{1,512})@",
        r"(?<![^\s=\"'])(?P<secret>[\w.-]{1,256}:[^\s:/@]{1,512})@(?=[\w-]+[.(]|[\w-]+:\d{2,5}\b)",
        r"(?i)[?&;]([\w-]{0,40}signature|sig|key|code|hmac)=(?P<secret>[^\s&;\"']+)",
        r"(hooks\.slack\.com/\w+|discord(app)?\.com/api/webhooks|webhook\.office\.com)/(?P<secret>[^\s\"']+)",
        r"(api\.telegram\.org/bot)(?P<secret>[^\s/\"']+)",
        r"(\bBearer|(?i:authorization)\W{1,4}(?i:bearer|basic|token)) +(?P<secret>[\w.~+/=-]+)",
        r"\bwandb login( +--[\w-]+(=\S+)?)* +(?P<secret>[\w-]{20,})",
        r"(?<!\S)(-u|--user)[ =]+(?P<secret>[^\s:]+:\S+)",
    )
)

# Settings inside text, as in `--token x`, `HF_TOKEN=x` and `{"password": "x"}`.

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_NAME_IN_TEXT = re.compile(
    r"(?<![\w.-])(?:(?P<name>[\w.-]+)\\?[\"']?[ \t]*(?:=|:(?!//))[ \t]*|(?P<flag>--?[A-Za-z][\w.-]*)[\"',]*\s+(?!-))"
)
_VALUE_IN_TEXT = re.compile(r"""\\"(.*?)\\"|"((?:\\.|[^"\\])*)"|'([^']*)'|["']?((?:(?![&;,] ?[\w-]+=)[^\s"'])+)""")
_CONSTANT = re.compile(r"(?i)(true|false|none|null)[,;)\]}]*")
_NUMBER = re.compile(r"-?\d{1,9}(\.\d+)?(e-?\d+)?[,;)\]}]*")


def masked(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of plain settings, nested in any way, with `MASK` in place of each credential."""
    return _masked_mapping(config, parent="", is_secret=False, depth=0)


def masked_text(text: str) -> str:
    """A URL, a command line or a message, with `MASK` in place of each credential."""
    for shape in _SHAPES:
        text = shape.sub(_without_secret, text)
    pieces = []
    done = 0
    for setting in _NAME_IN_TEXT.finditer(text):
        name = _words(setting["name"] or setting["flag"])
        if setting.end() < done or not _may_be_secret(name):
            continue
        # The start of a value is enough to judge it, which keeps the time linear in the length of the text.
        start, end = _value_span(text, setting.end(), setting.end() + 100)
        if _is_credential(name, _parsed(text[start:end])):
            start, end = _value_span(text, setting.end(), len(text))
            pieces += [text[done:start], MASK]
            done = end
    return "".join([*pieces, text[done:]])


def _value_span(text: str, start: int, limit: int) -> tuple[int, int]:
    """Where the value that begins at `start` lies, without its quotes."""
    value = _VALUE_IN_TEXT.match(text, start, limit)
    return (start, start) if value is None else value.span(value.lastindex or 0)


def _without_secret(match: re.Match[str]) -> str:
    return match.string[match.start() : match.start("secret")] + MASK + match.string[match.end("secret") : match.end()]


def _words(name: object) -> str:
    return "_".join(_WORD.findall(str(name))).lower()


def _parsed(text: str) -> object:
    """A stand-in of the type that a value inside text spells."""
    if _CONSTANT.fullmatch(text):
        return None
    return 0 if _NUMBER.fullmatch(text) else text


def _holds_credentials(name: str) -> bool:
    """Whether any text under this name is a credential."""
    return bool(_PASSWORD.search(name) or (_CREDENTIAL.search(name) and not _ABOUT_A_CREDENTIAL.search(name)))


def _may_be_secret(name: str) -> bool:
    return _holds_credentials(name) or bool(_TOKEN.search(name)) or name.endswith("key")


def _is_credential(name: str, value: object) -> bool:
    """Whether one plain value is a credential, given the words of its name."""
    if value is None or isinstance(value, bool) or value == "":
        return False
    if not isinstance(value, str):
        return bool(_PASSWORD.search(name))
    if "token" in name and _SPECIAL_TOKEN.fullmatch(value):
        return False
    if _holds_credentials(name):
        return True
    if _TOKEN.search(name) and not _VOCABULARY_TOKEN.search(name):
        return True
    # Most keys name an entry of a dict, and a vocabulary's tokens are words. Neither looks random.
    return name.endswith(("key", "token")) and bool(_RANDOM.fullmatch(value))


def _masked_value(value: Any, name: str, is_secret: bool, depth: int) -> Any:
    """`is_secret` says that the value lies inside an entry such as "credentials", where all text is hidden."""
    if depth > MAX_DEPTH:
        return MASK
    if isinstance(value, Mapping):
        return _masked_mapping(value, name, is_secret or _holds_credentials(name), depth + 1)
    if isinstance(value, list | tuple):
        return _masked_list(value, name, is_secret, depth + 1)
    if _is_credential(name, value):
        return MASK
    if isinstance(value, str):
        return MASK if is_secret and value else masked_text(value)
    return value


def _masked_mapping(settings: Mapping[Any, Any], parent: str, is_secret: bool, depth: int) -> dict[Any, Any]:
    copy: dict[Any, Any] = {}
    for key, value in settings.items():
        name = _words(key)
        if name == "value":  # as in {"name": "HF_TOKEN", "value": ...} or {"hf_token": {"value": ...}}
            label = settings.get("name", settings.get("key"))
            name = _words(label) if isinstance(label, str) else parent
        elif name in ("key", "keys", "token", "tokens", "pass"):  # as in {"wandb": {"key": ...}}
            name = f"{parent}_{name}"
        shown = masked_text(key) if isinstance(key, str) else key
        while shown != key and (shown in copy or shown in settings):  # Two keys may differ only in their credentials.
            shown += "*"
        copy[shown] = _masked_value(value, name, is_secret, depth)
    return copy


def _masked_list(items: Sequence[Any], name: str, is_secret: bool, depth: int) -> list[Any]:
    copy = [_masked_value(item, name, is_secret, depth) for item in items]
    for place, before in enumerate(items[:-1]):
        item = items[place + 1]
        if not isinstance(before, str) or (isinstance(item, str) and _FLAG.fullmatch(item)):
            continue
        follows_flag = bool(_FLAG.fullmatch(before))  # as in ["--token", "x"]
        is_pair = len(items) == 2 and before != "token" and before.replace("-", "_").isidentifier()
        if follows_flag or is_pair:
            value = _parsed(item) if isinstance(item, str) else item
            if _is_credential(_words(before), value):
                copy[place + 1] = MASK
    return copy
