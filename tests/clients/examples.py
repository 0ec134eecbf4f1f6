"""Extracts and runs the examples of docs/clients.md."""

import os
import re
import subprocess
import sys

from tests.servers import ROOT

CLIENTS_DOC = (ROOT / "docs" / "clients.md").read_text()
EXAMPLES = {
    section.partition("\n")[0]: (language, code)
    for section in CLIENTS_DOC.split("\n## ")
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```$", section, re.DOTALL | re.MULTILINE)
}
INTERPRETERS = {
    "sh": ["bash", "-euc"],
    "python": [sys.executable, "-c"],
    "js": ["node", "--input-type=module", "--eval"],
}
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "LANGSMITH_TRACING": "false"}


def run_example(language, code, port, directory):
    """Run `code` in `directory` against the server on `port`, and return its standard output."""
    command = [*INTERPRETERS[language], code.replace("localhost:8080", f"localhost:{port}")]
    result = subprocess.run(command, cwd=directory, env=os.environ | NO_TELEMETRY, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
