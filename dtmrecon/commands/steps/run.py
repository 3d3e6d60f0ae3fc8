"""The context of one command call: its configuration, metrics and stage timings."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from dtmrecon.commands.configuration import parse_overrides, resolve_config
from dtmrecon.config.options import CONFIG_OPTIONS
from dtmrecon.config.schema import CONFIG_KEYS, Config
from dtmrecon.config.settings import Setting, convert_options_to_settings, parse_memory_size
from dtmrecon.core.axes import UpAxis
from dtmrecon.core.crs import describe_crs
from dtmrecon.core.errors import OptionError
from dtmrecon.runtime.memory import use_memory_limit
from dtmrecon.runtime.parallel import running

if TYPE_CHECKING:
    from pyproj import CRS

logger = logging.getLogger(__name__)

# Several steps may add to one stage. A resumed stage that is shorter than this logs at DEBUG.
MIN_LOGGED_STAGE_SECONDS = 0.1


@dataclass
class Run:
    """The configuration, metrics and timings of one call of a command function.

    Pass an instance as `run=` to obtain what `--json` would print. Each call resets it.

    Attributes
    ----------
    config : Config
        The resolved configuration, which repeats the run.
    facts : dict
        The metrics, as plain values in the order of `--json`: counts, chosen parameters and
        statistics of the result. They are output only; steps exchange typed results.
    timings : dict
        The duration of each stage, in seconds.
    crs : pyproj.CRS or None
        The coordinate reference system of the input, and therefore of the outputs.
    explicit_settings : list of Setting
        The settings given by `set` or by a named option, as opposed to a configuration file.

    Examples
    --------
    >>> run = dtmrecon.Run()
    >>> mesh = dtmrecon.reconstruct("scan.ply", run=run)
    >>> genus, seconds = run.facts["mesh"]["genus"], run.timings["surface"]
    """

    config: Config = field(default_factory=Config)
    facts: dict[str, Any] = field(default_factory=dict)
    timings: dict[str, float] = field(default_factory=dict)
    crs: CRS | None = None
    explicit_settings: list[Setting] = field(default_factory=list)

    def record_metrics(self, **metrics: Any) -> None:
        """Set `metrics`. A key that was set before keeps its position."""
        self.facts.update(metrics)

    def accumulate_metrics(self, **counts: int) -> None:
        """Add `counts` to the counters of those names, which start at 0."""
        for key, count in counts.items():
            self.facts[key] = self.facts.get(key, 0) + count

    def clear_metrics(self) -> None:
        """Discard the metrics recorded so far."""
        self.facts.clear()

    def copy_metrics(self) -> dict[str, Any]:
        """Return a copy of the metrics, for an output that presents them to the user."""
        return dict(self.facts)

    def record_crs(self, crs: CRS | None) -> None:
        """Set the coordinate reference system of the run, and record its description."""
        self.crs = crs
        self.record_metrics(crs=None if crs is None else describe_crs(crs))

    @property
    def up_axis(self) -> UpAxis | None:
        """`export.up`, or None for its default, which is only glTF's convention."""
        is_explicit = any(setting.key == "export.up" for setting in self.explicit_settings)
        up_axis = self.config.export.up
        return up_axis if is_explicit or up_axis != Config().export.up else None

    def reject_unused_options(self, keys: Collection[str], subject: str) -> None:
        """Raise an `OptionError` if one of `keys` was explicitly set to a non-default value.

        A value from a configuration file is accepted, since the file may serve other commands.

        Parameters
        ----------
        keys : configuration keys, such as "field.q"
        subject : what the keys have no effect on, as the message names it
        """
        for setting in self.explicit_settings:
            get_value = attrgetter(setting.key)
            if setting.key in keys and get_value(self.config) != get_value(Config()):
                raise OptionError(f"{setting.label} has no effect on {subject}; omit it")

    @contextmanager
    def measure_stage(self, name: str) -> Iterator[None]:
        """Log the stage `name`, and add the time spent inside the context to its timing."""
        is_resumed = name in self.timings
        if is_resumed:
            logger.debug("Stage %s resumed", name)
        else:
            logger.info("Stage %s started", name)
        start_time = time.perf_counter()
        yield
        seconds = time.perf_counter() - start_time
        self.timings[name] = self.timings.get(name, 0.0) + seconds
        level = logging.DEBUG if is_resumed and seconds < MIN_LOGGED_STAGE_SECONDS else logging.INFO
        logger.log(level, "Stage %s took %.2f s%s", name, seconds, " more" * is_resumed)

    def as_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints: the metrics, `timings` and `config`."""
        return {
            **self.copy_metrics(),
            "timings": self.timings,
            "config": self.config.model_dump(mode="json"),
        }


@contextmanager
def start_run(options: Mapping[str, Any], *, extra_keys: Collection[str] = ()) -> Iterator[Run]:
    """Validate a command's options, and apply its thread and memory limits inside the context.

    Parameters
    ----------
    options : every option that the command accepts, with None where it was not given
        `config`, `set`, `workers`, `max_memory`, `run` and those in `CONFIG_OPTIONS` are read.
    extra_keys : configuration keys that the command uses but has no named option for
        Any other key in `set` that belongs to none of `options` is rejected.

    Yields
    ------
    run : the caller's `run` after a reset, or a new one
    """
    config_options = {name: value for name, value in options.items() if name in CONFIG_OPTIONS}
    weights = config_options.get("weights")
    if hasattr(weights, "__array__") or isinstance(weights, list):
        del config_options["weights"]  # An array is data; only a property name is configuration.
    run = options.get("run") or Run()
    run.config = resolve_config(options.get("config"), set=options.get("set"), **config_options)
    run.clear_metrics()
    run.timings.clear()
    run.crs, run.explicit_settings = None, parse_overrides(options.get("set"))
    unused_keys = {*CONFIG_KEYS} - _collect_option_keys(options) - {*extra_keys}
    run.reject_unused_options(unused_keys, "this command")
    run.explicit_settings += convert_options_to_settings(config_options)
    with (
        running(workers=options.get("workers")),
        use_memory_limit(parse_memory_size(options.get("max_memory"))),
    ):
        yield run


def _collect_option_keys(options: Mapping[str, Any]) -> set[str]:
    """Return the configuration keys that a command with these `options` uses."""
    names = options.keys() & CONFIG_OPTIONS.keys()
    keys = {key for name in names for key in CONFIG_OPTIONS[name].related_keys.split()}
    # `seed` sets the seed of every section, whether or not the command uses that section.
    return keys | {key for name in names - {"seed"} for key in CONFIG_OPTIONS[name].key.split()}
