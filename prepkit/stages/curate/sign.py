"""The sign stage: a signature for each record of a slice, whatever the filters and thresholds."""

from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from prepkit.curation.plan import Share, Source
from prepkit.kernels.columns import Array
from prepkit.kernels.minhash import sign, signature_type
from prepkit.sources.records import Fields
from prepkit.stages.base import Item, NotReadyError
from prepkit.stages.curate.shares import CuratingStage, read_share
from prepkit.store.arrays import write_array
from prepkit.tokenize.references import load_reference
from prepkit.tokenize.staged import read_staged


def _reader(source: Source) -> Callable[[Fields], tuple[str, str]]:
    """It gives a record's text and its anchor."""
    if not source.decoder:
        return lambda fields: (source.recipe.text(fields), source.recipe.anchor(fields))
    if (staged := read_staged(Path(source.decoder))) is None:
        raise NotReadyError(f"A file of {source.decoder} is lost.")
    decode, start = load_reference(staged).decode, staged.single.prefix.tolist()

    def read(fields: Fields) -> tuple[str, str]:
        ids = fields["input_ids"]
        return decode(ids[len(start) * (ids[: len(start)] == start) : -1]), ""

    return read


class Sign(CuratingStage):
    name, verb = "sign", "Signed"

    def list_items(self) -> list[Item]:
        """Both sides of a held-out split have the same slices, which are signed once."""
        shares = {s.signatures: s for s in self.curation.shares if s.signatures in s.missing}
        speed = 15 if self.curation.similarity else 40
        return [self.share_item(share, str(name), speed) for name, share in shares.items()]

    def _signed(self, share: Share) -> Iterator[Array]:
        source = self.curation.sources[share.source]
        source = replace(source, selection=replace(source.selection, holdout=None))
        for _, outcomes in read_share(self.plan, share, source, _reader(source)):
            samples = [outcome.examples if outcome else [] for outcome in outcomes]
            texts = ["\n\n".join([text for text, _ in own if text]) for own in samples]
            anchors = [own[0][1] if own else "" for own in samples]
            yield sign(texts, anchors, near=bool(self.curation.similarity))

    def run(self, item: Item) -> None:
        kind = signature_type(bool(self.curation.similarity))
        write_array(self.path(item.name), kind, self._signed(item.work))
