"""Holds what the store must know about builds that an earlier mmsp wrote.

A build of format version 1 lacks:

- an id, and a record of the runs that use it;
- a digest and the files of each dataset, since it has one fingerprint for all of them together;
- `num_samples`, `max_samples`, and which datasets are only evaluated on;
- the content ids of its media files, so that any new size or time counts as a change.

A build of release 0.1 may lack `revision`, `group_by_media` and `checks_choices`, and its media have no `view`.
"""

from typing import Any

from mmsp_processors.store.recipe import Recipe, digest

Manifest = dict[str, Any]
# This counts corrections to what rows become. It is no part of the fingerprints, so that a resumed run keeps its build.
REVISION = 4
UNCORRECTED_NOTICE = (
    "The data in {} is used as it is, although mmsp has since corrected how it reads some rows. "
    "To preprocess it again, set dataset, and a tokenized_path that is not read-only."
)


def is_format_1(manifest: Manifest) -> bool:
    return manifest["version"] == 1


def upgraded(manifest: Manifest) -> Manifest:
    """Gives a manifest of format version 1 an id, and empty values for the fields that later versions added."""
    if not is_format_1(manifest):
        return manifest
    added: Manifest = {
        "evaluation": [],
        "media_roots": [],
        "num_samples": {},
        "max_samples": None,
        "build": f"format-1-{digest(manifest)}",
    }
    return added | manifest


def is_recorded_build(manifest: Manifest, build: str | None) -> bool:
    """Whether this is the build that a run's record names. A run that began with format version 1 names none."""
    return is_format_1(manifest) if build is None else manifest["build"] == build


def datasets_in_format_1(recipe: Recipe, has_same_data: bool) -> list[str]:
    """Returns the recipe's datasets that a build of format version 1 holds, which are all of them or none."""
    return [dataset.name for dataset in recipe.datasets] if has_same_data else []


def has_earlier_revision(manifest: Manifest) -> bool:
    return manifest.get("revision", 0) < REVISION


def is_grouped_by_media(manifest: Manifest) -> bool:
    return manifest.get("group_by_media", False)


def has_checked_choices(manifest: Manifest) -> bool:
    return manifest.get("checks_choices", False)


def without_empty_view(media_fields: dict[str, Any]) -> dict[str, Any]:
    """Leaves out an ordinary file's `view`, so that its dataset keeps the identity that it had in release 0.1."""
    return {name: value for name, value in media_fields.items() if name != "view" or value is not None}
