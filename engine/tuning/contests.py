"""What is tuned: for each launch setting, its candidates and the work that decides between them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, get_args

from infer.engine.core.wording import plural
from infer.engine.tuning.steps import Job
from infer.engine.tuning.workloads import Work, Workbench
from infer.kernels import checks
from infer.kernels.checks import Case, ExpertShape, Shapes
from infer.kernels.specs import AttentionSpec, Routing
from infer.kernels.triton.launch_config import (
    INTERPRETER,
    CacheLayout,
    Chip,
    LaunchConfig,
    Setting,
    Tile,
    TileKind,
    attention_kinds,
    tile_width,
)
from infer.kernels.triton.tuned import TunedTable

Candidate = Tile | CacheLayout

_SHORT = Job("short prompts", 64, 1024)
_DECODES = Job("many decodes", 512, 600, samples=1)
_SAMPLES = Job("samples on shared prefixes", 32, 512, shared=2048, samples=16)
_LARGE_STEPS = _SHORT, Job("a long prompt", 1, 16384), Job("items on a shared prefix", 512, 60, shared=500)
_SMALL_STEPS = _SHORT._replace(prompts=8, step_tokens=768), Job("a long prompt", 1, 4096, step_tokens=256), _SAMPLES
_DECODE_STEPS = _DECODES, Job("few long decodes", 8, 8192, samples=1), _SAMPLES
_EXPERT_LOADS = {128: (160, 512), 32: (40, 96), 0: (4, 20)}

_WIDE = [(64, 32, 4, 3), (64, 32, 4, 5), (64, 64, 4, 3), (64, 64, 4, 5), (64, 128, 4, 3), (128, 32, 4, 5)]
_WIDE += [(128, 32, 8, 5), (128, 64, 4, 5), (128, 64, 8, 3), (128, 64, 8, 5), (128, 128, 8, 3), (128, 128, 8, 5)]
_NARROW = [(16, 32, 2, 5), (16, 32, 4, 5), (16, 64, 4, 3), (16, 64, 4, 5), (16, 128, 4, 3), (16, 128, 8, 5)]
_WIDE_LATENT = [(32, 32, 8, 3), (32, 32, 8, 5), (32, 64, 8, 3), (32, 64, 8, 5), (64, 32, 8, 3), (64, 64, 8, 3)]
_NARROW_LATENT = [(16, 16, 4, 5), (16, 32, 4, 3), (16, 32, 4, 5), (16, 32, 8, 5), (16, 64, 8, 3), (16, 64, 8, 5)]
_EXPERTS = [(16, 64, 4, 4, 128), (16, 128, 4, 3, 128), (32, 128, 4, 4, 64), (64, 128, 4, 3, 64)]
_EXPERTS += [(64, 128, 4, 5, 64), (64, 256, 8, 4, 64), (128, 128, 8, 3, 64), (128, 256, 8, 4, 64)]


class Tunable(NamedTuple):
    check: Case  # which a candidate must pass before it is timed
    tiles: Sequence[tuple[int, ...]]  # for heads of up to 128 or latents of 512, on a card with tensor cores
    work: Callable[..., Iterator[Work]]
    sizes: Mapping[int, tuple[Any, ...]]  # for each of its STEP_SIZES, what `work` is given
    bars: Callable[..., Iterator[Work]] | None = None  # shown beside its largest steps


_attend = Workbench.attention
TUNABLES: dict[TileKind, Tunable] = {
    "wide": Tunable(checks.attention, _WIDE, _attend, {1024: _LARGE_STEPS, 0: _SMALL_STEPS}, Workbench.attention_bars),
    "narrow": Tunable(checks.attention, _NARROW, _attend, {0: _DECODE_STEPS}),
    # The wide latent tile also takes the decodes of a model with many heads.
    "wide latent": Tunable(checks.attention, _WIDE_LATENT, _attend, {1024: _LARGE_STEPS, 0: (*_SMALL_STEPS, _DECODES)}),
    "narrow latent": Tunable(checks.attention, _NARROW_LATENT, _attend, {0: _DECODE_STEPS}),
    "experts": Tunable(checks.expert_linear, _EXPERTS, Workbench.experts, _EXPERT_LOADS, Workbench.matmul_bars),
}
_LAYOUT = Tunable(checks.attention, (), _attend, {0: (_DECODES, _SAMPLES, _SHORT)})

# The most used come first: Llama-3.1-8B's heads, Qwen3-30B-A3B's experts, Llama-3.2-1B's heads and Gemma 3's.
TUNED_SHAPES = [
    Shapes((AttentionSpec(32, 8, 128),), 2048, 0, 0, experts=ExpertShape(128, Routing(8), 768)),
    Shapes((AttentionSpec(32, 8, 64),), 0, 0, 0),
    Shapes((AttentionSpec(16, 8, 256),), 0, 0, 0),
]
TINY_SHAPES = [Shapes((AttentionSpec(2, 1, 16),), 32, 0, 0, experts=ExpertShape(2, Routing(1), 16))]


class Contest(NamedTuple):
    setting: Setting | Literal["cache layout"]
    shapes: Shapes  # a candidate is checked on each kind of heads in it, and timed on the first

    @property
    def tunable(self) -> Tunable:
        return TUNABLES[self.setting.kind] if isinstance(self.setting, Setting) else _LAYOUT

    @property
    def size(self) -> int:
        return self.setting.least if isinstance(self.setting, Setting) else 0

    def incumbent(self, config: LaunchConfig) -> Candidate:
        return config.tile(self.setting) if isinstance(self.setting, Setting) else config.cache_layout

    def candidates(self, chip: Chip) -> list[Candidate]:
        if not isinstance(self.setting, Setting):
            return list(get_args(CacheLayout))
        tiles = list(dict.fromkeys(_fitted(Tile(*tile), self.setting, chip) for tile in self.tunable.tiles))
        return list(tiles[-1:] if chip == INTERPRETER else tiles)

    def spelt(self, candidate: Candidate) -> str:
        if not isinstance(candidate, Tile):
            return candidate
        depth = "" if self.tunable.check is checks.attention else f"x{candidate.depth}"
        pipeline = f"{plural(candidate.warps, 'warp')}, {plural(candidate.stages, 'stage')}"
        return f"{candidate.rows}x{candidate.columns}{depth}, {pipeline}"

    def is_in(self, table: TunedTable) -> bool:
        return self.setting in table.tiles if isinstance(self.setting, Setting) else bool(table.cache_layout)

    def entered(self, candidate: Candidate | None, table: TunedTable) -> TunedTable:
        """None takes the setting out of the table."""
        if not isinstance(self.setting, Setting):
            assert not isinstance(candidate, Tile)
            return replace(table, cache_layout=candidate)
        others = {setting: tile for setting, tile in table.tiles.items() if setting != self.setting}
        return replace(table, tiles={**others, self.setting: candidate} if isinstance(candidate, Tile) else others)

    def trying(self, candidate: Candidate, config: LaunchConfig) -> LaunchConfig:
        """A tile is used on steps of any size, so that the check's small ones reach it."""
        config = self.entered(candidate, TunedTable()).applied_to(config)
        return replace(config, size=self.size) if isinstance(candidate, Tile) else config


