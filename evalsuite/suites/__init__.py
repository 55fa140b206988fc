"""The suites, by name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from evalsuite.errors import choose
from evalsuite.options import Options
from evalsuite.suites.base import Suite
from evalsuite.suites.built import Built
from evalsuite.suites.custom import Custom
from evalsuite.suites.infinitebench import InfiniteBench
from evalsuite.suites.longbench import LongBench, LongBenchE
from evalsuite.suites.longbench_pro import LongBenchPro
from evalsuite.suites.longbench_v2 import LongBenchV2
from evalsuite.suites.m4le import M4LE
from evalsuite.suites.mrcr import MRCR
from evalsuite.suites.passkey import Passkey
from evalsuite.suites.perplexity import Perplexity
from evalsuite.suites.quick import Quick
from evalsuite.suites.ruler.suite import Ruler

SUITES: dict[str, type[Suite]] = {
    suite.name: suite
    for suite in (
        Quick,
        Perplexity,
        Passkey,
        LongBench,
        LongBenchE,
        LongBenchV2,
        LongBenchPro,
        M4LE,
        Ruler,
        InfiniteBench,
        MRCR,
        Built,
        Custom,
    )
}


def open_suite(name: str, options: Options) -> Suite:
    return SUITES[choose("suite", name, SUITES)](options)


def suite_of_run(manifest: Mapping[str, Any], options: Options) -> Suite:
    """It scores as the run did, but for what `options` sets."""
    as_run = {name: value for name, value in manifest["scoring"].items() if name not in options.given()}
    return open_suite(manifest["suite"], replace(options, **as_run))
