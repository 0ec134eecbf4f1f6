"""The values of JSON Schema's `format` keyword, as regular expressions. Each matches only valid values."""

HEX = "[0-9a-fA-F]"
DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
DURATION_TIME = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
DURATION_DATE = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
HOST_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
IPV6_GROUP = f"{HEX}{{1,4}}"
URI_CHARACTER = rf"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{HEX}{{2}})"


def _build_uuid_pattern(version: str, variant: str) -> str:
    return f"{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}"


def _build_base64_pattern(alphabet: str) -> str:
    return f"({alphabet}{{4}})*({alphabet}{{2}}==|{alphabet}{{3}}=)?"


def _build_ipv6_pattern() -> str:
    options = [f"({IPV6_GROUP}:){{7}}{IPV6_GROUP}"]
    for leading_count in range(8):  # the groups before "::"
        leading = ":".join([IPV6_GROUP] * leading_count)
        trailing = f"({IPV6_GROUP}(:{IPV6_GROUP}){{0,{6 - leading_count}}})?" if leading_count < 7 else ""
        options.append(f"{leading}::{trailing}")
    return "|".join(options)


# llguidance enforces these in JSON. The patterns are for strings outside JSON.
STANDARD_FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": f"P({DURATION_DATE}({DURATION_TIME})?|{DURATION_TIME}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{HOST_LABEL}(\.{HOST_LABEL})+",
    "hostname": rf"{HOST_LABEL}(\.{HOST_LABEL})*",
    "ipv4": rf"({OCTET}\.){{3}}{OCTET}",
    "ipv6": _build_ipv6_pattern(),
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{URI_CHARACTER}+(#{URI_CHARACTER}*)?",
    "uuid": _build_uuid_pattern(HEX, HEX),
}
# llguidance does not know these, which pydantic and OpenAPI write.
PATTERN_FORMATS = {
    **{f"uuid{version}": _build_uuid_pattern(str(version), "[89abAB]") for version in range(1, 9)},
    "base64": _build_base64_pattern("[a-zA-Z0-9+/]"),
    "byte": _build_base64_pattern("[a-zA-Z0-9+/]"),
    "base64url": _build_base64_pattern("[a-zA-Z0-9_-]"),
}
# Every string is valid in these.
UNCONSTRAINED_FORMATS = ("binary", "password", "path", "file-path", "directory-path")
