"""The safetensors of a folder, a file, or a model on the Hugging Face hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ppc._base.errors import Error, bad_input
from ppc._cluster.team import Meeting

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>.+))?")
_GET_IT_AGAIN = "download or save it again"
_CONVERT = (
    "ppc reads no pickles, such as pytorch_model.bin. Convert those once, with "
    "`from_pretrained(...).save_pretrained(folder)` or `safetensors.torch.save_model`"
)


class Source:
    """It downloads a file only when something in it is asked for."""

    def __init__(self, given: str | Path, meeting: Meeting, revision: str | None = None) -> None:
        self.name = str(given)
        self.commit: str | None = None  # on the hub
        self._meeting = meeting
        self._path: Path | None = Path(given).expanduser()
        self._found: dict[str, Path | None] = {}
        self._unreachable = ""
        self._files: dict[str, str] = {}  # by key
        self.revision = None
        if self.name and self._path.exists():
            return
        on_hub = _HUB_NAME.fullmatch(given) if isinstance(given, str) else None
        if not on_hub or self.name.endswith(".safetensors"):
            raise bad_input(
                f"there is no folder or file `{given}` on rank {meeting.rank}",
                "name a folder of safetensors that every rank can read, or a model on the hub",
            )
        self._path = None
        self.name, self.revision = on_hub["name"], on_hub["revision"] or revision

    def find(self, name: str) -> Path | None:
        if name not in self._found:
            if self._path is None:
                self._found[name] = self._download(name)
            else:
                self._found[name] = self._path / name if (self._path / name).is_file() else None
        return self._found[name]

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            with self._meeting.busy():  # The hub's client has deadlines of its own.
                # All files are of one commit, even if the branch moves on meanwhile.
                path = Path(hf_hub_download(self.name, name, revision=self.commit or self.revision))
        except errors.LocalEntryNotFoundError:
            self._unreachable = " in the cache, and the hub is offline or out of reach"
            return None
        except errors.EntryNotFoundError:
            return None
        except Error:
            raise
        except Exception as error:
            raise bad_input(
                f"`{self.name}` is no folder, and the hub does not give its {name}: "
                f"{' '.join(str(error).split())}",
                "check the name and the revision; for a private or gated model, log in",
            ) from error
        self.commit = self.commit or path.parent.name
        return path

    def settings(self, name: str) -> dict[str, Any]:
        """What a JSON file holds, or nothing if there is none."""
        if (path := self.find(name)) is None:
            return {}
        with _reading(path):
            return dict(json.loads(path.read_bytes()))

    def weights(self) -> str:
        """The file of the model's weights, or their index, as from_pretrained chooses; or none."""
        if self._path and self._path.is_file():
            self._found[self._path.name] = self._path
            return self._path.name
        named = self.settings(CONFIG).get("transformers_weights")
        names = [named] if named else [WEIGHTS, INDEX]
        if self._path and not named:
            only = [each.name for each in self._path.glob("*.safetensors")]
            if len(only) == 1 and not re.search(rf"-of-\d+\.|^{ADAPTER_WEIGHTS}", only[0]):
                names += only
        return next(filter(self.find, names), "")

    def open(self, name: str) -> list[str]:
        """Gives the keys of a file, or of those in an index. `read` then takes them."""
        if not name or name.endswith((".bin", ".pt", ".pth", ".ckpt")) or not self.find(name):
            remedy = "check the name, or download it first" if self._unreachable else _CONVERT
            raise bad_input(f"`{self.name}` has no safetensors{self._unreachable}", remedy)
        if name.endswith(".json"):
            with _reading(self.require(name)):
                self._files = dict(self.settings(name)["weight_map"])
        else:
            with self._opened(name) as file:
                self._files = dict.fromkeys(file.keys(), name)
        return list(self._files)

    def read(self, key: str) -> torch.Tensor:
        """The file stays mapped only as long as the tensor lives."""
        with self._opened(self._files[key]) as file:
            return file.get_tensor(key)

    def describe(self, key: str) -> torch.Tensor:
        return self.read(key).to("meta")

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise bad_input(f"`{self.name}` has no `{name}`{self._unreachable}", _GET_IT_AGAIN)
        return path

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        from safetensors import safe_open

        path = self.require(name)
        self._meeting.progress()
        with _reading(path), safe_open(path, "pt") as file:
            yield file


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise bad_input(
            f"`{path}` is damaged or cannot be read: {type(error).__name__}: {error}", _GET_IT_AGAIN
        ) from error
