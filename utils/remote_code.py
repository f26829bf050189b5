"""Any causal model as a model of transformers, through a folder that is loaded with `trust_remote_code=True`.

The folder is an ordinary model folder with two additions. `code/` holds the user's files, and `modeling_longzoo.py`
names them in a subclass of `RemoteModel`. Exported folders import this module, so its two classes are public.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from transformers import AutoTokenizer, Cache, GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..files import write_file
from ..models.base import IGNORE, LanguageModel, named_weights
from ..models.errors import ModelError, require_known_format
from ..models.formats.folder import CODE, GENERATION_CONFIG, write_folder
from ..models.formats.foreign import import_config
from ..models.loading import find_source
from ..models.plan import ModelPlan
from ..models.state import select
from .user_code import running_copies

FORMAT_VERSION = 1
MODELING = "modeling_longzoo.py"
_CLASSES = {"AutoConfig": "LongzooConfig", "AutoModelForCausalLM": "LongzooForCausalLM"}
_MODELING_TEXT = '''\
"""This model is computed by longzoo, which must be installed. Loading it runs the files listed below, from code/."""

from longzoo.utils.remote_code import RemoteConfig, RemoteModel


class LongzooConfig(RemoteConfig):
    pass


class LongzooForCausalLM(RemoteModel):
    config_class = LongzooConfig
    format_version = {version}
    layer_files = {files}
'''
_CACHE_FIELD = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
# What `from_pretrained` may be given, and has no bearing on a model that lies on one device.
_IDLE_OPTIONS = frozenset(
    {"trust_remote_code", "code_revision", "proxies", "name_or_path", "adapter_kwargs", "attn_implementation"}
    | {"low_cpu_mem_usage", "max_memory", "offload_folder", "use_safetensors", "weights_only"}
)


def write_remote_folder(
    folder: Path, model: LanguageModel, weights: Mapping[str, Tensor], files: Sequence[str]
) -> None:
    """Writes all but code/. `files` are the names there that loading must run."""
    names = json.dumps(list(files), ensure_ascii=False)  # which is Python too
    write_file(folder / MODELING, _MODELING_TEXT.format(version=FORMAT_VERSION, files=names))
    description = model.description()
    config = {key: value for key, value in description.config.items() if key != "use_cache"} | {
        "model_type": RemoteConfig.model_type,
        "architectures": [_CLASSES["AutoModelForCausalLM"]],
        "auto_map": {auto: f"{Path(MODELING).stem}.{own}" for auto, own in _CLASSES.items()},
        "dtype": str(next(x.dtype for x in weights.values() if x.is_floating_point())).removeprefix("torch."),
    }
    write_folder(folder, description._replace(config=config), model.exported(weights))


class RemoteConfig(PreTrainedConfig):  # type: ignore[misc]
    """It has the keys of the model's own config.json."""

    model_type = "longzoo"


class StateCache(Cache):  # type: ignore[misc]
    """A model's state, in the place of transformers' keys and values. Each call of the model moves it on."""

    is_compileable = False

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.state: Any = None
        self.rows = self.length = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.state, self.rows = select(self.state, beam_idx), len(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.rows).repeat_interleave(repeats))

    def reset(self) -> None:
        self.state, self.rows, self.length = None, 0, 0

    def crop(self, *args: Any, **kwargs: Any) -> None:
        raise ModelError("a state cannot forget its last tokens, so assisted generation does not work with this model")


