"""A stage that prepkit does not have: it writes each sealed output's count of tokens."""

import os
import time
from pathlib import Path

from prepkit.errors import NotReadyError
from prepkit.stages.base import Item, Stage
from prepkit.store.commit import write_json
from prepkit.store.switch import last_manifest


class Tally(Stage):
    name = "tally"

    def list_items(self):
        return [Item(o.description.fingerprint, o.path, [o.path], 1, o) for o in self.plan.outputs]

    def is_done(self, item):
        return Path(self.plan.root, f"{item.name}.tally").exists()

    def run(self, item):
        if not (manifest := last_manifest(self.plan.output_dir(item.work))):
            raise NotReadyError("It is not sealed.")
        if held := os.environ.get("TOY_HOLD"):
            write_json(Path(held), os.getpid())
            time.sleep(600)
        write_json(Path(self.plan.root, f"{item.name}.tally"), manifest.splits["train"].tokens)
