"""The `tokenweir` command."""

import argparse
import dataclasses
import logging
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import uvloop

from . import __version__
from .app import serve_until_signal
from .commands import transform
from .errors import StartupError
from .ipc.channel import disable_core_dumps
from .settings import Settings

BOOLEAN_VALUES = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}


def create_strict_parser(**options: Any) -> argparse.ArgumentParser:
    """Create a parser that omits absent flags from its result, so that environment variables can supply them."""
    return argparse.ArgumentParser(
        argument_default=argparse.SUPPRESS, allow_abbrev=False, exit_on_error=False, **options
    )


def build_parser() -> argparse.ArgumentParser:
    parser = create_strict_parser(
        prog="tokenweir",
        usage="%(prog)s [flags]\n       %(prog)s transform IN.jsonl -o OUT.jsonl --type TYPE [flags]",
        description="Serves a local language model over HTTP.",
        epilog="Each flag overrides an environment variable, such as TOKENWEIR_GPU_LAYERS for --gpu-layers.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    add_settings(parser, Settings.__dataclass_fields__)
    return parser


def add_settings(parser: argparse.ArgumentParser, setting_names: Collection[str]) -> None:
    for setting in (Settings.__dataclass_fields__[name] for name in setting_names):
        options = dict(setting.metadata)
        names = filter(None, [options.pop("short"), "--" + setting.name.replace("_", "-")])
        if setting.default is False:
            options["action"] = "store_true"
        elif setting.default is not None:
            options["help"] += f" (default: {setting.default})"
        parser.add_argument(*names, **options)


def read_settings(arguments: Sequence[str], environment: Mapping[str, str]) -> Settings:
    return apply_environment(vars(parse_arguments(build_parser(), arguments)), environment)


def read_transform_arguments(
    arguments: Sequence[str], environment: Mapping[str, str]
) -> tuple[argparse.Namespace, Settings]:
    parser = create_strict_parser(
        prog="tokenweir transform",
        usage="%(prog)s IN.jsonl -o OUT.jsonl --type TYPE [flags]",
        description="Turns dataset records into training samples.",
    )
    transform.add_flags(parser)
    add_settings(parser, transform.SERVER_SETTING_NAMES)
    flags = parse_arguments(parser, arguments)
    provided = {name: value for name, value in vars(flags).items() if name in transform.SERVER_SETTING_NAMES}
    return flags, apply_environment({"embedding_model": None, **provided}, environment)


def parse_arguments(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    try:
        return parser.parse_args(arguments)
    except argparse.ArgumentError as error:
        raise StartupError(str(error)) from None


def apply_environment(values: dict[str, Any], environment: Mapping[str, str]) -> Settings:
    """Build the settings from the flags in `values`, and from a TOKENWEIR_* variable for each absent flag."""
    parser = build_parser()
    for setting in dataclasses.fields(Settings):
        variable = f"TOKENWEIR_{setting.name.upper()}"
        if setting.name in values or not (text := environment.get(variable, "").strip()):
            continue
        try:
            if setting.default is False:
                values[setting.name] = BOOLEAN_VALUES[text.lower()]
            else:
                values |= vars(parser.parse_args([f"--{setting.name.replace('_', '-')}={text}"]))
        except KeyError:
            raise StartupError(f"{variable}: {text!r} is not one of {', '.join(BOOLEAN_VALUES)}") from None
        except argparse.ArgumentError as error:
            raise StartupError(f"{variable}: {error.message}") from None
    return Settings(**values)


def main() -> None:
    disable_core_dumps()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("tokenweir")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        if sys.argv[1:2] == ["transform"]:
            transform.run_transform(*read_transform_arguments(sys.argv[2:], os.environ))
        else:
            uvloop.run(serve_until_signal(read_settings(sys.argv[1:], os.environ)))
    except StartupError as error:
        sys.exit(f"tokenweir: {error}")