def contests_for(models: Sequence[Shapes]) -> list[Contest]:
    """The layout comes first, since the tiles are timed in it. Heads of one width and kind share their tiles."""
    found: dict[object, Contest] = {}
    for model in models:
        tiles = {heads: (tile_width(heads), attention_kinds(heads)) for heads in model.heads}
        for width, kinds in dict.fromkeys(tiles.values()):
            shapes = model._replace(heads=tuple(heads for heads in tiles if tiles[heads] == (width, kinds)))
            found.setdefault("cache layout", Contest("cache layout", shapes))
            for kind, tunable in TUNABLES.items():
                if kind in kinds if tunable.check is checks.attention else shapes.experts:
                    for least in tunable.sizes:
                        setting = Setting(kind, width if tunable.check is checks.attention else 0, least)
                        found.setdefault(setting, Contest(setting, shapes))
    return list(found.values())


def _fitted(tile: Tile, setting: Setting, chip: Chip) -> Tile:
    """Larger heads and smaller cards get smaller tiles, since one that is far too large takes minutes to compile."""
    rows, columns, warps, stages, depth = tile
    if not setting.kind.endswith("latent"):
        rows, columns = rows // max(1, setting.width // 256), columns // max(1, setting.width // 128)
    elif chip.family == "sm_75":
        return Tile(8, 16, warps, 1)  # no larger one fits
    if chip.family == "sm_75":
        rows, columns, depth = rows // 2, columns // 2, depth // 4
    if chip.family in ("sm_75", "cdna", "rdna"):  # they have no asynchronous copies for deep pipelines
        stages = 1 if stages <= 3 else 2
    return Tile(max(16, rows), max(16, columns), warps, stages, depth)
