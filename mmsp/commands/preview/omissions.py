"""Says why a run leaves out a row that preprocessing could read."""

from collections.abc import Sequence

from mmsp.config import Config
from mmsp.config.keys import DataKeys
from mmsp.data.skipping import Skips
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.reading import Store


class Omissions:
    def __init__(
        self, config: Config, stores: Sequence[Store] = (), skipped_files: frozenset[str] = frozenset()
    ) -> None:
        """Without the row's store, `skipped_files` holds every path that `skip_media` may stand for."""
        self._config = config
        self._skips = Skips(config.part(DataKeys), stores)
        self._skipped_files = skipped_files

    @property
    def are_possible(self) -> bool:
        config = self._config
        return bool(config.skip_rows or config.skip_media) or config.truncation_strategy == "delete"

    def reason(self, record: Record) -> str:
        """Returns an empty text for a row that the run uses."""
        if f"{record.dataset}:{record.row}" in self._config.skip_rows:
            return "skip_rows lists it"
        if record in self._skips or any(self._skipped_files.intersection(media.sources) for media in record.media):
            return "skip_media lists one of its files"
        if record.shortened and self._config.truncation_strategy == "delete":
            return "it does not fit cutoff_len, and truncation_strategy is delete"
        return ""
