"""The log records that `-vv` and `-vvv` print."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

import dtmrecon

CONVERT_COMMAND = "convert scan.ply -o scan.npy"
INFO_LINE = "INFO dtmrecon.step: chose k = 20"
DEBUG_LINE = "DEBUG dtmrecon.step: tile 1"


@pytest.fixture
def logging_convert(monkeypatch, torus_scan):
    """Make `convert` log an INFO record, a DEBUG record from a thread, and an unrelated one."""
    convert, logger = dtmrecon.convert, logging.getLogger("dtmrecon.step")

    def log_and_convert(**arguments):
        logger.info("chose k = %d", 20)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(logger.debug, "tile %d", 1).result()
        logging.getLogger("other_library.step").info("unrelated")
        return convert(**arguments)

    monkeypatch.setattr(dtmrecon, "convert", log_and_convert)


def get_step_records(result):
    return [line for line in result.stderr.splitlines() if ".step:" in line]


@pytest.mark.parametrize(
    ("flags", "expected_records"),
    [
        ("", []),
        ("-v", []),
        ("-vv", [INFO_LINE]),
        ("--verbose --verbose", [INFO_LINE]),
        ("-vvv", [INFO_LINE, DEBUG_LINE]),
        ("-vvvv", [INFO_LINE, DEBUG_LINE]),
    ],
)
def test_verbosity_selects_log_level(run_cli, logging_convert, flags, expected_records):
    result = run_cli(f"{CONVERT_COMMAND} {flags}")
    assert get_step_records(result) == expected_records and not result.stdout
    assert "Wrote scan.npy" in result.stderr and ("Time: load" in result.stderr) == bool(flags)


def test_json_stays_parsable_with_logging(run_cli, logging_convert):
    result = run_cli(f"{CONVERT_COMMAND} -vvv --json")
    assert json.loads(result.stdout)["written"] == 7500
    assert get_step_records(result) == [INFO_LINE, DEBUG_LINE]


def test_quiet_suppresses_summary_but_not_requested_records(run_cli, logging_convert):
    assert run_cli(f"{CONVERT_COMMAND} -q").output == ""
    result = run_cli(f"{CONVERT_COMMAND} -q -vv")
    assert get_step_records(result) == [INFO_LINE] and "Wrote scan.npy:" not in result.stderr


@pytest.mark.parametrize(
    ("command_line", "status"), [(CONVERT_COMMAND, 0), ("convert missing.ply -o scan.npy", 1)]
)
def test_logger_is_restored_after_command(run_cli, logging_convert, caplog, command_line, status):
    logger = logging.getLogger("dtmrecon")
    caplog.set_level(logging.ERROR, logger="dtmrecon")
    initial_handlers = list(logger.handlers)
    assert get_step_records(run_cli(f"{command_line} -vvv", status)) == [INFO_LINE, DEBUG_LINE]
    assert (logger.handlers, logger.level) == (initial_handlers, logging.ERROR) and logger.propagate


def test_root_handler_receives_no_duplicate_records(run_cli, logging_convert):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.getLogger().addHandler(handler)
    try:
        assert get_step_records(run_cli(f"{CONVERT_COMMAND} -vv")) == [INFO_LINE]
    finally:
        logging.getLogger().removeHandler(handler)
    assert not records


def test_reconstruct_logs_its_decisions(run_cli, torus_scan):
    stderr = run_cli("reconstruct scan.ply -vv").stderr
    assert "INFO dtmrecon." in stderr and "DEBUG" not in stderr and "Logging error" not in stderr
