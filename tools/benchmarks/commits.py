"""Another commit of longzoo, unpacked so that it can run beside this one."""

import re
import subprocess
import tomllib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ...utils.errors import UserError

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Commit:
    name: str  # as the user gave it
    hash: str

    def unpack(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-xC", folder], input=_git("archive", self.hash).stdout, check=True)


def find_commit(name: str) -> Commit:
    """The commit that `name` stands for in this checkout, provided that what it depends on is installed."""
    if not (ROOT / ".git").exists():  # git itself would find any repository that an environment lies in
        raise UserError(f"--against needs longzoo to be installed from a git checkout (pip install -e), not in {ROOT}")
    found = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
    if found.returncode:
        reason = found.stderr.decode(errors="replace").partition("\n")[0] or f"{ROOT} has no such commit"
        raise UserError(f"--against {name}: {reason}")
    commit = Commit(name, found.stdout.decode().strip())
    project = tomllib.loads(_git("show", f"{commit.hash}:pyproject.toml").stdout.decode()).get("project", {})
    # What only some platforms have, as Triton, is not needed to train.
    needs = [re.split(r"[^\w.-]", need)[0] for need in project.get("dependencies", ()) if ";" not in need]
    if missing := " ".join(need for need in needs if not any(metadata.distributions(name=need))):
        raise UserError(f"--against {name}: that commit needs more packages; first run: pip install {missing}")
    return commit


def _git(*words: str) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["git", *words], cwd=ROOT, capture_output=True)
    except FileNotFoundError:
        raise UserError("--against needs git, which is not installed") from None