class RemoteModel(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """`model` is the longzoo model that does the work."""

    config_class = RemoteConfig
    base_model_prefix = "model"
    _is_stateful = True
    format_version: ClassVar[int] = FORMAT_VERSION
    layer_files: ClassVar[Sequence[str]] = ()

    def __init__(self, config: Any, model: LanguageModel | None = None, folder: Path | None = None) -> None:
        """From a config alone, the weights are random."""
        super().__init__(config)
        folder = folder or _fetch(config.name_or_path, weights=False)
        if model is None:
            with self._planning(folder, config, weights=False) as plan:
                model = plan.build()
        self.model = model
        files = sorted((folder / CODE).rglob("*.py"))
        self._code = {file.relative_to(folder / CODE).as_posix(): file.read_bytes() for file in files}
        config.vocab_size = model.vocab_size  # with any padding, since beam search takes it for the logits' width
        if model.max_length is not None:
            config.max_position_embeddings = model.max_length
        if (folder / GENERATION_CONFIG).is_file():
            self.generation_config = GenerationConfig.from_pretrained(folder)
        has_stops = self.generation_config.stop_strings and self.model.tokenizer_files
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False) if has_stops else None
        self.post_init()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *, config: Any = None, **options: Any) -> Self:
        """longzoo reads the weights, as strictly as ever, and puts them on one device."""
        hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
        folder = _fetch(pretrained_model_name_or_path, options.pop("subfolder", ""), **hub)
        dtypes = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
        device = _one_device(options.pop("device_map", None))
        if config is None:
            config, options = cls.config_class.from_pretrained(folder, return_unused_kwargs=True, **options)
        if (options.get("adapter_kwargs") or {}).get("_adapter_model_path"):
            raise ModelError("load the base model first, and then the adapter with peft.PeftModel.from_pretrained")
        for key, value in options.items():
            if value and key not in _IDLE_OPTIONS and not key.startswith("_"):
                raise ModelError(f"a longzoo model cannot be loaded with {key}; leave that out")
        dtype = next((dtype for dtype in (*dtypes, config.dtype) if dtype not in (None, "auto")), torch.float32)
        config.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        config.name_or_path = os.fspath(pretrained_model_name_or_path)
        with cls._planning(folder, config, weights=True) as plan:
            return cls(config, plan.load(config.dtype, device), folder).eval()  # type: ignore[no-any-return]

    @classmethod
    @contextlib.contextmanager
    def _planning(cls, folder: Path, config: Any, weights: bool) -> Iterator[ModelPlan]:
        """The folder's model, with any values that the caller has changed in `config`."""
        require_known_format(folder, "remote code", cls.format_version, FORMAT_VERSION)
        stored, given = cls.config_class.from_pretrained(folder).to_dict(), config.to_dict()
        with running_copies(folder / CODE, cls.layer_files):
            source = find_source(folder, weights)
            assert source.folder is not None
            raw = source.folder.config
            raw |= {key: given[key] for key in raw.keys() & given.keys() if given[key] != stored.get(key)}
            yield source._replace(config=import_config(source.model_class, source.folder)).plan({})

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, **options: Any) -> None:
        """Writes a folder like the one that this model came from."""
        if not is_main_process:
            return
        given, folder = options.get("state_dict") or {}, Path(save_directory)
        weights = {name: given.get(f"model.{name}", weight) for name, weight in named_weights(self.model)}
        for name, content in self._code.items():
            write_file(folder / CODE / name, content)
        write_remote_folder(folder, self.model, weights, self.layer_files)
        self.generation_config.save_pretrained(folder)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        cache: Any = None,  # what later releases of transformers call past_key_values
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        **options: Any,
    ) -> Any:
        """The mask may also cover the tokens in the cache. A 0 in `position_ids` starts a packed document."""
        if options.get("output_attentions"):
            raise ModelError("this model gives no attentions; longzoo.trace gives what its layers hold")
        cache = _own_cache(past_key_values if cache is None else cache)
        inputs: Any = inputs_embeds if input_ids is None else input_ids
        rows, length = inputs.shape[:2]
        mask = None if attention_mask is None else attention_mask[:, -length:].bool()
        positions = options.get("position_ids")
        output = self.model(
            input_ids,
            cache.state,
            inputs_embeds=inputs_embeds,
            mask=None if mask is None or mask.all() else mask,
            reset=None if positions is None else (positions == 0).expand(rows, length),
            last_only=isinstance(logits_to_keep, int) and logits_to_keep == 1,
            output_hidden_states=bool(output_hidden_states),
        )
        cache.state, cache.rows, cache.length = output.state, rows, cache.length + length
        logits = output.logits[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]
        loss = None
        if labels is not None:
            targets = options.get("num_items_in_batch") or (labels[:, 1:] != IGNORE).sum().clamp(min=1)
            loss = self.loss_function(logits, labels, logits.shape[-1], targets)
            if self.training and output.reports:  # what layers gave to `context.add_loss`
                loss = loss + sum(output.reports.losses.values()) / targets
        keeps_cache = output.state is not None and (not self.training if use_cache is None else use_cache)
        kept = {_CACHE_FIELD: cache} if keeps_cache else {}
        result = CausalLMOutputWithPast(loss=loss, logits=logits, hidden_states=output.hidden_states, **kept)
        return result.to_tuple() if options.get("return_dict") is False else result

    def generate(self, *args: Any, **options: Any) -> Any:
        """transformers needs a tokenizer to find stop strings, and neither its pipeline nor lm_eval passes one."""
        if self._tokenizer is not None and options.get("tokenizer") is None:
            options["tokenizer"] = self._tokenizer
        return super().generate(*args, **options)

    def get_input_embeddings(self) -> Any:
        return self.model.get_input_embeddings()  # type: ignore[operator]

    def get_output_embeddings(self) -> Any:
        return self.model.get_output_embeddings()

    def init_weights(self) -> None:
        """`post_init` calls this, and the model already has its weights."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False


def _own_cache(cache: Any) -> StateCache:
    if isinstance(cache, StateCache):
        return cache
    if cache is not None:
        raise ModelError(f"this model cannot use a {type(cache).__name__}; give it none, or one that it has returned")
    return StateCache()


def _one_device(device_map: Any) -> Any:
    devices = {*device_map.values()} if isinstance(device_map, Mapping) else {device_map}
    if len(devices) != 1 or "disk" in devices:
        raise ModelError(f"a longzoo model lies on one device, and device_map is {device_map}")
    if (device := devices.pop()) in ("auto", "balanced", "balanced_low_0", "sequential"):
        return "cuda" if torch.cuda.is_available() else "cpu"
    return device


def _fetch(source: Any, subfolder: str = "", weights: bool = True, **hub: Any) -> Path:
    """A local folder, or the hub's copy of a repository."""
    from huggingface_hub import snapshot_download

    if (path := Path(source).expanduser()).is_dir():
        return path.absolute() / subfolder
    wanted = ["*.json", "*.jinja", "*.txt", "*.model", "*.py", *(["model.safetensors"] if weights else [])]
    patterns = [Path(subfolder, pattern).as_posix() for pattern in wanted]
    return Path(snapshot_download(str(source), allow_patterns=patterns, **hub), subfolder)
