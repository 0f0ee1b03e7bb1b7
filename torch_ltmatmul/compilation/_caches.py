"""Keeps `torch.compile`'s caches on disk from serving what another build of this package made.

Their keys hold the names of our public ops, and their entries call the private ones behind those.
"""

import hashlib
from pathlib import Path

import torch.compiler.config


def fingerprint(package: Path) -> str:
    """A hash of the package's code. Its version would miss a build from another commit."""
    digest = hashlib.sha256()
    for path in sorted([*package.rglob("[!.]*.py"), package / "_C.so"]):
        digest.update(path.read_bytes())
    return f"torch_ltmatmul-{digest.hexdigest()[:16]}"


BUILD = fingerprint(Path(__file__).parents[1])
torch.compiler.config.cache_key_tag += BUILD
