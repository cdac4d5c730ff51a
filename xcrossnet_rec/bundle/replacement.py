"""Put a bundle in another's place, and roll back. A reader always sees one whole bundle."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xcrossnet_rec.bundle.manifest import EFFECTS, TABLES, Manifest, is_bundle_file
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.locks import locked
from xcrossnet_rec.storage import exchange_folders, flush_to_disk, remove_folder


def previous_of(bundle: Path) -> Path:
    return bundle.with_name(f"{bundle.name}.previous")


@contextmanager
def staging(bundle: Path) -> Iterator[Path]:
    """Keep other writers away from `bundle`, and yield an empty folder beside it."""
    bundle.parent.mkdir(parents=True, exist_ok=True)
    staged = bundle.with_name(f".{bundle.name}.staged")
    with locked(bundle.with_name(f".{bundle.name}.lock"), wait=False) as lock:
        if lock is None:
            raise UserError(f"Another job is replacing {bundle}. Wait for it to end.")
        remove_folder(staged)  # left by a job that was killed
        staged.mkdir()
        try:
            yield staged
        finally:
            remove_folder(staged)


def require_replaceable(bundle: Path) -> None:
    """Refuse if replacing `bundle` would, now or next time, delete a file that is not ours."""
    for folder in (bundle, previous_of(bundle)):
        if not folder.exists():
            continue
        names = {path.name for path in folder.iterdir()} if folder.is_dir() else {folder.name}
        is_bundle = names & {TABLES, EFFECTS} or _id(folder)
        if foreign := [name for name in names if not (is_bundle and is_bundle_file(name))]:
            raise UserError(
                f"Exporting would replace {folder}, and '{min(foreign)}' there is no part of a "
                "bundle. Move it away, or choose another --out."
            )


def put_in_place(staged: Path, bundle: Path) -> bool:
    """Make `staged` the bundle. Returns whether that made another one the previous bundle."""
    require_replaceable(bundle)
    for path in (*staged.iterdir(), staged):
        flush_to_disk(path)
    # Neither a damaged bundle nor the same one again may push out the bundle to go back to.
    keep = _id(bundle) != _id(staged) and _is_valid(bundle)
    exchange_folders(staged, bundle)
    if keep:
        exchange_folders(staged, previous_of(bundle))
    flush_to_disk(bundle.parent)
    return keep


def roll_back(bundle: str | Path) -> str:
    """Swap a bundle with the one that it replaced. Returns the id of the one now in place."""
    bundle = Path(bundle).resolve()
    previous = previous_of(bundle)
    if not previous.is_dir():
        raise UserError(f"There is no bundle to go back to: {previous} does not exist.")
    with staging(bundle):
        manifest = Manifest.read(previous)
        manifest.verify(previous)
        exchange_folders(previous, bundle)
        flush_to_disk(bundle.parent)
    return manifest.id


def _id(bundle: Path) -> str | None:
    with suppress(UserError):
        return Manifest.read(bundle).id
    return None


def _is_valid(bundle: Path) -> bool:
    with suppress(UserError):
        Manifest.read(bundle).verify(bundle)
        return True
    return False
